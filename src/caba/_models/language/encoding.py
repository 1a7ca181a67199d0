"""Turning a text anchor into passages, as a server would show it to the model.

Each assistant turn is scored where the conversation up to that turn puts it: from the first token that the
generation prompt does not supply, through whatever the template writes at the turn's end.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from caba._anchors.texts import TextAnchor
from caba._errors import InputError, some
from caba._models.language.sources import blaming
from caba._models.language.tokens import Passage, shared_length

_TEMPLATE_FIX = "Give the template that your server uses with --chat-template."


@dataclass(frozen=True)
class Encoded:
    """An anchor's passages, and the prompt that still needs a reply, if any."""

    passages: list[Passage]
    open_prompt: list[int] | None = None

    def key(self) -> object:
        """A value that is equal exactly when two encodings are."""
        return [(p.tokens.tolist(), p.scored.tolist()) for p in self.passages], self.open_prompt


def extended(passages: list[Passage], tokens: list[int], start: int) -> list[Passage]:
    """Add a sequence whose tokens are scored from `start`; it absorbs the last passage if it continues it."""
    scored = np.arange(start - 1, len(tokens) - 1)
    if passages and passages[-1].tokens.tolist() == tokens[: len(passages[-1].tokens)]:
        return [*passages[:-1], Passage(np.array(tokens), np.union1d(passages[-1].scored, scored))]
    return [*passages, Passage(np.array(tokens), scored)]


def encode(anchor: TextAnchor, tokenizer: Any, template: str | None) -> Encoded:
    """Tokenise one anchor.

    Raises:
        InputError: It has nothing to score, or the chat template is missing, fails or drops part of it.
    """
    if anchor.messages:
        return Conversation(anchor, tokenizer, template).encode()
    prompt = _plain(anchor.prompt, tokenizer) if anchor.prompt else []
    if anchor.completion:
        return Encoded(_with_reply([], prompt, _plain(anchor.prompt + anchor.completion, tokenizer), anchor))
    if not prompt:
        raise InputError(f"{anchor.place}: the prompt has no tokens. Write more, or remove the anchor.")
    # A tokenizer that closes every text would tell the model that there is nothing to continue.
    closed = (
        len(prompt) > 1
        and prompt[-1] == tokenizer.eos_token_id
        and not anchor.prompt.endswith(tokenizer.eos_token)
    )
    return Encoded([], prompt[:-1] if closed else prompt)


def _plain(text: str, tokenizer: Any) -> list[int]:
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return list(tokenizer.encode(text, add_special_tokens=not has_start))


def _with_reply(
    passages: list[Passage], prompt: list[int], whole: list[int], anchor: TextAnchor
) -> list[Passage]:
    # Not len(prompt): a token can span the boundary, and then it belongs to the reply.
    shared = shared_length(prompt, whole)
    if max(shared, 1) >= len(whole):
        raise InputError(f"{anchor.place}: there is no token to predict. Write more, or remove the anchor.")
    return extended(passages, whole, max(shared, 1))


@dataclass(frozen=True)
class Conversation:
    """An anchor's messages under a chat template."""

    anchor: TextAnchor
    tokenizer: Any
    template: str | None

    def check(self) -> None:
        """Refuse a template that is missing, or that drops part of the anchor."""
        if not (self.template or self.tokenizer.chat_template):
            raise InputError(
                f"{self.anchor.place}: the model has no chat template for 'messages'. {_TEMPLATE_FIX}"
            )
        self._require_nothing_dropped()

    def encode(self) -> Encoded:
        self.check()
        messages = self.anchor.messages
        passages: list[Passage] = []
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt = self._tokens(messages[:turn]) if turn else []
                passages = _with_reply(
                    passages, prompt, self._tokens(messages[: turn + 1], reply=False), self.anchor
                )
        return Encoded(passages, None if messages[-1]["role"] == "assistant" else self._tokens(messages))

    def _tokens(self, messages: list[dict[str, Any]], *, reply: bool = True) -> list[int]:
        # The template writes the start token itself, where the model wants one.
        return list(
            self.tokenizer.encode(
                self.render(messages, self.anchor.tools, reply=reply), add_special_tokens=False
            )
        )

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], *, reply: bool = False
    ) -> str:
        with blaming(
            f"{self.anchor.place}: the chat template refuses it", "Mend the anchor or the template."
        ):
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tools=tools or None,
                    chat_template=self.template,
                    tokenize=False,
                    add_generation_prompt=reply,
                )
            )

    def _require_nothing_dropped(self) -> None:
        """Mark each tool, call, tool result and reply, and look for the marks in what the template writes."""
        messages, tools = self.anchor.messages, self.anchor.tools
        dropped = []
        marked_tools = [_renamed(tool, f"caba{n}tool") for n, tool in enumerate(tools)]
        if tools and not _shows(
            self.render(messages, marked_tools), [f"caba{n}tool" for n in range(len(tools))]
        ):
            dropped.append("tools")
        for turn, message in enumerate(messages):
            marks = [f"caba{n}call" for n in range(len(message.get("tool_calls", [])))]
            if marks:
                calls = [
                    _renamed(call, mark) for call, mark in zip(message["tool_calls"], marks, strict=True)
                ]
                marked, part = {**message, "tool_calls": calls}, "tool calls"
            elif message["role"] in {"tool", "assistant"}:
                marks, part = ["caba0text"], "tool results" if message["role"] == "tool" else "replies"
                marked = {**message, "content": message["content"] + marks[0]}
            else:
                continue
            if not _shows(self.render([*messages[:turn], marked], tools), marks):
                dropped.append(part)
        if dropped:
            raise InputError(
                f"{self.anchor.place}: the chat template drops this anchor's "
                f"{some(dict.fromkeys(dropped), 4)}, "
                f"so the gate would not protect them. {_TEMPLATE_FIX}"
            )


def _renamed(item: dict[str, Any], name: str) -> dict[str, Any]:
    function = item.get("function")
    return (
        {**item, "function": {**function, "name": name}}
        if isinstance(function, dict)
        else {**item, "name": name}
    )


def _shows(text: str, marks: list[str]) -> bool:
    return all(mark in text for mark in marks)
