"""A small classifier as layers whose slopes are known, for a certificate. An unknown layer means none.

Types are matched exactly, since a subclass could compute anything.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from caba._errors import CabaError
from caba._models.linear.head import Head
from caba._retention import lipschitz
from caba._retention.lipschitz import IDENTITY, Activation, Layer

_SCIKIT_LEARN = {
    "identity": IDENTITY,
    "relu": lipschitz.RELU,
    "tanh": lipschitz.TANH,
    "logistic": lipschitz.SIGMOID,
}
_TORCH = {
    "ReLU": lipschitz.RELU,
    "Tanh": lipschitz.TANH,
    "Sigmoid": lipschitz.SIGMOID,
    "SiLU": lipschitz.SILU,
}


class UnknownLayerError(CabaError):
    """A model has a part whose slope is not known. The message names it."""


def layers_of(model: Any) -> list[Layer]:
    """A model's layers in float64, the last giving one logit a class.

    Raises:
        UnknownLayerError: It is not a head, or a plain perceptron of scikit-learn's or torch's.
    """
    layers: list[Layer] = []
    for part in _parts(model):
        last = layers[-1] if layers and layers[-1].activation is IDENTITY else None
        if isinstance(part, Activation):
            if last is None:
                raise UnknownLayerError(f"a {part.name} that follows no linear layer")
            layers[-1] = Layer(last.weight, last.bias, part)
        elif last is None:
            layers.append(part)
        else:
            # One product has a smaller norm than its factors.
            layers[-1] = Layer(part.weight @ last.weight, part.weight @ last.bias + part.bias)
    if not layers or layers[-1].activation is not IDENTITY:
        raise UnknownLayerError("an output that is not a linear layer's logits")
    if len((last := layers[-1]).bias) == 1:
        layers[-1] = Layer(np.vstack([0 * last.weight, last.weight]), np.append(0.0, last.bias))
    return layers


def is_softmax(model: Any) -> bool:
    """Whether it is scikit-learn's logistic regression, with its scores as the logits of a softmax."""
    named = type(model).__name__ in {"LogisticRegression", "LogisticRegressionCV"}
    if not (named and type(model).__module__.startswith("sklearn.") and isinstance(model.coef_, np.ndarray)):
        return False
    # Before scikit-learn 1.8, these gave one sigmoid a class, or doubled a binary model's score.
    chosen = getattr(model, "multi_class", None)
    if len(model.coef_) == 1:
        return chosen != "multinomial"
    return bool(chosen != "ovr" and model.solver != "liblinear")


def _parts(model: Any) -> Iterator[Layer | Activation]:
    module, name = type(model).__module__, type(model).__name__
    if type(model) is Head:
        yield _affine(model.weight, model.bias)
    elif module.startswith("sklearn."):
        yield from _estimator_parts(model, name)
    elif module.startswith("torch.nn.modules.") and not (model._forward_hooks or model._forward_pre_hooks):
        yield from _module_parts(model, name)
    else:
        raise UnknownLayerError(f"a {name}")


def _estimator_parts(model: Any, name: str) -> Iterator[Layer | Activation]:
    if name == "Pipeline":
        for _, step in model.steps:
            yield from () if step in (None, "passthrough") else _parts(step)
    elif name == "StandardScaler":
        scale = model.scale_ if model.with_std else np.ones(model.n_features_in_)
        yield _affine(np.diag(1 / scale), -model.mean_ / scale if model.with_mean else 0)
    elif name == "MinMaxScaler" and not model.clip:
        yield _affine(np.diag(model.scale_), model.min_)
    elif is_softmax(model):
        yield _affine(model.coef_, model.intercept_)
    elif name == "MLPClassifier":
        for n, (weight, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
            yield from [_SCIKIT_LEARN[model.activation]] * bool(n)
            yield _affine(weight.T, bias)
    else:
        raise UnknownLayerError(f"a {name}")


def _module_parts(model: Any, name: str) -> Iterator[Layer | Activation]:
    if "forward" in vars(model):
        raise UnknownLayerError(f"a {name} with a forward of its own")
    if name == "Sequential":
        for child in model:
            yield from _parts(child)
    elif name == "Linear":
        weight, bias = (
            t if t is None else t.detach().cpu().double().numpy() for t in (model.weight, model.bias)
        )
        yield _affine(weight, 0 if bias is None else bias)
    elif name in _TORCH:
        yield _TORCH[name]
    elif name == "LeakyReLU":
        yield lipschitz.leaky_relu(model.negative_slope)
    elif name == "GELU" and model.approximate == "none":
        yield lipschitz.GELU
    elif name not in {"Identity", "Dropout"}:
        raise UnknownLayerError(f"a {name}")


def _affine(weight: Any, bias: Any) -> Layer:
    return Layer(np.asarray(weight, np.float64), np.zeros(len(weight)) + np.asarray(bias, np.float64))
