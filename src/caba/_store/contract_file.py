"""`caba.toml`: the contract, and where the store is kept."""

import difflib
import json
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from caba._errors import InputError
from caba._files.limits import DEEPEST, MOST_CONTRACT_BYTES
from caba._files.records import open_text
from caba._models.settings import Settings, options
from caba._receipts.parts import AnchorTerms, RetentionTerms, StoreContract, UtilityTerms
from caba._retention.rules import Rule

CONTRACT_NAME = "caba.toml"
_REFERENCE_FACTOR = 10
_OPTIONS = {
    own.name: how.type
    for own, how in options()
    if how.contract and own.name not in RetentionTerms.model_fields
}
_KEYS = {
    "retention": [*(key for key in RetentionTerms.model_fields if key != "options"), *_OPTIONS],
    "utility": [*UtilityTerms.model_fields],
    "anchors": [*AnchorTerms.model_fields],
    "storage": ["database", "artifacts"],
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "retention": {
        "budget": 0.05,
        "grid": 0.05,
        "min_step": 0.0,
        "temperature": 1.0,
        "allow_empty_anchors": False,
        "max_new_tokens": 64,
    },
    "utility": {
        "required": True,
        "delta": 0.05,
        "margin": 0.05,
        "min_gain": 0.0,
        "items": 200,
        "evidence": "fresh",
    },
    "anchors": {},
}
_TEMPLATE = """\
# What an update of this model must satisfy. Keep this file under version control.
# An edit is logged when it is next used, and makes a staged model stale.

[retention]
# The most KL, in nats, from the serving model at any scored position of any anchor.
budget = {budget}
# The most KL from each anchor's pinned reference, so that small steps cannot add up.
# Ten times the budget, unless you set it.
# reference_budget = {reference_budget:g}
# The spacing of the steps that are tried, and the least step worth shipping.
grid = 0.05
min_step = 0.0
# The temperature that you serve at.
temperature = 1.0
# Let an update through unchecked while no anchor protects.
allow_empty_anchors = false

# Another contract: anchor-mean, anchor-sum, violations, quantile, mean, exact-match, bits, free-corrections.
# contract = "worst-position"
# violations = 3
# quantile = 0.99
# Another divergence: reverse-kl, symmetric-kl, jensen-shannon, total-variation.
# divergence = "forward-kl"
# Tags whose anchors are judged apart, each with a budget of its own.
# tag_budgets = {{ safety = 0.01 }}
# Find the step to a millionth, on a path that is proved monotone.
# continuous = false

# For language models: the longest reply written for a prompt that has none, the largest rank of a
# shipped adapter, your server's Jinja template, and a tokenizer for models saved without one.
# max_new_tokens = 64
# max_rank = 64
# chat_template = "template.jinja"
# tokenizer = "path/or/hub-name"

[utility]
# With false, the retention key alone ships an update.
required = {required}
# The chance that any update, ever, is wrongly accepted.
delta = 0.05
# The loss allowed on a protected task, and the gain that a new one must show, for scores from 0 to 1.
# `caba tasks add` sets these, and the two below, for one task.
margin = 0.05
min_gain = 0.0
# The items that a request asks for on each task. It asks for more where so few could not pass.
items = 200
# "fresh": unused items each time, for a claim about the task.
# "benchmark": the same items each time, for a claim about those items alone.
evidence = "fresh"

[anchors]
# The most anchors that the store may hold.
# capacity = 10000

[storage]
# Both are in .caba/ unless set here, or by CABA_DATABASE and CABA_ARTIFACTS. Keep passwords out of this file.
{database}
{artifacts}
"""


def contract_text(*, budget: float, retention_only: bool, database: str | None, artifacts: str | None) -> str:
    """A new, commented contract."""

    def setting(key: str, value: str | None, example: str) -> str:
        return f"{key} = {json.dumps(value, ensure_ascii=False)}" if value else f'# {key} = "{example}"'

    return _TEMPLATE.format(
        budget=float(budget),
        reference_budget=_REFERENCE_FACTOR * budget,
        required=json.dumps(not retention_only),
        database=setting("database", database, "postgresql://user@host/name"),
        artifacts=setting("artifacts", artifacts, "s3://bucket/folder"),
    )


