"""ShareGPT conversations, as the chat messages that they stand for."""

from collections.abc import Mapping
from typing import Any

from caba._errors import InputError
from caba._files.records import parse_record

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def chat_message(turn: Mapping[str, Any], place: str) -> dict[str, Any]:
    """A turn with `from` and `value`.

    Raises:
        InputError: A function call is not JSON with a name.
    """
    speaker, value = str(turn["from"]).strip().lower(), turn.get("value")
    if speaker != "function_call":
        return {"role": _ROLES.get(speaker, speaker), "content": value}
    parsed = parse_record(value, place) if isinstance(value, str) else value
    calls: list[Any] = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f"{place}: a function_call must be an object with 'name' and 'arguments'.")
    return {"role": "assistant", "content": "", "tool_calls": list(map(as_function, calls))}


def as_function(given: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call in the form that chat templates read. ShareGPT leaves off the outer object."""
    return given if "function" in given else {"type": "function", "function": given}
