"""Layers of a language model that use the tuned matrix products."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device
from peft.tuners import lora
from torch import Tensor, autograd, nn
from transformers.pytorch_utils import Conv1D

from caba._models.language.low_rank import LowRank, read_low_rank
from caba._models.modules.arithmetic import Product, tuned_product
from caba._models.modules.arithmetic import float32_arithmetic as float32_arithmetic


@dataclass(frozen=True)
class Several:
    """One layer's factors as they are stored, for each sequence of a batch."""

    ups: list[Tensor]
    downs: list[Tensor]
    scaling: float


def tune(modules: Iterable[nn.Module]) -> None:
    """Let linear layers use tuned products. Call it again on an adapter's layers when its values change."""
    for module in modules:
        if type(module) in _TUNED:
            module.__class__ = _TUNED[type(module)]
        if isinstance(module, _LoraLinear):
            module.__dict__["update"] = read_low_rank(module)


def is_tuned_lora(layer: nn.Module) -> bool:
    """Whether it applies its attribute `update`, in place of PEFT's weights."""
    return type(layer) is _LoraLinear


class _FrozenProduct(autograd.Function):
    """A tuned product that passes gradients to its inputs, and none to its weights."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        ctx.weight, ctx.product = weight, product
        # Detached, since a view made here could not be changed in place, as LoRA layers do.
        return product(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.product(gradient, ctx.weight.T, None), None, None, None


def _times(product: Product, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if inputs.requires_grad:
        return _FrozenProduct.apply(inputs, weight, bias, product)  # type: ignore[no-untyped-call]
    return product(inputs, weight, bias)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Any:  # noqa: A002
        return _times(tuned_product(input) or nn.functional.linear, input, self.weight, self.bias)


class _Conv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Any:
        product = tuned_product(x)
        return _times(product, x, self.weight.T, self.bias) if product else super().forward(x)


class _LoraLinear(lora.Linear):  # type: ignore[misc]
    """Adds the update into the base layer's output in place, where PEFT makes three copies."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        update, base = self.update, self.base_layer
        if self.disable_adapters:
            return base(x, *args, **kwargs)
        if (product := tuned_product(x)) is None:
            return super().forward(x, *args, **kwargs)
        result = base(x, *args, **kwargs).contiguous()
        if isinstance(update, Several):
            # Stacked here, where they stay in cache and take no second copy of each adapter.
            up, down = (torch.stack(factors).to(x) for factors in (update.ups, update.downs))
            return result.baddbmm_(x.bmm(down.mT), up.mT, alpha=update.scaling)
        rows = result.view(-1, result.shape[-1])
        if update.up.device != x.device:  # Its block lies elsewhere between calls.
            update = LowRank(*send_to_device(tuple(vars(update).values()), x.device))
        rows.addmm_(_times(product, x.reshape(-1, x.shape[-1]), update.down, None), update.up.T)
        if update.bias is not None:
            rows += update.bias
        if update.gain is not None:
            rows *= update.gain
            if base.bias is not None:
                rows += (1 - update.gain) * base.bias
        return result


_TUNED: dict[type, type] = {nn.Linear: _Linear, Conv1D: _Conv1D, lora.Linear: _LoraLinear}
