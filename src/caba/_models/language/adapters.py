"""The path between two adapters on one base, or from the base to an adapter.

It interpolates what the adapters do to the weights, never their factors. A step ships as one adapter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import peft
import torch
from torch import Tensor

from caba._errors import InputError, some
from caba._models.language.adapter_files import Adapter, common_base, declared_base, read_adapter
from caba._models.language.engine import Weights
from caba._models.language.loading import (
    load_in_float32,
    require_finite,
    same_values,
    same_weights,
    storage_type,
)
from caba._models.language.low_rank import LowRank, blend, is_transposed, stored_tensors, trainable
from caba._models.language.mount import Change, Mount
from caba._models.language.paired import engine_for
from caba._models.language.placement import spare_bytes
from caba._models.language.sources import Source
from caba._models.modules.devices import Named


class AdapterPath:
    """A base in float32, and the two adapters.

    Raises:
        InputError: An adapter does not fit the base, or is of a kind that cannot be scaled exactly.
    """

    kind: Final = "adapter-updates"

    def __init__(self, current: Source, candidate: Source, device: Named, max_rank: int | None) -> None:
        self.base = common_base(current, candidate)
        self._base_type = storage_type(self.base)
        old = read_adapter(current, self.base, self._base_type) if current.is_adapter else None
        self._new = read_adapter(candidate, self.base, self._base_type)
        model = load_in_float32(self.base, device)
        require_finite(model.state_dict(), self.base)
        self.engine = engine_for(model)
        self.mount = Mount(model)
        with self.engine.arithmetic():
            self._whole, start = self.mount.change(self._new), self.mount.change(old)
            self._saved = _outermost(start.saved | self._whole.saved)
            self._start, self._end = self._folded(start), self._folded(self._whole)
        ranks = [update.rank for change in (start, self._whole) for update in change.low_rank.values()]
        self.max_rank: int = max_rank or max(ranks, default=1)
        self._ranks = {
            name: min(
                self.max_rank,
                sum(c.low_rank[name].rank for c in (self._start, self._end) if name in c.low_rank),
            )
            for name in {**self._end.low_rank, **self._start.low_rank}
        }
        self._dense_names = sorted({*self._start.dense, *self._end.dense})
        self.current: Weights = _Adapted(self, old)
        self.candidate: Weights = _Adapted(self, self._new)

    def at(self, step: float) -> Weights | None:
        """What would ship at a step, or None if that leaves every weight as it was."""
        with self.engine.arithmetic():
            dense = {name: self._dense_at(name, step) for name in self._dense_names}
            if not self._low_rank_moves and all(
                same_values(self._dense(self._start, n), v) for n, v in dense.items()
            ):
                return None
            if step == 1 and all(update.rank <= self.max_rank for update in self._whole.low_rank.values()):
                return self.candidate
            updates = {
                name: blend(
                    [(1 - step, self._start.low_rank.get(name)), (step, self._end.low_rank.get(name))], rank
                )
                for name, rank in self._ranks.items()
            }
            return _Adapted(self, self._adapter_with(updates, dense))

    def wear_together(self, steps: Sequence[float]) -> list[float]:
        """Give each sequence of a batch what would ship at one step. Returns the steps worn, if any."""
        adapters: dict[float, Adapter] = {}
        room = spare_bytes(self.engine.model)
        for step in steps:
            weights = self.at(step)
            adapter = weights.adapter if isinstance(weights, _Adapted) else None
            if adapter is None or not self.mount.plain(adapter):
                break
            adapters[step] = adapter
            if (room := room - 4 * sum(value.numel() for value in adapter.tensors.values())) <= 0:
                break
        if adapters:
            self.engine.wear(None)
            self.mount.wear_together(list(adapters.values()))
        return list(adapters)

    def room(self) -> dict[str, tuple[int, LowRank | None]]:
        """For each weight that the candidate adapts: the rank that may ship, and the current update."""
        return {name: (self._ranks[name], self._start.low_rank.get(name)) for name in self._end.low_rank}

    def amended(self, updates: dict[str, LowRank]) -> Weights:
        """The current model with these updates in place of its own, as an adapter like the candidate."""
        with self.engine.arithmetic():
            whole = {}
            for name, rank in self._ranks.items():
                kept = [
                    (1.0, updates.get(name, self._start.low_rank.get(name))),
                    (0.0, self._end.low_rank.get(name)),
                ]
                whole[name] = trainable(blend(kept, rank), rank)
            dense = {name: self._dense_at(name, 0.0) for name in self._dense_names}
            return _Adapted(self, self._adapter_with(whole, dense))

    def sibling(self, source: Source) -> Weights | None:
        """Another model as weights for this network, if it is the base or an adapter on it."""
        if not same_weights(self.base, declared_base(source) if source.is_adapter else source):
            return None
        return _Adapted(self, read_adapter(source, self.base, self._base_type) if source.is_adapter else None)

    def _adapter_with(self, updates: dict[str, LowRank], dense: dict[str, Tensor]) -> Adapter:
        config, mount = self._config, self.mount
        self.engine.wear(None)
        mount.shape(config, self._new.name)
        if unplaced := set(mount.layers) ^ set(self._ranks):
            raise InputError(
                f"No one adapter can hold both updates of {some(sorted(unplaced))}. Merge them first."
            )
        tensors = {}
        for name, (prefix, layer) in mount.layers.items():
            for key, value in stored_tensors(updates[name], layer).items():
                tensors[f"{prefix}.{key}"] = value.to(self._stored_type(f"{prefix}.{key}"))
        return Adapter(
            self._new.name, config, tensors | {self._key(name): value for name, value in dense.items()}
        )

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The candidate's configuration, changed only where it cannot hold the blend."""
        old, whole = self._start.config, self._whole
        changes: dict[str, Any] = {flag: True for flag in ("use_dora", "lora_bias") if old.get(flag)}
        if whole.config["bias"] == "none" and old.get("bias", "none") != "none":
            changes["bias"] = old["bias"]
        if self._ranks != {name: update.rank for name, update in whole.low_rank.items()}:
            # One rank and one scaling, since some servers ignore the patterns.
            rank = max(self._ranks.values(), default=1)
            alpha = rank * max(1, round(whole.config["lora_alpha"] / whole.config["r"]))
            changes |= {
                "r": rank,
                "lora_alpha": alpha,
                "rank_pattern": {},
                "alpha_pattern": {},
                "use_rslora": False,
                "init_lora_weights": True,
            }
        if (
            set(self._ranks) != set(whole.low_rank)
            or self._saved != whole.saved
            or whole.config["ensure_weight_tying"]
        ):
            layers = {name: (self._end.layers | self._start.layers)[name] for name in sorted(self._ranks)}
            parameters = [name for name, layer in layers.items() if hasattr(layer, "parameter_name")]
            changes |= {
                "target_modules": [name.removesuffix(".weight") for name in layers if name not in parameters],
                "target_parameters": parameters or None,
                "modules_to_save": sorted(self._saved) or None,
                "ensure_weight_tying": False,
                **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
            }
        config = self._new.config
        if changes:
            config = (
                config
                | {
                    key: whole.config[key]
                    for key in ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
                }
                | changes
            )
        if config.get("use_dora") and (config.get("lora_bias") or set(self._ranks) & set(self._dense_names)):
            raise InputError(
                f"{self._new.name}: DoRA cannot be blended exactly with lora_bias, or on a weight that an "
                "adapter "
                "also replaces. Merge the adapters into their base, and gate the full checkpoints."
            )
        return config

    @cached_property
    def _low_rank_moves(self) -> bool:
        def parts(update: LowRank | None, like: LowRank) -> list[Tensor]:
            update = blend([(1.0, update), (0.0, like)], like.rank + (update or like).rank)
            outputs = update.up.new_zeros(update.up.shape[-2])
            return [
                update.up @ update.down,
                outputs if update.bias is None else update.bias,
                outputs + (1 if update.gain is None else update.gain),
            ]

        for name in self._ranks:
            old, new = self._start.low_rank.get(name), self._end.low_rank.get(name)
            like = new or self._start.low_rank[name]
            # Equal up to float32 rounding: an untrained DoRA's gains are 1 only to the last bit.
            pairs = zip(parts(old, like), parts(new, like), strict=True)
            if any((a - b).abs().max() > 1e-6 * a.abs().max() for a, b in pairs):
                return True
        return False

    def _folded(self, change: Change) -> Change:
        """The change with its low-rank updates merged into modules that the other adapter saves whole."""
        low_rank, dense = dict(change.low_rank), dict(change.dense)
        for name in filter(self._is_saved, self.mount.base):
            dense.setdefault(name, self.mount.base[name])
        for name in filter(self._is_saved, change.low_rank):
            update, layer = low_rank.pop(name), change.layers[name]
            if hasattr(layer, "parameter_name") or update.bias is not None:
                raise InputError(
                    f"One adapter saves {name} whole and the other has LoRA on it. Merge them first."
                )
            dense[name] = (
                update.applied_to(dense[name].T).T if is_transposed(layer) else update.applied_to(dense[name])
            )
        return replace(change, low_rank=low_rank, dense=dense)

    def _is_saved(self, name: str) -> bool:
        return any(name.startswith(f"{module}.") for module in self._saved)

    def _dense(self, change: Change, name: str) -> Tensor:
        return change.dense.get(name, self.mount.base[name])

    def _dense_at(self, name: str, step: float) -> Tensor:
        start, end = self._dense(self._start, name), self._dense(self._end, name)
        if not end.is_floating_point():
            return end
        return (
            torch.lerp(start, end, step)
            .to(self._base_type)
            .to(self._stored_type(self._key(name), self._base_type))
        )

    def _key(self, name: str) -> str:
        module, _, tensor = name.rpartition(".")
        wrappings = sum(wrapped.rpartition(".")[0] == module for wrapped in self._ranks)
        return f"base_model.model.{module}{'.base_layer' * wrappings}.{tensor}"

    def _stored_type(self, key: str, otherwise: torch.dtype | None = None) -> torch.dtype:
        tensors = self._new.tensors
        if key in tensors:
            return tensors[key].dtype
        return otherwise or next(
            (value.dtype for name, value in tensors.items() if ".lora_" in name), torch.float32
        )


@dataclass(frozen=True, eq=False)
class _Adapted:
    path: AdapterPath
    adapter: Adapter | None

    def wear(self) -> None:
        self.path.mount.wear(self.adapter)

    def save(self, folder: Path) -> None:
        if self.adapter is None:
            raise RuntimeError("The bare base is never shipped.")
        self.adapter.save(folder)

    def load(self, folder: Path) -> Any:
        base = load_in_float32(self.path.base)
        base.name_or_path = base.config.name_or_path = self.path.base.address
        return peft.PeftModel.from_pretrained(base, folder)


def _outermost(modules: frozenset[str]) -> frozenset[str]:
    return frozenset(name for name in modules if not any(name.startswith(f"{other}.") for other in modules))