def read_sections(path: Path, text: str | None = None) -> dict[str, dict[str, Any]]:
    """The file's settings, by section.

    Raises:
        InputError: It is not TOML, or has a key that caba does not know.
    """
    text = _read(path) if text is None else text
    try:
        # tomllib takes memory that grows with the square of a dotted key's length.
        if any(line.count(".") > DEEPEST for line in text.split("\n") if not line.lstrip().startswith("#")):
            raise RecursionError
        sections = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path}: it nests too deeply. No setting has more than one level.") from error
    # After a failed save or merge, the defaults would replace a stricter contract.
    faults = [] if sections else ["it is empty. Restore it, or write [retention] alone for the defaults."]
    for section, values in sections.items():
        if not isinstance(values, dict):
            faults.append(f"{section!r} stands outside any section.{_suggestion(section, None)}")
        elif section not in _KEYS:
            faults.append(f"there is no section [{section}].{did_you_mean(section, _KEYS)}")
        else:
            unknown = [key for key in values if key not in _KEYS[section]]
            faults += [f"[{section}] has no key {key!r}.{_suggestion(key, section)}" for key in unknown]
            if section == "storage":
                faults += [
                    f"[storage] {k} must be in quotes." for k, v in values.items() if not isinstance(v, str)
                ]
    if faults:
        raise InputError("\n".join(f"{path}: {fault}" for fault in faults))
    return sections


def contract_of(sections: Mapping[str, dict[str, Any]], path: Path) -> StoreContract:
    """The contract, with its defaults filled in.

    Raises:
        InputError: A value is impossible.
    """
    fields = {section: defaults | sections.get(section, {}) for section, defaults in _DEFAULTS.items()}
    retention = fields["retention"]
    budget = retention["budget"]
    usable = isinstance(budget, int | float) and 0 <= budget < 1e300
    retention.setdefault("reference_budget", float(f"{_REFERENCE_FACTOR * budget:.15g}") if usable else 0.0)
    if isinstance(template := retention.get("chat_template"), str):
        retention["chat_template"] = _read(path.parent / template)
    retention["options"] = {key: retention.pop(key) for key in _OPTIONS if key in retention} or None
    try:
        _check_retention(retention)
    except InputError as error:
        raise InputError(f"{path}: [retention] {error}") from error
    try:
        return StoreContract.model_validate(fields, strict=True)
    except ValidationError as error:
        raise InputError(
            "\n".join(
                f"{path}: [{fault['loc'][0]}] {fault['loc'][1]} is {fault['input']!r}. {fault['msg']}."
                for fault in error.errors()
            )
        ) from error


def _check_retention(values: Mapping[str, Any]) -> None:
    given = values["options"] or {}
    kinds = {"contract": str, "divergence": str} | _OPTIONS
    for key, value in ({key: values[key] for key in kinds if key in values} | given).items():
        if type(value) is not kinds[key] and (type(value), kinds[key]) != (int, float):
            wanted = {str: "text in quotes", int: "a whole number", bool: "true or false"}
            raise InputError(f"{key} is {value!r}. Give {wanted.get(kinds[key], 'a number')}.")
    Settings(**given)
    Rule.of(*map(values.get, ("contract", "divergence", "violations", "quantile")))


def differences(old: StoreContract, new: StoreContract) -> list[str]:
    """Each setting that differs, in words."""
    before, after = old.model_dump(), new.model_dump()
    return [
        f"{section}.{key}" + f" from {before[section][key]} to {value}" * (key != "chat_template")
        for section, values in after.items()
        for key, value in values.items()
        if before[section][key] != value
    ]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or with all of them."""
    names = list(known)
    if close := difflib.get_close_matches(name.lower(), names, 1):
        return f" Did you mean {close[0]!r}?"
    return f" Choose from: {', '.join(names[:20])}." if names else ""


def _suggestion(key: str, section: str | None) -> str:
    homes = {name: home for home, names in _KEYS.items() for name in names}
    close = difflib.get_close_matches(key.lower(), homes, 1)
    if close and homes[close[0]] != section:
        return f" Did you mean {close[0]!r} under [{homes[close[0]]}]?"
    return did_you_mean(key, _KEYS.get(section or "", ()))


def _read(path: Path) -> str:
    with open_text(path, MOST_CONTRACT_BYTES) as file:
        return file.read()
