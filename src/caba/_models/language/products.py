"""The fastest matrix products on this machine that keep float32 accuracy."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from caba._models.language.low_rank import read_low_rank

# oneDNN keeps the code that it generates for each new row count, 2 MB a time, up to 1,024 by default.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
os.environ.setdefault("LRU_CACHE_CAPACITY", "48")

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_product: ContextVar[Product | None] = ContextVar("product", default=None)


@contextmanager
def float32_arithmetic(device: torch.device, *, tuned: bool) -> Iterator[None]:
    """Compute in true float32, whatever the caller has set. Without `tuned`, layers run their stock code."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        cudnn, onednn = backends.cudnn, backends.mkldnn
        for operation in (
            backends.cuda.matmul,
            cudnn.conv,
            cudnn.rnn,
            onednn.matmul,
            onednn.conv,
            onednn.rnn,
        ):
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "ieee"
        stack.callback(_product.reset, _product.set(_fastest(device.type) if tuned else None))
        yield


def tune(modules: Iterable[nn.Module]) -> None:
    """Let linear layers use tuned products. Call it again on an adapter's layers when its values change."""
    for module in modules:
        if type(module) in _TUNED:
            module.__class__ = _TUNED[type(module)]
        if isinstance(module, _LoraLinear):
            module.__dict__["update"] = read_low_rank(module)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


@cache
def _fastest(device_type: str) -> Product:
    # On AMD cores oneDNN is twice as fast as the BLAS behind torch's own product.
    if device_type != "cpu" or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return nn.functional.linear
    inputs, weight = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    # An environment variable can tell oneDNN to round through bfloat16.
    if (_onednn(inputs, weight, None) - inputs.double() @ weight.double().T).abs().max() > 1e-3:
        return nn.functional.linear

    def seconds(product: Product) -> float:
        start = time.perf_counter()
        product(inputs, weight, None)
        return time.perf_counter() - start

    stock, onednn = map(
        min, zip(*((seconds(nn.functional.linear), seconds(_onednn)) for _ in range(8)), strict=True)
    )
    return nn.functional.linear if stock < 0.8 * onednn else _onednn


def _applies(inputs: Tensor) -> Product | None:
    # Experts that no token chose get an empty input, which oneDNN does not take.
    return _product.get() if inputs.numel() and inputs.dim() > 1 and inputs.dtype == torch.float32 else None


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        return (_applies(input) or nn.functional.linear)(input, self.weight, self.bias)


class _Conv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Any:
        product = _applies(x)
        return product(x, self.weight.T, self.bias) if product else super().forward(x)


class _LoraLinear(lora.Linear):  # type: ignore[misc]
    """Adds the update into the base layer's output in place, where PEFT makes three copies."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        update, base = self.update, self.base_layer
        if _applies(x) is None:
            return super().forward(x, *args, **kwargs)
        result = base(x, *args, **kwargs).contiguous()
        rows = result.view(-1, result.shape[-1])
        rows.addmm_(x.reshape(-1, x.shape[-1]) @ update.down.T, update.up.T)
        if update.bias is not None:
            rows += update.bias
        if update.gain is not None:
            rows *= update.gain
            if base.bias is not None:
                rows += (1 - update.gain) * base.bias
        return result


_TUNED: dict[type, type] = {nn.Linear: _Linear, Conv1D: _Conv1D, lora.Linear: _LoraLinear}
