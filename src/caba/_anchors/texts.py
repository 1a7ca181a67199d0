"""Anchors that are conversations or text, read from JSON Lines.

This checks their shape. Which tokens are scored is left to the language model's tokenizer.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from caba._anchors.names import require_distinct
from caba._errors import InputError, some

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FORMS = "'messages', 'prompt' (with or without 'completion') or 'text'"
_KEYS = ("id", "tag", "messages", "tools", "prompt", "completion", "text")
_REPLY_SYNONYMS = ("response", "output", "answer", "reply", "target", "chosen")


@dataclass(frozen=True)
class TextAnchor:
    """One anchor: a conversation, or a plain prompt and completion. Whole text is a completion alone.

    Attributes:
        place: Where it came from, for messages.
    """

    id: str
    place: str
    tag: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    prompt: str = ""
    completion: str = ""


@dataclass(frozen=True)
class TextAnchors:
    """Text anchors in their file's order."""

    source: str
    items: list[TextAnchor]

    def __len__(self) -> int:
        return len(self.items)

    def id(self, anchor: int) -> str:
        """The anchor's id: by default its number from 0."""
        return self.items[anchor].id

    def tag(self, anchor: int) -> str | None:
        return self.items[anchor].tag

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the ids and the content, however the file was laid out."""
        content = [[a.id, a.messages, a.tools, a.prompt, a.completion] for a in self.items]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_texts(anchors: Any) -> TextAnchors:
    """Read a JSON Lines file, or take the same records, or plain strings, from Python.

    Raises:
        InputError: A record is malformed, or ids repeat.
    """
    if isinstance(anchors, str | os.PathLike):
        source, records = str(anchors), _lines(Path(anchors))
    elif isinstance(anchors, Iterable) and not isinstance(anchors, Mapping):
        source, records = "anchors", ((f"anchors[{n}]", record) for n, record in enumerate(anchors))
    else:
        raise InputError(
            f"anchors: found a {type(anchors).__name__}. Give a file's path or a list of records."
        )
    items = [_anchor(record, number, place) for number, (place, record) in enumerate(records)]
    require_distinct([item.id for item in items], source)
    return TextAnchors(source, items)


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield f"{path}, line {number}", _parse(line, f"{path}, line {number}")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save text anchors as JSON Lines in UTF-8.") from error


def _parse(line: str, place: str) -> Any:
    try:
        return from_json(line.strip())
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise InputError(
            f"{place}: not JSON ({cause}). Text anchors are JSON Lines: one whole object on each line."
        ) from error


def _fields(record: object, known: tuple[str, ...], place: str) -> dict[str, Any]:
    """The record without its nulls, with known keys in lower case."""
    if not isinstance(record, Mapping):
        raise InputError(f"{place}: found a {type(record).__name__} where an object belongs.")
    given = [(str(key), value) for key, value in record.items() if value is not None]
    fields = {key.strip().lower() if key.strip().lower() in known else key: value for key, value in given}
    if len(fields) < len(given):
        raise InputError(f"{place}: a key appears twice in different letter case. Keep one.")
    return fields


def _anchor(record: object, number: int, place: str) -> TextAnchor:
    fields = _fields({"text": record} if isinstance(record, str) else record, _KEYS, place)
    name, tag = str(fields.get("id", number)), str(fields["tag"]) if "tag" in fields else None
    forms = [key for key in ("messages", "prompt", "text") if fields.get(key)]
    if len(forms) != 1:
        found = (
            f"it has {some(forms)}"
            if forms
            else f"its keys with a value are [{some(filter(fields.get, fields), 6)}]"
        )
        raise InputError(f"{place}: an anchor needs exactly one of {_FORMS}; {found}.")
    value, completion = fields[forms[0]], fields.get("completion")
    if completion and forms != ["prompt"]:
        raise InputError(f"{place}: 'completion' goes with 'prompt', not {forms[0]!r}. Use one of {_FORMS}.")
    # Otherwise a generated reply would be scored in silence, in place of the user's.
    if (
        forms == ["prompt"]
        and not completion
        and (other := [key for key in _REPLY_SYNONYMS if key in fields])
    ):
        raise InputError(
            f"{place}: if {other[0]!r} is the reply to score, name it 'completion'; else remove it."
        )
    if forms == ["messages"] or (forms == ["prompt"] and isinstance(value, list)):
        messages = [*_messages(value, place), *_messages(completion or [], place)]
        return TextAnchor(name, place, tag, messages, _objects(fields.get("tools", []), "tools", place))
    if fields.get("tools"):
        raise InputError(f"{place}: 'tools' reach the model through a chat template. Write it as 'messages'.")
    if not isinstance(value, str) or not isinstance(completion or "", str):
        raise InputError(f"{place}: {forms[0]!r} and any 'completion' must be strings.")
    if forms == ["text"]:
        return TextAnchor(name, place, tag, completion=value)
    return TextAnchor(name, place, tag, prompt=value, completion=completion or "")


def _objects(value: object, name: str, place: str) -> list[dict[str, Any]]:
    # Data sets often hold nested structures as JSON strings.
    items = _parse(value, f"{place}, {name!r}") if isinstance(value, str) and value[:1] == "[" else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{place}: {name!r} must be a list of objects.")
    return items


def _messages(value: object, place: str) -> list[dict[str, Any]]:
    turns = _objects(value, "messages", place)
    return [_message(turn, f"{place}, message {number}") for number, turn in enumerate(turns, 1)]


def _message(turn: object, place: str) -> dict[str, Any]:
    message = _fields(turn, ("role", "content", "tool_calls"), place)
    role = message["role"] = str(message.get("role", "")).strip().lower()
    if role not in _ROLES:
        raise InputError(f"{place}: its 'role' is {role!r}. Use one of {', '.join(_ROLES)}.")
    if calls := _objects(message.pop("tool_calls", []), "tool_calls", place):
        message["tool_calls"] = [_tool_call(call, place) for call in calls]
    content = message.get("content", "" if calls else None)
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{place}: its 'content' must be text.")
    return {**message, "content": content}


def _tool_call(call: dict[str, Any], place: str) -> dict[str, Any]:
    # Chat APIs log arguments as a JSON string; templates expect the object, and servers convert it.
    function = call.get("function")
    if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
        return {
            **call,
            "function": {**function, "arguments": _parse(arguments or "{}", f"{place}, arguments")},
        }
    return call
