"""One layer's LoRA or DoRA update, apart from how PEFT scales and stores it.

The layer's weight is gain ⊙ (W + up · down), outputs × inputs, with one gain an output. Fused experts add a
leading axis to both factors.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

ADAPTER = "default"


@dataclass(frozen=True)
class LowRank:
    """An update, with LoRA's scaling folded into `up` and `bias`. Plain LoRA has no gain."""

    up: Tensor
    down: Tensor
    bias: Tensor | None = None
    gain: Tensor | None = None

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    def applied_to(self, weight: Tensor) -> Tensor:
        """The updated weight."""
        updated = torch.addmm(weight, self.up, self.down)
        return updated if self.gain is None else updated.mul_(self.gain[:, None])


def blend(parts: list[tuple[float, LowRank | None]], rank: int) -> LowRank:
    """The update whose weight is the weighted mean of the parts' weights; None stands for no update.

    With gains gᵢ the mean is e ⊙ (W + Σ shareᵢ·gᵢ/e ⊙ upᵢ·downᵢ), where e = Σ shareᵢ·gᵢ. Stacking the factors
    makes that exact. Past `rank`, the nearest update of that rank is kept.
    """
    present = [(share, part) for share, part in parts if part is not None and share]
    if not present:
        return blend([(1.0, _nothing(next(part for _, part in parts if part is not None)))], rank)
    up = torch.cat([share * p.up * (1 if p.gain is None else p.gain[:, None]) for share, p in present], -1)
    down = torch.cat([part.down for _, part in present], -2)
    if up.shape[-1] > rank:
        up, down = _nearest(up, down, rank)
    biases = [share * part.bias for share, part in present if part.bias is not None]
    gains = [share * (part.gain - 1) for share, part in present if part.gain is not None]
    gain = 1 + torch.stack(gains).sum(0) if gains else None
    bias = torch.stack(biases).sum(0) if biases else None
    return LowRank(up if gain is None else up / gain[:, None], down, bias, gain)


def trainable(update: LowRank, rank: int) -> LowRank:
    """The same update at a larger rank. The spare part starts as PEFT's does, since zeros get no gradient."""
    *experts, _, width = update.down.shape
    fresh = torch.rand(*experts, rank - update.rank, width, generator=torch.Generator().manual_seed(0))
    down = torch.cat([update.down, (2 * fresh - 1).to(update.down) / width**0.5], -2)
    return replace(update, up=torch.nn.functional.pad(update.up, (0, rank - update.rank)), down=down)


def compact(update: LowRank) -> LowRank:
    """The same update without the ranks that hold only rounding error."""
    up, down = _nearest(update.up, update.down, update.rank)
    strength = up.square().sum(0)
    used = strength > 1e-5 * strength.max()
    return replace(update, up=up[:, used], down=down[used])


def _nothing(like: LowRank) -> LowRank:
    return LowRank(torch.zeros_like(like.up), like.down)


def _nearest(up: Tensor, down: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    # The SVD of the small core, never of the full product.
    left, left_core = torch.linalg.qr(up)
    right, right_core = torch.linalg.qr(down.mT)
    u, singular, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
    root = singular[..., None, :rank].sqrt()
    return left @ (u[..., :rank] * root), (root.mT * vh[..., :rank, :]) @ right.mT


def is_transposed(layer: Any) -> bool:
    """Whether the base weight is stored as inputs × outputs, as in embeddings and GPT-2's Conv1D."""
    return isinstance(layer, lora.Embedding) or bool(layer.fan_in_fan_out)


def base_weight(layer: Any) -> Tensor:
    """A linear or embedding layer's own weight, outputs × inputs."""
    weight: Tensor = layer.get_base_layer().weight.detach()
    return weight.T if is_transposed(layer) else weight


def read_low_rank(layer: Any) -> LowRank:
    """The update that a PEFT layer applies now. It shares no memory with the layer."""
    scaling, bias = layer.scaling[ADAPTER], None
    if isinstance(layer, lora.Embedding):
        up, down = layer.lora_embedding_B[ADAPTER], layer.lora_embedding_A[ADAPTER]
    else:
        up, down, bias = (
            layer.lora_B[ADAPTER].weight,
            layer.lora_A[ADAPTER].weight,
            layer.lora_B[ADAPTER].bias,
        )
    if (experts := getattr(layer, "num_experts", 1)) > 1:
        up, down = up.unflatten(1, (-1, experts)).permute(2, 0, 1), down.unflatten(0, (experts, -1))
    up, down, gain = scaling * up.detach(), down.detach().clone(), None
    if layer.use_dora[ADAPTER]:
        norms = LowRank(up, down).applied_to(base_weight(layer)).norm(dim=1)
        gain = layer.lora_magnitude_vector[ADAPTER].weight.detach() / norms
    return LowRank(up, down, None if bias is None else scaling * bias.detach(), gain)


def stored_tensors(update: LowRank, layer: Any) -> dict[str, Tensor]:
    """What a PEFT layer must load to apply the update, by the end of each key."""
    scaling, spare = layer.scaling[ADAPTER], layer.r[ADAPTER] - update.rank
    up, down = update.up / scaling, update.down
    if spare:
        up, down = torch.nn.functional.pad(up, (0, spare)), torch.nn.functional.pad(down, (0, 0, 0, spare))
    if up.dim() == 3:
        up, down = up.permute(1, 2, 0).flatten(1), down.flatten(0, 1)
    if isinstance(layer, lora.Embedding):
        tensors = {"lora_embedding_A": down, "lora_embedding_B": up}
    else:
        tensors = {"lora_A.weight": down, "lora_B.weight": up}
        if layer.lora_bias[ADAPTER]:
            tensors["lora_B.bias"] = up.new_zeros(len(up)) if update.bias is None else update.bias / scaling
    if layer.use_dora[ADAPTER]:
        norms = LowRank(update.up, update.down).applied_to(base_weight(layer)).norm(dim=1)
        tensors["lora_magnitude_vector"] = norms if update.gain is None else update.gain * norms
    return tensors
