"""Anchors that are conversations or text, read from JSON Lines or a JSON list.

This checks their shape. Which tokens are scored is left to the language model's tokenizer.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from caba._anchors.names import require_distinct
from caba._anchors.sharegpt import as_function, chat_message
from caba._errors import InputError, some
from caba._files.limits import MOST_TEXTS, too_many
from caba._files.records import json_records, parse_record

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FORMS = "'messages', 'prompt' (with or without 'completion') or 'text'"
_CONVERSATIONS = ("conversations", "conversation")
_KEYS = ("id", "tag", "task", "messages", "system", "tools", "prompt", "completion", "text", *_CONVERSATIONS)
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
    task: str | None = None

    def content_digest(self) -> str:
        """SHA-256 of what the model sees and says."""
        content = [self.messages, self.tools, self.prompt, self.completion]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def record(self) -> dict[str, Any]:
        """The JSON object that reads back as this anchor."""
        fields = {name: getattr(self, name) for name in ("id", "tag", "task", "messages", "tools", "prompt")}
        fields["completion" if self.prompt else "text"] = self.completion
        return {name: value for name, value in fields.items() if value}

    def turns(self, *roles: str) -> list[str]:
        """The content of the messages with these roles."""
        return [message["content"] for message in self.messages if message["role"] in roles]

    def passages(self) -> list[str]:
        """Its text in order, without the system prompt that it shares with others."""
        return self.turns("user", "assistant", "tool") or [*self.turns(*_ROLES), self.prompt, self.completion]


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
    def ids(self) -> list[str]:
        return [item.id for item in self.items]

    @cached_property
    def tags(self) -> list[str | None]:
        return [item.tag for item in self.items]

    @cached_property
    def tasks(self) -> list[str | None]:
        return [item.task for item in self.items]

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the ids and the content, however the file was laid out."""
        content = [[a.id, a.messages, a.tools, a.prompt, a.completion] for a in self.items]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_texts(anchors: Any) -> TextAnchors:
    """Read a JSON file, or take the same records, or plain strings, from Python.

    Raises:
        InputError: A record is malformed, or ids repeat.
    """
    if isinstance(anchors, TextAnchors):
        return anchors
    if isinstance(anchors, str | os.PathLike):
        source, records = str(anchors), json_records(Path(anchors))
    elif isinstance(anchors, Iterable) and not isinstance(anchors, Mapping):
        source, records = "anchors", ((f"anchors[{n}]", record) for n, record in enumerate(anchors))
    else:
        raise InputError(
            f"anchors: found a {type(anchors).__name__}. Give a file's path or a list of records."
        )
    items = [
        text_anchor(record, n, place) for n, (place, record) in enumerate(islice(records, MOST_TEXTS + 1))
    ]
    if len(items) > MOST_TEXTS:
        raise too_many(source, MOST_TEXTS)
    require_distinct([item.id for item in items], source)
    return TextAnchors(source, items)


def _fields(record: object, known: tuple[str, ...], place: str) -> dict[str, Any]:
    """The record without its nulls, with known keys in lower case."""
    if not isinstance(record, Mapping):
        raise InputError(f"{place}: found a {type(record).__name__} where an object belongs.")
    given = [(str(key), value) for key, value in record.items() if value is not None]
    fields = {key.strip().lower() if key.strip().lower() in known else key: value for key, value in given}
    if len(fields) < len(given):
        raise InputError(f"{place}: a key appears twice in different letter case. Keep one.")
    return fields


def text_anchor(record: object, number: int, place: str) -> TextAnchor:
    """Check one record; `number` is its id if it has none.

    Raises:
        InputError: It is malformed.
    """
    fields = _fields({"text": record} if isinstance(record, str) else record, _KEYS, place)
    name, tag, task = (str(fields.get(key, "")).strip() or None for key in ("id", "tag", "task"))
    if "id" in fields and not name:
        raise InputError(f"{place}: the id is empty. Give it one, or leave the key out.")
    described = partial(TextAnchor, name or str(number), place, tag, task=task)
    forms = [key for key in ("messages", *_CONVERSATIONS, "prompt", "text") if fields.get(key)]
    if len(forms) != 1:
        found = (
            f"it has {some(forms)}"
            if forms
            else f"its keys with a value are [{some((key for key in fields if fields[key]), 6)}]"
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
    if forms[0] not in ("prompt", "text") or (forms == ["prompt"] and isinstance(value, list)):
        messages = [*_messages(value, place), *_messages(completion or [], place)]
        tools = _objects(fields.get("tools") or [], "tools", place)
        tools = list(map(as_function, tools)) if forms[0] in _CONVERSATIONS else tools
        return described(_with_system(messages, fields.get("system"), place), tools)
    if key := next(filter(fields.get, ("tools", "system")), None):
        raise InputError(
            f"{place}: {key!r} needs a chat template to reach the model. Write it as 'messages'."
        )
    if not isinstance(value, str) or not isinstance(fields.get("completion", ""), str):
        raise InputError(f"{place}: {forms[0]!r} and any 'completion' must be strings.")
    if forms == ["text"]:
        return described(completion=value)
    return described(prompt=value, completion=completion or "")


def _with_system(messages: list[dict[str, Any]], system: object, place: str) -> list[dict[str, Any]]:
    """ShareGPT and some chat APIs keep the system prompt beside the turns."""
    if not system:
        return messages
    first = _message({"role": "system", "content": system}, f"{place}, 'system'")
    if not messages or messages[0]["role"] != "system":
        return [first, *messages]
    if messages[0]["content"] != first["content"]:
        raise InputError(f"{place}: 'system' and the first message are different system prompts. Keep one.")
    return messages


def _objects(value: object, name: str, place: str) -> list[dict[str, Any]]:
    # Data sets often hold nested structures as JSON strings.
    items = (
        parse_record(value, f"{place}, {name!r}") if isinstance(value, str) and value[:1] == "[" else value
    )
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{place}: {name!r} must be a list of objects.")
    return items


def _messages(value: object, place: str) -> list[dict[str, Any]]:
    turns = _objects(value, "messages", place)
    return [_message(turn, f"{place}, message {number}") for number, turn in enumerate(turns, 1)]


def _message(turn: object, place: str) -> dict[str, Any]:
    message = _fields(turn, ("role", "content", "tool_calls", "from", "value"), place)
    if "from" in message and "role" not in message:
        message = chat_message(message, place)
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
            "function": {**function, "arguments": parse_record(arguments or "{}", f"{place}, arguments")},
        }
    return call
