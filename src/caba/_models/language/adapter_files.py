"""PEFT adapters as files: what is supported, and which base they belong to."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load, save_file
from torch import Tensor

from caba._errors import InputError, some
from caba._models.language.loading import require_finite, same_weights
from caba._models.language.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source, blaming, locate_named

# Any other setting must be at its default: an unknown one could change what the update is.
_UNDERSTOOD = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_bias", "lora_dropout", "modules_to_save", "peft_type",
    "peft_version", "r", "rank_pattern", "revision", "target_modules", "target_parameters", "task_type",
    "use_dora", "use_rslora",
}  # fmt: skip
# The others (PiSSA, OLoRA, LoftQ, ...) rewrite the base when the adapter loads.
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """The content of an adapter's two files."""

    name: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]

    def save(self, folder: Path) -> None:
        """Write both files."""
        (folder / ADAPTER_CONFIG).write_text(
            json.dumps(self.config, indent=2, sort_keys=True), encoding="utf-8"
        )
        tensors = {
            key: value.cpu().clone(memory_format=torch.contiguous_format)
            for key, value in self.tensors.items()
        }
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})


def read_adapter(source: Source, base: Source, base_type: torch.dtype) -> Adapter:
    """Read an adapter, as a default load onto `base` would hold it.

    Raises:
        InputError: Its files are damaged, a weight is not finite, or it uses a method that is not handled.
    """
    config = source.settings(ADAPTER_CONFIG)
    defaults = peft.LoraConfig().to_dict()
    refused = [
        key
        for key, value in config.items()
        if key not in _UNDERSTOOD and value and value != defaults.get(key)
    ]
    if config.get("init_lora_weights", True) not in _HARMLESS_STARTS:
        refused.append(f"init_lora_weights={config['init_lora_weights']}")
    if config.get("task_type") not in {None, "CAUSAL_LM", "SEQ_2_SEQ_LM"}:
        refused.append(f"task_type={config['task_type']}")
    if config.get("peft_type") != "LORA":
        refused = [f"peft_type={config.get('peft_type')}"]
    if refused:
        raise InputError(
            f"{source.name}: caba cannot scale an adapter with {some(refused, 6)} exactly. It handles "
            "LoRA, rsLoRA "
            "and DoRA on language models. Merge the adapter into its base, and gate the full checkpoint."
        )
    with blaming(f"{source.name}/{ADAPTER_WEIGHTS}", "Save or copy the adapter again."):
        # Not mapped: a trainer may still be writing checkpoints to this file.
        tensors = load((source.folder / ADAPTER_WEIGHTS).read_bytes())
    # Saved modules and biases load into the base's own type; LoRA's factors keep theirs.
    for key, value in tensors.items():
        if ".lora_" not in key and value.is_floating_point():
            tensors[key] = value.to(base_type).to(value.dtype)
    require_finite(tensors, source)
    named = {"base_model_name_or_path": base.address or None, "revision": base.revision}
    return Adapter(
        source.name, {key: value for key, value in config.items() if key in defaults} | named, tensors
    )


def common_base(current: Source, candidate: Source) -> Source:
    """The checkpoint under both: the current model itself, or the base that its adapter names.

    Raises:
        InputError: The base cannot be found, or the candidate is known to belong to another.
    """
    base = declared_base(current) if current.is_adapter else current
    theirs = None
    # A base that only the training machine had cannot be compared; what ships names ours.
    with suppress(InputError):
        theirs = declared_base(candidate, offline=True)
    if theirs is not None and not same_weights(base, theirs):
        raise InputError(
            f"{candidate.name}: this adapter's base is {theirs.name}, whose weights are not those of "
            f"{base.name}. "
            f"Gate it against its own base, or correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    return base


def declared_base(adapter: Source, *, offline: bool = False) -> Source:
    """The checkpoint that an adapter belongs on.

    Raises:
        InputError: It names none that can be loaded.
    """
    if adapter.base is not None:
        return adapter.base
    config = adapter.settings(ADAPTER_CONFIG)
    fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to a full checkpoint."
    if not config.get("base_model_name_or_path"):
        raise InputError(f"{adapter.name}: the adapter names no base. {fix}")
    try:
        base = locate_named(
            str(config["base_model_name_or_path"]), revision=config.get("revision"), offline=offline
        )
    except InputError as error:
        raise InputError(f"{adapter.name}: its base cannot be loaded. {fix} {error}") from error
    if base.is_adapter:
        raise InputError(f"{adapter.name}: its base, {base.name}, is itself an adapter. {fix}")
    return base
