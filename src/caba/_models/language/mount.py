"""Putting adapters on the network with stock PEFT, so that what is measured is what PEFT will load."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import peft
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from caba._errors import InputError, some
from caba._models.language.adapter_files import Adapter
from caba._models.language.loading import quietly, same_values
from caba._models.language.low_rank import ADAPTER, LowRank, read_low_rank
from caba._models.language.products import Several, is_tuned_lora, tune
from caba._models.language.sources import blaming, without_peft_wrapping


@dataclass(frozen=True)
class Change:
    """What an adapter does to its base. Weights go by their names in the base model.

    Attributes:
        config: Its configuration, as PEFT resolved it for this model.
        low_rank: The update of each weight that has one.
        layers: The PEFT layer of each of those.
        dense: Weights replaced outright: those of saved modules, trained biases, saved embeddings.
        saved: The modules of which the adapter holds its own copy.
    """

    config: dict[str, Any]
    low_rank: dict[str, LowRank]
    layers: dict[str, Any]
    dense: dict[str, Tensor]
    saved: frozenset[str]


class Mount:
    """A network that holds one adapter at a time.

    Attributes:
        base: The base model's own tensors, which nothing here overwrites.
        layers: For each weight with a low-rank update, the prefix of its keys and its PEFT layer.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._slots: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.base = {name: slot.data for name, slot in self._slots.items()}
        self.layers: dict[str, tuple[str, Any]] = {}
        self._wrapped: Any = None
        self._config: dict[str, Any] | None = None
        self._replaced: list[str] = []
        self._targets: dict[str, Tensor] = {}
        self._loaded: dict[str, Any] | None = None
        self._on = True
        tune(model.modules())

    def shape(self, config: dict[str, Any], name: str = "") -> None:
        """Give the network the layers that a configuration asks for."""
        self._switch(on=True)
        if config == self._config:
            return
        if self._wrapped is not None:
            self._wrapped.unload()
        self._wrapped, self._config, self._loaded, self.layers = None, None, None, {}
        with quietly(), blaming(f"{name} does not fit its base", "Check the base model and target_modules."):
            self._wrapped = peft.PeftModel(self._model, peft.LoraConfig(**copy.deepcopy(config))).eval()
        self._config = config
        slots = self._wrapped.state_dict(keep_vars=True)
        with quietly():
            self._targets = peft.get_peft_model_state_dict(self._wrapped, slots, save_embedding_layers=False)
        for prefix, layer in self._wrapped.named_modules():
            if not isinstance(layer, lora.LoraLayer):
                continue
            if not isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper):
                raise InputError(
                    f"{name}: caba cannot scale LoRA on a {type(layer).__name__} layer. Merge it first."
                )
            self.layers[f"{without_peft_wrapping(prefix)}.{getattr(layer, 'parameter_name', 'weight')}"] = (
                prefix,
                layer,
            )
        tune(layer for _, layer in self.layers.values())

    def wear(self, adapter: Adapter | None) -> None:
        """Load an adapter, or none.

        Raises:
            InputError: Its weights and the layers that its configuration makes do not match one to one.
        """
        if adapter is None:
            self._switch(on=False)
            return
        self.shape(adapter.config, adapter.name)
        # PEFT loads trained biases and saved embeddings straight into the base's tensors.
        self._replaced = [name for name in map(without_peft_wrapping, adapter.tensors) if name in self.base]
        for name in self._replaced:
            self._slots[name].data = self.base[name].clone()
        shapes = {key: value.shape for key, value in adapter.tensors.items()}
        if self._loaded == shapes and shapes.keys() == self._targets.keys():
            # PEFT has just placed the same keys, and its search for them costs as much as a witness.
            for key, value in adapter.tensors.items():
                self._targets[key].data.copy_(value)
        else:
            self._load(adapter)
            self._loaded = shapes
        tune(layer for _, layer in self.layers.values())

    def wear_together(self, adapters: Sequence[Adapter]) -> None:
        """Give each sequence of a batch its own adapter. Each must be `plain`."""
        self.shape(adapters[0].config, adapters[0].name)
        for prefix, layer in self.layers.values():
            ups, downs = (
                [each.tensors[f"{prefix}.lora_{side}.weight"] for each in adapters] for side in "BA"
            )
            layer.__dict__["update"] = Several(ups, downs, layer.scaling[ADAPTER])

    def plain(self, adapter: Adapter) -> bool:
        """Whether an adapter in the present shape is only two factors on linear layers before the head."""
        head = self._model.get_output_embeddings()
        return (
            adapter.config == self._config
            and len(adapter.tensors) == 2 * len(self.layers)
            and all(is_tuned_lora(layer) and layer is not head for _, layer in self.layers.values())
        )

    def _switch(self, *, on: bool) -> None:
        """Restore the base's tensors. An adapter's layers stay, since PEFT is slow to make them."""
        for replaced in self._replaced:
            self._slots[replaced].data = self.base[replaced]
        self._replaced = []
        if self._wrapped is not None and on != self._on:
            tuner = self._wrapped.base_model
            with quietly():
                tuner.enable_adapter_layers() if on else tuner.disable_adapter_layers()
            self._model.requires_grad_(False)  # Switching turns some on.
        self._on = on

    def _load(self, adapter: Adapter) -> None:
        fix = "Its base, vocabulary and configuration must be those that it was trained with."
        with quietly(), blaming(f"{adapter.name}: its weights do not fit the model", fix):
            report = peft.set_peft_model_state_dict(self._wrapped, adapter.tensors)
        faults = {
            "match no layer": report.unexpected_keys,
            "are missing": [key for key in report.missing_keys if ".lora_" in key],
        }
        if found := [
            f"{len(keys)} {fault} ({some(k.replace('.' + ADAPTER, '') for k in keys)})"
            for fault, keys in faults.items()
            if keys
        ]:
            raise InputError(f"{adapter.name}: of its weights, {'; '.join(found)}. {fix}")

    def change(self, adapter: Adapter | None) -> Change:
        """Wear an adapter and read what it does."""
        self.wear(adapter)
        if adapter is None:
            return Change({}, {}, {}, {}, frozenset())
        # A replaced embedding also moves a head that is tied to it.
        dense = {
            name: slot.data
            for name, slot in self._slots.items()
            if slot.data_ptr() != self.base[name].data_ptr() and not same_values(slot.data, self.base[name])
        }
        saved = {
            without_peft_wrapping(name): module.modules_to_save[ADAPTER]
            for name, module in self._wrapped.named_modules()
            if isinstance(module, ModulesToSaveWrapper)
        }
        for name, module in saved.items():
            dense |= {f"{name}.{key}": value.clone() for key, value in module.state_dict().items()}
        if unknown := set(dense) - set(self.base):
            raise InputError(
                f"{adapter.name}: {some(sorted(unknown))} lie in a saved module that also has LoRA. Merge "
                "it first."
            )
        layers = {name: layer for name, (_, layer) in self.layers.items()}
        config = json.loads(json.dumps(self._wrapped.peft_config[ADAPTER].to_dict(), default=sorted))
        return Change(
            config,
            {name: read_low_rank(layer) for name, layer in layers.items()},
            layers,
            dense,
            frozenset(saved),
        )
