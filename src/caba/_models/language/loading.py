"""Loading checkpoints with stock transformers, and refusing what it would only warn about."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
import transformers
from safetensors import safe_open

from caba._errors import InputError, some
from caba._models.language.placement import widen
from caba._models.language.sources import Source, blaming
from caba._models.modules import weights
from caba._models.modules.devices import Named, rooms
from caba._models.modules.devices import choose_device as choose_device
from caba._models.modules.weights import same_values as same_values

_HALF_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16"}
# Older checkpoints store these constants, which transformers now computes.
_OLD_CONSTANTS = ("attn.bias", "attention.bias", "masked_bias", "inv_freq", "position_ids")
_QUANTISED = ("quantization_config", "compression_config", "quantization")
_OTHER_TASKS = ("Classification", "QuestionAnswering", "MultipleChoice", "MaskedLM")
# Training tools rewrite these, and they do not change what a forward pass computes.
_HARMLESS = {
    "_name_or_path", "architectures", "bos_token_id", "dtype", "eos_token_id", "gradient_checkpointing",
    "initializer_range", "output_router_logits", "pad_token_id", "router_aux_loss_coef",
    "tie_word_embeddings", "transformers_version", "use_cache",
}  # fmt: skip


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back the libraries' advice and progress bars, and leave the caller's random state alone."""
    log = transformers.utils.logging
    with ExitStack() as stack:
        stack.callback(log.set_verbosity, log.get_verbosity())
        if log.is_progress_bar_enabled():
            stack.callback(log.enable_progress_bar)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        log.set_verbosity(log.CRITICAL)
        log.disable_progress_bar()
        yield


def load_config(source: Source) -> Any:
    """A language model's configuration.

    Raises:
        InputError: It is of another kind, or quantised.
    """
    with blaming(source.name, "caba loads only architectures that are part of transformers."):
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    other_task = [name for name in config.architectures or [] if name.endswith(_OTHER_TASKS)]
    causal, paired = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    )
    if other_task or type(config) not in (paired if config.is_encoder_decoder else causal):
        kind = other_task[0] if other_task else config.model_type
        raise InputError(
            f"{source.name}: {kind} is not a causal language model, an encoder-decoder model of text, or a "
            "classifier of text or images. Wrap it in a torch.nn.Module that returns logits."
        )
    # MLX calls it "quantization", and early compressed-tensors "compression_config".
    for part, name in product((config, config.get_text_config()), _QUANTISED):
        if quantised := getattr(part, name, None):
            raise InputError(
                f"{source.name}: it is quantised ({quantised.get('quant_method', name)}), which caba "
                "cannot measure as it ships. Give the unquantised model."
            )
    return config


def load_model(source: Source, dtype: torch.dtype | str, *, whole: bool = False) -> Any:
    """The stock model on the CPU. With `whole`, every stored tensor must have a place in it.

    Raises:
        InputError: Its files are damaged, or do not match its architecture.
    """
    paired = load_config(source).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if paired else transformers.AutoModelForCausalLM
    return load_as(auto, source, dtype, whole=whole)


def load_as(auto: Any, source: Source, dtype: torch.dtype | str, *, whole: bool) -> Any:
    """`load_model`, with any of transformers' auto classes."""
    with blaming(f"{source.name} cannot be loaded", "Save or copy the model again."):
        model, report = auto.from_pretrained(
            source.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    faults = {
        "are missing": report["missing_keys"],
        "have the wrong shape": [key for key, *_ in report["mismatched_keys"]],
        "match no layer": [
            key for key in report["unexpected_keys"] if whole and not key.endswith(_OLD_CONSTANTS)
        ],
    }
    if found := [f"{some(sorted(keys))} {fault}" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"{source.name}: its weights do not fit a {type(model).__name__}: {'; '.join(found)}. "
            "Save the whole model with its own config.json."
        )
    return model.eval().requires_grad_(False)


def load_in_float32(source: Source, device: Named = "cpu") -> Any:
    """The values that a default load gives, held and computed in float32, on one device or several."""
    if (limits := rooms(device)) != {torch.device("cpu"): math.inf}:
        return widen(load_model(source, "auto"), limits)
    model = load_model(source, torch.float32)
    half = _HALF_TYPES.get(storage_type(source))
    if half and _stored_types(source) & {"F64", "F32", "F16", "BF16"} != {half}:
        # A default load rounds these to the type in the configuration.
        model.load_state_dict(load_model(source, "auto").state_dict())
    return model


def storage_type(source: Source) -> torch.dtype:
    """The type that a default load gives the weights."""
    stored = _stored_types(source)
    fallback = next((dtype for dtype, code in _HALF_TYPES.items() if code in stored), torch.float32)
    dtype: torch.dtype = load_config(source).dtype or fallback
    return dtype


def require_finite(tensors: Mapping[str, torch.Tensor], source: Source) -> None:
    """Refuse NaN and infinity, even in weights that no anchor reaches.

    Raises:
        InputError: A tensor holds one.
    """
    weights.require_finite(tensors, source.name)


def same_weights(one: Source, other: Source) -> bool:
    """Whether two checkpoints load to the same values."""
    if one.folder.resolve() == other.folder.resolve() or one.identity().files == other.identity().files:
        return True
    left, right = (load_model(source, "auto").state_dict() for source in (one, other))
    return left.keys() == right.keys() and all(same_values(left[name], right[name]) for name in left)


def config_differences(current: Any, candidate: Any) -> list[str]:
    """The settings that could make two networks compute differently, each as "name (old → new)"."""
    old, new = _settings(current.to_dict()), _settings(candidate.to_dict())
    if current.is_encoder_decoder:  # Some of T5's kin scale their outputs if their head is tied.
        for own, config in ((old, current), (new, candidate)):
            own["tie_word_embeddings"] = getattr(config, "tie_word_embeddings", None)
    return [f"{key} ({old.get(key)} → {new.get(key)})" for key in old | new if old.get(key) != new.get(key)]


def _settings(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _settings(value, f"{prefix}{key}.")
        elif key not in _HARMLESS and not str(key).endswith(("dropout", "pdrop", "dropout_prob", "_version")):
            flat[f"{prefix}{key}"] = value
    return flat


def _stored_types(source: Source) -> set[str]:
    types: set[str] = set()
    for path in source.folder.glob("*.safetensors"):
        with blaming(f"{source.name}/{path.name}", "Save or copy it again."), safe_open(path, "pt") as file:
            types.update(file.get_slice(name).get_dtype() for name in file.keys())  # noqa: SIM118
    return types
