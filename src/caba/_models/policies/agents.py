"""What a Stable-Baselines3 policy does with raw observations, and the line between two of them."""

import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions

from caba._errors import InputError, some
from caba._files.folders import Scratch
from caba._models.modules.networks import NetworkKind
from caba._models.modules.predictions import Predictions, gaussian, rows, switches
from caba._models.modules.weights import WeightLine, same_layers, state
from caba._models.policies.files import Agent, copied, gather, read_agent, stock_model, write_agent
from caba._models.policies.kind import Agents
from caba._models.rows.kind import Line
from caba._models.rows.sources import Source
from caba._models.update import Settings, Stored
from caba._retention.outputs import Actions, Categorical

_OBSERVATIONS = ("obs", "observation", "observations")


class AgentKind(NetworkKind):
    """A policy with no distribution of its own, such as TD3's or DQN's, is compared by its actions."""

    name = Agents.name
    libraries = ("gymnasium", "numpy", "stable-baselines3", "torch")

    def predict(self, model: Agent, inputs: Any) -> Predictions:
        network = self.runner.network(model.policy)
        seen = _observations(inputs, network.observation_space)
        if model.normaliser is not None:
            seen = model.normaliser.normalize_obs(seen)
        columns = seen if isinstance(seen, dict) else {None: seen}
        size, count = sum(v[:1].size for v in columns.values()), len(next(iter(columns.values())))
        parts = []
        for own in self.runner.slices(count, size):
            part = {name: values[own] for name, values in columns.items()}
            with self.runner.arithmetic():
                parts.append(self._outputs(network, part.get(None, part)))
        return Predictions.join(parts)

    def line(self, current: Agent, candidate: Agent) -> Line | None:
        weights = WeightLine(state(current.policy), candidate.policy)
        start, end = _statistics(current.normaliser), _statistics(candidate.normaliser)
        if not weights.exists or not same_layers(current.policy, candidate.policy):
            return None
        if _form(current.normaliser) != _form(candidate.normaliser):
            return None
        renormalises = any(
            not np.array_equal([start[key].mean, start[key].var], [end[key].mean, end[key].var])
            for key in end
        )

        def at(step: float) -> Agent:
            normaliser = copied(candidate.normaliser)
            for key, own in _statistics(normaliser).items():
                for name in ("mean", "var", "count"):
                    setattr(own, name, (1 - step) * getattr(start[key], name) + step * getattr(own, name))
            return Agent(weights.at(step), normaliser, candidate.archive)

        return Line(at, moves=lambda step: renormalises or weights.moves(step))

    def classes(self, model: Agent) -> None:  # noqa: ARG002
        return None

    def pack(self, model: Agent) -> Any:
        return stock_model(model)

    def read_with(self, path: Path, settings: Settings) -> Agent:
        return read_agent(path, trusted=settings.trust_pickle)

    def save_like(self, model: Agent, folder: Path, like: Path | None) -> None:  # noqa: ARG002
        write_agent(model, folder)

    def load(self, model: Any, settings: Settings) -> Any:  # noqa: ARG002
        return stock_model(self.located(model, "model").model)

    def located(self, given: Any, role: str) -> Source:
        """A model in memory is saved first, so it is measured as it would load and is never changed."""
        if isinstance(given, Stored):
            return super().located(given, role)
        paths = [
            p for p in (given if isinstance(given, tuple) else [given]) if isinstance(p, str | os.PathLike)
        ]
        name, scratch = str(paths[0]) if paths else role, Scratch()
        gather(given, scratch.path, name)
        settings = replace(self.settings, trust_pickle=self.settings.trust_pickle or not paths)
        source = Source(self, Stored(scratch.path, name), role, settings)
        weakref.finalize(source.files, lambda _: None, scratch)
        return source

    def _outputs(self, policy: Any, seen: Any) -> Predictions:
        space = policy.action_space
        stochastic = hasattr(policy, "get_distribution") or hasattr(
            getattr(policy, "actor", None), "action_dist"
        )
        if self.settings.audit == "actions" or not stochastic:
            return _executed(policy, seen)
        tensor = policy.obs_to_tensor(seen)[0]
        if hasattr(policy, "get_distribution"):
            law = policy.get_distribution(tensor)
        else:
            mean, log_spread, more = policy.actor.get_action_dist_params(tensor)
            law = policy.actor.action_dist.proba_distribution(mean, log_spread, **more)
        # The library keeps the last distribution, and every copy of the policy would copy that too.
        found, law.distribution = law.distribution, None
        if isinstance(law, distributions.CategoricalDistribution):
            return rows(Categorical(), found.logits, repr(space))
        if isinstance(law, distributions.MultiCategoricalDistribution):
            logits = torch.cat([each.logits for each in found], dim=1)
            return rows(Categorical(tuple(map(int, space.nvec))), logits, repr(space))
        if isinstance(law, distributions.BernoulliDistribution):
            return switches(found.logits)
        # One and the same squashing or clipping on both sides cannot raise KL.
        return gaussian(
            found.loc, found.scale, [space.low.tolist(), space.high.tolist(), policy.squash_output]
        )


