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

from caba._models.modules.devices import choose_device as choose_device

# oneDNN keeps the code that it generates for each new row count, 2 MB a time, up to 1,024 by default.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
os.environ.setdefault("LRU_CACHE_CAPACITY", "48")

# Fewer rows wait for the weights, however they are multiplied.
_FEWEST_SPLIT_ROWS = 256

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
        stack.callback(_product.reset, _product.set(_fastest(device) if tuned else None))
        yield


@contextmanager
def training_arithmetic(device: torch.device) -> Iterator[None]:
    """Tuned layers multiply in bfloat16, on a device that has it built in."""
    if device.type == "cpu":
        native = torch.cpu.get_capabilities().get("avx512_bf16")
    else:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    with float32_arithmetic(device, tuned=True), ExitStack() as stack:
        if native:
            stack.callback(_product.reset, _product.set(_rough_product))
        yield


def _rough_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs = nn.functional.linear(inputs.bfloat16(), weight.bfloat16()).float()
    return outputs if bias is None else outputs.add_(bias)


def onednn_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On AMD cores this is twice as fast as the BLAS behind torch's own product."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def split_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A float32 product on tensor cores, for a weight that bfloat16 holds exactly.

    Three bfloat16 terms hold all 24 bits of each input. Their products with the weight are exact, and are
    summed in float32. Any other weight gets the plain product.
    """
    rest = inputs.reshape(-1, inputs.shape[-1])
    if len(rest) < _FEWEST_SPLIT_ROWS or not ((narrow := weight.bfloat16()) == weight).all():
        return nn.functional.linear(inputs, weight, bias)
    high = rest.bfloat16()
    middle = (rest := rest - high).bfloat16()
    outputs = _widely((rest - middle).bfloat16(), narrow.T)
    for term in (middle, high):
        outputs += _widely(term, narrow.T)
    if bias is not None:
        outputs += bias
    return outputs.view(*inputs.shape[:-1], -1)


def _widely(left: Tensor, right: Tensor) -> Tensor:
    # Only CUDA has the kernel. Widening first gives the same products.
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()


@cache
def _fastest(device: torch.device) -> Product:
    """The device's tuned product, if it runs here, is as accurate as float32, and is not slower."""
    tuned, size = (onednn_product, 512) if device.type == "cpu" else (split_product, 4096)
    inputs, weight = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(device)
    weight = weight.bfloat16().float()
    try:
        error = (tuned(inputs, weight, None) - inputs.double() @ weight.double().T).abs().max()
    except (RuntimeError, AttributeError):
        return nn.functional.linear
    # An environment variable can tell oneDNN to round through bfloat16, which would be 200 times this.
    if not error <= 2e-6 * size:
        return nn.functional.linear

    def seconds(product: Product) -> float:
        start = time.perf_counter()
        product(inputs, weight, None)[0, 0].item()  # Waits for an accelerator.
        return time.perf_counter() - start

    stock, own = map(
        min, zip(*((seconds(nn.functional.linear), seconds(tuned)) for _ in range(8)), strict=True)
    )
    return nn.functional.linear if stock < 0.8 * own else tuned


def tuned_product(inputs: Tensor) -> Product | None:
    """The product to use on these inputs; None for the layer's stock code."""
    # Experts that no token chose get an empty input, which oneDNN does not take.
    return _product.get() if inputs.numel() and inputs.dim() > 1 and inputs.dtype == torch.float32 else None
