"""An agent's two files, `model.zip` and `vecnormalize.pkl`. Both hold pickles."""

import io
import json
import os
import pickle
import random
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize

from caba._anchors.inputs import member
from caba._errors import InputError, some
from caba._models.modules.weights import require_finite
from caba._models.policies.kind import archives

MODEL, NORMALISER = "model.zip", "vecnormalize.pkl"
_WEIGHTS = "policy.pth"
# A file does not name its algorithm. Each is known by the first of these settings that it has.
_ALGORITHMS = {
    "cg_max_steps": "sb3_contrib.TRPO",
    "top_quantiles_to_drop_per_net": "sb3_contrib.TQC",
    "n_quantiles": "sb3_contrib.QRDQN",
    "clip_range": "stable_baselines3.PPO",
    "gae_lambda": "stable_baselines3.A2C",
    "target_entropy": "stable_baselines3.SAC",
    "policy_delay": "stable_baselines3.TD3",
    "exploration_fraction": "stable_baselines3.DQN",
}


@dataclass(frozen=True, eq=False)
class Agent:
    """A policy network and its normaliser.

    Attributes:
        archive: A file that holds everything else about the model.
    """

    policy: Any
    normaliser: Any
    archive: bytes

    def parameters(self) -> Any:
        return self.policy.parameters()

    def content(self) -> bytes:
        """The file of this very policy."""
        weights = io.BytesIO()
        torch.save(self.policy.state_dict(), weights)
        return _rezipped(self.archive, {_WEIGHTS: weights.getvalue()})


def gather(given: Any, folder: Path, name: str) -> None:
    """Link or save a model's files into a folder, under the names that they ship with.

    Raises:
        InputError: It was trained behind a normaliser that cannot be found.
    """
    model, normaliser = given if isinstance(given, tuple) else (given, None)
    if isinstance(model, str | os.PathLike):
        file, *others = archives(Path(model))
        if others:
            raise InputError(
                f"{name}: it holds the models {some(f.name for f in (file, *others))}. Name one."
            )
        (folder / MODEL).symlink_to(file.absolute())
        normaliser = _beside(file) if normaliser is None else normaliser
    else:
        content = io.BytesIO()
        model.save(content)
        (folder / MODEL).write_bytes(_rezipped(content.getvalue(), {}))
        normaliser = model.get_vec_normalize_env() if normaliser is None else normaliser
    if isinstance(normaliser, str | os.PathLike):
        if not Path(normaliser).is_file():
            raise InputError(f"{normaliser}: no such file. Check the path.")
        (folder / NORMALISER).symlink_to(Path(normaliser).absolute())
    elif normaliser is not None:
        (folder / NORMALISER).write_bytes(normaliser_bytes(normaliser))
    elif _settings((folder / MODEL).read_bytes()).get("_last_original_obs") is not None and (
        "replay_buffer_class" not in _settings((folder / MODEL).read_bytes())
        or _was_normalised(folder / MODEL)
    ):
        raise InputError(
            f"{name}: it was trained behind VecNormalize, which is part of the model, and none was found. "
            f"Put the two in a folder of their own, the second as {NORMALISER}; in Python, give the pair "
            "(model, normaliser)."
        )


def read_agent(path: Path, *, trusted: bool) -> Agent:
    """Load what `gather` or `write_agent` wrote, as the library's own `load` does.

    Raises:
        InputError: It is not trusted, or is of an algorithm that caba cannot run.
    """
    if not trusted:
        raise InputError(
            f"{path}: Stable-Baselines3's files hold pickles, which can run code as they load. If you trust "
            "these, give --trust-pickle."
        )
    content = (path / MODEL if path.is_dir() else path).read_bytes()
    normaliser = pickle.loads((path / NORMALISER).read_bytes()) if (path / NORMALISER).exists() else None  # noqa: S301
    if normaliser is not None and not isinstance(normaliser, VecNormalize):
        raise InputError(f"{path}: its normaliser is a {type(normaliser).__name__}, not a VecNormalize.")
    # A replay buffer can take gigabytes, and nothing here fills it.
    policy = _load(
        content, {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
    ).policy
    policy.set_training_mode(False)
    require_finite(dict(policy.named_parameters()), str(path))
    for layer in policy.modules():
        vars(layer).pop("optimizer", None)
    return Agent(policy, normaliser, content)


def write_agent(agent: Agent, folder: Path) -> None:
    """Write files that the library's own `load` functions read."""
    (folder / MODEL).write_bytes(agent.content())
    if agent.normaliser is not None:
        (folder / NORMALISER).write_bytes(normaliser_bytes(agent.normaliser))


def stock_model(agent: Agent) -> Any:
    """The library's own object, whose `get_vec_normalize_env` gives the normaliser."""
    model = _load(agent.content(), {})
    model._vec_normalize_env = copied(agent.normaliser)
    return model


def normaliser_bytes(normaliser: Any) -> bytes:
    """A normaliser's pickle, even if it wraps no environment, which its own `save` needs."""
    if not isinstance(normaliser, VecNormalize):
        raise InputError(
            f"The normaliser is a {type(normaliser).__name__}. Give a VecNormalize, or its file."
        )
    whole = object.__new__(type(normaliser))
    vars(whole).update(dict.fromkeys(("venv", "class_attributes", "returns")) | vars(normaliser))
    return pickle.dumps(whole)


def copied(normaliser: Any) -> Any:
    """A normaliser of its own, without the environment."""
    return None if normaliser is None else pickle.loads(normaliser_bytes(normaliser))  # noqa: S301


def _beside(file: Path) -> Path | None:
    """The normaliser where the library's callback, its zoo and its examples put it."""
    named = [
        file.with_name(re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", file.name)),
        file.with_name(f"{file.stem}_vecnormalize.pkl"),
        file.with_suffix("") / NORMALISER,
    ]
    # Beside several models, a file that names none of them could be any one's.
    if len(archives(file.parent)) == 1:
        named += [p for p in sorted(file.parent.glob("*.pkl")) if re.search("vec_?normali", p.name.lower())]
    return next((path for path in named if path != file and path.is_file()), None)


def _was_normalised(file: Path) -> bool:
    """An off-policy model always records its last observation both raw and as the network saw it."""
    settings = _settings(file.read_bytes())
    return bool(settings["_last_original_obs"] != settings.get("_last_obs"))


def _settings(content: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return dict(json.loads(archive.read("data")))


def _load(content: bytes, replaced: dict[str, Any]) -> Any:
    settings = _settings(content)
    found = next((name for key, name in _ALGORITHMS.items() if key in settings), None)
    home = str(settings["policy_class"].get("__module__"))
    if found is None or "recurrent" in home or "maskable" in home:
        raise InputError(
            f"A policy from {home} is not one that caba can run: it reads those of "
            f"{', '.join(name.partition('.')[2] for name in _ALGORITHMS.values())} and DDPG, which act on "
            "the observation alone, with no memory and no mask."
        )
    package, _, name = found.partition(".")
    with _randomness_kept(), warnings.catch_warnings(action="ignore"), torch.no_grad():
        replaced = {key: value for key, value in replaced.items() if key in settings}
        return getattr(import_module(package), name).load(
            io.BytesIO(content), device="cpu", custom_objects=replaced
        )


@contextmanager
def _randomness_kept() -> Iterator[None]:
    """Loading a model seeds every global generator, and the caller may be in the middle of training."""
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count() * started)))
        yield


def _rezipped(content: bytes, replaced: dict[str, bytes]) -> bytes:
    """Without the time of day, so that equal models have equal digests."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(member(name), replaced.get(name) or old.read(name))
    return result.getvalue()