def _executed(policy: Any, seen: Any) -> Predictions:
    space, actions = policy.action_space, torch.as_tensor(policy.predict(seen, deterministic=True)[0])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n).tolist()
        chosen = actions.reshape(len(actions), -1)
        actions = torch.cat(
            [torch.nn.functional.one_hot(chosen[:, n], s) for n, s in enumerate(sizes)], dim=1
        )
    return rows(Actions(), actions.double())


def _observations(inputs: Any, space: Any) -> Any:
    """The anchors as a batch from the environment. A table's columns are a vector's entries, in order."""
    if isinstance(space, spaces.Dict):
        if missing := [key for key in space.spaces if not isinstance(inputs, Mapping) or key not in inputs]:
            raise InputError(f"The policy observes {some(missing)}, and the anchors have no such column.")
        return {key: _observations(inputs[key], own) for key, own in space.spaces.items()}
    if isinstance(inputs, Mapping):
        named = [values for name, values in inputs.items() if name.casefold() in _OBSERVATIONS]
        columns = named or list(inputs.values())
        if len(columns) > 1 and any(np.ndim(values) > 1 for values in columns):
            raise InputError(f"Cannot tell which of {some(inputs, 5)} holds the observations. Name it 'obs'.")
        inputs = columns[0] if len(columns) == 1 else np.column_stack(columns)
    values, shape = np.asarray(inputs), tuple(space.shape)
    if values.shape[1:] == (*shape[1:], *shape[:1]) and len(shape) == 3:
        shape = values.shape[1:]  # An image with its colours last, which the library turns itself.
    fits = values.shape[1:] == shape or (values.ndim <= 2 and values[0].size == np.prod(shape))
    if values.dtype.kind not in "fiub" or not fits:
        raise InputError(
            f"The policy observes numbers of shape {shape}, and the anchors have {values.dtype} values of "
            f"shape {values.shape[1:]}. Give observations as the environment does, before VecNormalize."
        )
    if not np.isfinite(values).all():
        raise InputError("An observation among the anchors is missing or infinite. Mend or remove it.")
    if space.dtype.kind in "iu" and not np.array_equal(values, values.astype(space.dtype)):
        raise InputError(
            f"The policy observes {space.dtype} values, and the anchors have others. Give raw ones."
        )
    return values.reshape(len(values), *shape).astype(space.dtype, copy=False)


def _statistics(normaliser: Any) -> dict[str, Any]:
    """The running mean and variance of each observation that is normalised."""
    if normaliser is None or not normaliser.norm_obs:
        return {}
    return normaliser.obs_rms if isinstance(normaliser.obs_rms, dict) else {"": normaliser.obs_rms}


def _form(normaliser: Any) -> Any:
    shapes = {key: own.mean.shape for key, own in _statistics(normaliser).items()}
    return shapes and (shapes, normaliser.clip_obs, normaliser.epsilon)
