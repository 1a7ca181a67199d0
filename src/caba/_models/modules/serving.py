"""A plain module as a policy in a Gymnasium environment."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from caba._errors import InputError
from caba._models.modules.predictions import mode
from caba._models.modules.running import Runner, Traced
from caba._models.modules.weights import private_copy


def actor(module: nn.Module, space: Any) -> Callable[[Any], Any]:
    """From an observation to the module's likeliest action. It is run as the gate runs it.

    Raises:
        InputError: Actions are neither one choice nor numbers in a box.
    """
    if not isinstance(space, spaces.Discrete | spaces.Box):
        raise InputError(f"caba cannot turn a module's output into an action of {space}. Give a function.")
    runner = Runner(str(next((weight.device for weight in module.parameters()), "cpu")))
    serving = private_copy(module) if any(layer.training for layer in module.modules()) else module

    def act(observation: Any) -> Any:
        (found,) = runner.outputs(serving, _batch(observation))
        found = found.values if isinstance(found, Traced) else found
        values = (found if isinstance(found, Tensor) else mode(found)).numpy(force=True)
        if isinstance(space, spaces.Box):
            return np.clip(values.reshape(space.shape), space.low, space.high).astype(space.dtype)
        if values.size != space.n:
            raise InputError(
                f"The module gives {values.size} values for {space.n} actions. Give one for each."
            )
        return int(space.start + values.argmax())

    return act


def _batch(observation: Any) -> Any:
    if isinstance(observation, Mapping):
        return {name: _batch(values) for name, values in observation.items()}
    return np.asarray(observation)[None]
