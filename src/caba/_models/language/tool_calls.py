"""A turn's choice among tools, as the tokens with which the chat template would call each.

A reply falls under the tool whose call it opens with, through that tool's name; under `ANOTHER_TOOL` if it
opens a call and goes on otherwise; and else under `NO_TOOL`. So the choices' probabilities add up to 1.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from caba._anchors.texts import TextAnchor
from caba._errors import InputError, some
from caba._models.language.encoding import Conversation
from caba._models.language.tokens import shared_length
from caba._retention.labels import NO_LABEL
from caba._retention.scores import Indices

NO_TOOL, ANOTHER_TOOL = 0, 1
Tokens = tuple[int, ...]

_MARK = "caba0call"
# Characters before a call that are tokenised with it, since a token can span the boundary.
_LEAD = 64
_ANCHORS_IN_A_BATCH, _CONTEXT_CHARACTERS = 4, 40


@dataclass(frozen=True)
class Turn:
    """One place at which the model may call a tool.

    Attributes:
        calls: For each tool's tokens after the prompt, its column.
        opening: How many of them say that a call begins.
    """

    prompt: list[int]
    calls: Mapping[Tokens, int]
    opening: int

    @cached_property
    def stems(self) -> list[Tokens]:
        """Every start of a call that the model is asked to continue, each after its own starts."""
        return sorted({call[:n] for call in self.calls for n in range(len(call))})

    @property
    def length(self) -> int:
        return len(self.prompt) + max(map(len, self.calls))

    def column(self, tokens: Tokens) -> int:
        """Where a reply counts that follows the calls this far and no further."""
        return self.calls.get(tokens, ANOTHER_TOOL if len(tokens) >= max(self.opening, 1) else NO_TOOL)


class ToolLayout:
    """One scored position for each assistant turn, and one for a reply that is still to come.

    Args:
        offers: The anchors as each model sees them. Every model is scored on the tools of all.

    Raises:
        InputError: An anchor is not a conversation, or has no tools.
    """

    def __init__(self, *offers: Sequence[TextAnchor]) -> None:
        self._anchors = offers[0]
        self._names = [sorted(set().union(*map(_tools_of, views))) for views in zip(*offers, strict=True)]
        for anchor, names in zip(self._anchors, self._names, strict=True):
            if not (anchor.messages and names):
                raise InputError(
                    f"{anchor.place}: there is no tool to choose. Give it 'messages' and 'tools', or leave "
                    "out --audit tools."
                )
        self.classes = ["(no tool)", "(another tool)", *sorted(set().union(*self._names))]
        self._columns = {name: n for n, name in enumerate(self.classes)}
        self._counts = np.array([len(_turns(anchor)) for anchor in self._anchors], np.intp)

    def batches(self, anchors: Indices) -> Iterator[Indices]:
        return (anchors[n : n + _ANCHORS_IN_A_BATCH] for n in range(0, len(anchors), _ANCHORS_IN_A_BATCH))

    def counts(self, anchors: Indices) -> Indices:
        return self._counts[anchors]

    def context(self, anchor: int, position: int) -> str:
        own = self._anchors[anchor]
        return str(own.messages[_turns(own)[position] - 1]["content"][-_CONTEXT_CHARACTERS:])

    def choice(self, index: int) -> str:
        return self.classes[index]

    def labels(self, anchors: Indices) -> Indices:
        """What each recorded turn called first."""
        items = [self._anchors[n] for n in anchors.tolist()]
        return np.array([self._label(own.messages, turn) for own in items for turn in _turns(own)], np.intp)

    def turns(self, anchors: Sequence[TextAnchor], tokenizer: Any, template: str | None) -> list[list[Turn]]:
        """Each anchor's turns, as one model is shown them.

        Raises:
            InputError: The template drops tools or calls, or two tools' names have the same tokens.
        """
        found = []
        for anchor, names in zip(anchors, self._names, strict=True):
            conversation = Conversation(anchor, tokenizer, template)
            conversation.check()
            found.append([self._turn(conversation, turn, names) for turn in _turns(anchor)])
        return found

    def _label(self, messages: list[dict[str, Any]], turn: int) -> int:
        if turn == len(messages):
            return NO_LABEL
        calls = messages[turn].get("tool_calls")
        return self._columns.get(_name(calls[0]), NO_LABEL) if calls else NO_TOOL

    def _turn(self, conversation: Conversation, turn: int, names: list[str]) -> Turn:
        anchor, earlier = conversation.anchor, conversation.anchor.messages[:turn]
        # Mistral's template insists on an id of nine characters.
        call = {"id": "call00000", "type": "function", "function": {"name": _MARK, "arguments": {}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        prompt = conversation.render(earlier, anchor.tools, reply=True)
        opened, shown, _ = conversation.render([*earlier, reply], anchor.tools).partition(_MARK)
        if not shown:
            raise InputError(
                f"{anchor.place}: the chat template drops tool calls, so there is no telling how the model "
                "makes one. Give the template that your server uses with --chat-template."
            )
        lead = max(0, len(os.path.commonprefix([prompt, opened])) - _LEAD)  # noqa: RUF071 - Not paths.
        texts = [prompt, prompt[lead:], opened[lead:], *(opened[lead:] + name for name in names)]
        whole, end, opening, *calls = conversation.tokenizer(texts, add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        cut = min(shared_length(end, tokens[:-1]) for tokens in calls)
        columns = {
            tuple(tokens[cut:]): self._columns[name] for tokens, name in zip(calls, names, strict=True)
        }
        if lost := [name for name in names if self._columns[name] not in columns.values()]:
            raise InputError(
                f"{anchor.place}: {some(lost)} has the tokens of another tool's name. Rename it."
            )
        begun = min(shared_length(opening, tokens) for tokens in calls) - cut
        return Turn(whole[: len(whole) - len(end) + cut], columns, begun)


def _turns(anchor: TextAnchor) -> list[int]:
    roles = [message["role"] for message in anchor.messages]
    if (
        not (turns := [n for n, role in enumerate(roles) if role == "assistant" and n])
        and "user" not in roles
    ):
        raise InputError(f"{anchor.place}: there is no request to answer. Add a user's message.")
    return turns + [len(roles)] * (roles[-1] != "assistant")


def _tools_of(anchor: TextAnchor) -> set[str]:
    if not all(names := set(map(_name, anchor.tools))):
        raise InputError(f"{anchor.place}: a tool has no 'name'. Give each one.")
    calls = (call for message in anchor.messages for call in message.get("tool_calls", []))
    return names | set(filter(None, map(_name, calls)))


def _name(tool: Mapping[str, Any]) -> str:
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name") or "")
