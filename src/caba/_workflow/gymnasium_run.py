"""A ready `run` for Gymnasium environments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from caba._errors import InputError, import_extra


@dataclass(frozen=True)
class GymnasiumRun:
    """Play one episode in a fresh environment, for `LiveTest`.

    A policy is a function from an observation to an action, or has `predict` as Stable-Baselines3's do, which
    is asked to be deterministic and is shown observations through its own `VecNormalize`; or is a torch
    module as the gate takes it, which executes its likeliest action. A policy with state of its own cannot be
    shared among threads.

    Attributes:
        environments: For each task, a Gymnasium id or a function that makes the environment. A task that is
            not named here is itself an id.
        score: "return", the sum of the rewards; "success", whether `info` ever held a true `is_success` or
            `success`; or a function of the return and the last `info`.
        max_steps: Ends an episode that the environment does not.

    Raises:
        InputError: Gymnasium is not installed, an environment cannot be made, or it reports no success.
    """

    environments: Mapping[str, str | Callable[[], Any]] | None = None
    score: str | Callable[[float, Mapping[str, Any]], float] = "return"
    max_steps: int = 100_000

    def __post_init__(self) -> None:
        if not (callable(self.score) or self.score in ("return", "success")):
            raise InputError(f'score is {self.score!r}. Give "return", "success" or a function.')

    def __call__(self, policy: Any, task: str, seed: int) -> float:
        environment = self._make(task)
        total, successes = 0.0, set()
        try:
            observation, info = environment.reset(seed=seed)
            environment.action_space.seed(seed)
            if hasattr(policy, "reset"):
                policy.reset()
            act = _actor(policy, environment.action_space)
            for _ in range(self.max_steps):
                observation, reward, terminated, truncated, info = environment.step(act(observation))
                total += float(reward)
                successes |= {bool(info[key]) for key in ("is_success", "success") if key in info}
                if terminated or truncated:
                    break
        finally:
            environment.close()
        if callable(self.score):
            return self.score(total, info)
        if self.score == "success" and not successes:
            raise InputError(
                f"{task!r} reports neither is_success nor success. Give score a function instead."
            )
        return total if self.score == "return" else float(any(successes))

    def _make(self, task: str) -> Any:
        source = (self.environments or {}).get(task, task)
        if not isinstance(source, str):
            return source()
        gymnasium = import_extra("gymnasium", extra="gym", purpose="GymnasiumRun")
        try:
            return gymnasium.make(source, disable_env_checker=True)
        except gymnasium.error.Error as error:
            raise InputError(f"Gymnasium cannot make {source!r} for the task {task!r}: {error}") from error


def _actor(policy: Any, space: Any) -> Callable[[Any], Any]:
    if hasattr(policy, "predict"):
        return partial(_predicted, policy)
    if hasattr(policy, "state_dict"):
        from caba._models.modules.serving import actor

        return actor(policy, space)
    return cast("Callable[[Any], Any]", policy)


def _predicted(policy: Any, observation: Any) -> Any:
    # Stable-Baselines3's `predict` leaves normalising to the environment.
    if (normaliser := getattr(policy, "get_vec_normalize_env", lambda: None)()) is not None:
        observation = normaliser.normalize_obs(observation)
    return policy.predict(observation, deterministic=True)[0]
