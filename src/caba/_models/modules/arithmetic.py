"""True float32 arithmetic, with the fastest matrix products on this machine that keep its accuracy."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from caba._models.blame import blaming

# oneDNN keeps the code that it generates for each new row count, 2 MB a time, up to 1,024 by default.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
os.environ.setdefault("LRU_CACHE_CAPACITY", "48")

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_product: ContextVar[Product | None] = ContextVar("product", default=None)


def choose_device(name: str | None) -> torch.device:
    """The named device, or else CUDA where there is one.

    Raises:
        InputError: It does not exist here.
    """
    with blaming(f"Device {name!r} cannot be used", "Choose cpu, cuda or cuda:N."):
        probe = torch.zeros(
            1, device=name or ("cuda" if torch.cuda.is_available() else "cpu"), dtype=torch.float64
        )
        probe.item()
    return probe.device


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


def tuned_product(inputs: Tensor) -> Product | None:
    """The product to use on these inputs; None for the layer's stock code."""
    # Experts that no token chose get an empty input, which oneDNN does not take.
    return _product.get() if inputs.numel() and inputs.dim() > 1 and inputs.dtype == torch.float32 else None
