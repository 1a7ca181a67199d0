"""Comparing prompts. Each is shown the same requests, and is scored on the same replies or the same tools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from caba._anchors.texts import TextAnchor, TextAnchors
from caba._errors import InputError
from caba._files.manifest import manifest_digest
from caba._models.language.encoding import Conversation, Encoded, extended
from caba._models.language.engine import Engine
from caba._models.language.loading import quietly
from caba._models.language.policy import Reader
from caba._models.language.reading import LIBRARIES, Keeper, choose_shortcuts, load_alone, row_length
from caba._models.language.replies import with_replies
from caba._models.language.sources import locate_one
from caba._models.language.tokenizers import read_template, serving_tokenizer
from caba._models.language.tokens import Passage, TokenLayout, tokens_digest
from caba._models.language.tool_calls import ToolLayout
from caba._models.language.tool_reading import ToolEngine, ToolReader
from caba._models.language.tool_update import AUDITED, turns_digest
from caba._models.prompts.prompt import FILE, Prompt, read_prompt
from caba._models.update import Comparator, Identity, Provenance, Settings, Update
from caba._progress import Progress
from caba._retention.allowance import MeasuredRounding
from caba._retention.scores import Indices
from caba._retention.steps import Steps

_MARK = "caba0system"


@dataclass
class _Network:
    engine: Engine
    tokenizer: Any
    identity: Identity
    keeper: Keeper | None
    row: int = 0


@dataclass(frozen=True)
class _Policy:
    """A prompt, bound to the anchors."""

    prompt: Prompt
    network: _Network
    reader: Any
    noise: float

    def predict(self, anchors: Indices) -> Any:
        return self.reader.predict(anchors)

    def predict_at(self, anchor: int, position: int) -> Any:
        return self.reader.predict_at(anchor, position)

    def save(self, folder: Path) -> None:
        (folder / FILE).write_bytes((self.prompt.files.folder / FILE).read_bytes())

    def model(self) -> Any:
        return dict(self.prompt.fields)


class _Tokens:
    """Scores every token of the recorded replies, or of those that the current prompt draws."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._replies = settings, dict[int, list[int]]()
        self.authors: dict[str, int] = {}
        self.layout: Any = None

    def bind(self, prompt: Prompt, network: _Network, anchors: Sequence[TextAnchor]) -> _Policy:
        engine, tokenizer, name = network.engine, network.tokenizer, prompt.files.name
        template = read_template(self._settings)
        encoded = [engine.encode(anchor, tokenizer, template) for anchor in anchors]
        if self.layout is not None:
            encoded = [self._answered(n, own) for n, own in enumerate(encoded)]
        row = row_length(engine, encoded, anchors)
        if not network.row:
            network.row = row
            choose_shortcuts(engine, tokenizer, row, name, network.keeper)
        if self.layout is None:
            author = manifest_digest(prompt.files.files)
            passages, self.authors = with_replies(encoded, engine, tokenizer, self._settings, author)
            self._replies = {
                n: passages[n][-1].tokens[len(own.open_prompt) :].tolist()
                for n, own in enumerate(encoded)
                if own.open_prompt
            }
            layout = self.layout = TokenLayout(passages, tokenizer, network.row)
            self.digest, self._width = tokens_digest(passages), _width(engine)
        else:
            layout = TokenLayout([own.passages for own in encoded], tokenizer, network.row)
            self._require_same_replies(layout, engine, name, anchors)
        return _Policy(prompt, network, Reader(None, engine, layout), engine.noise)

    def labels(self, anchors: Indices) -> Indices:
        labels: Indices = self.layout.labels(anchors, unanswered=self._replies)
        return labels

    def read(self, policy: _Policy, anchors: Indices | None, progress: Progress) -> None:
        keeper = policy.network.keeper and policy.network.keeper.of(policy.prompt.identity(), None)
        if anchors is None:
            policy.reader.read_all(np.arange(len(self.layout.passages)), keeper, progress, "Current model")
        else:
            policy.reader.confirm(int(anchors[0]))
            policy.reader.read_all(anchors, keeper, progress, "Reference")

    def _answered(self, n: int, own: Encoded) -> Encoded:
        if not own.open_prompt:
            return own
        return Encoded(extended(own.passages, own.open_prompt + self._replies[n], len(own.open_prompt)))

    def _require_same_replies(
        self, layout: TokenLayout, engine: Engine, name: str, anchors: Sequence[TextAnchor]
    ) -> None:
        fix = "Compare the tools that they choose instead: --audit tools."
        if layout.tokenizer is not self.layout.tokenizer and (
            layout.tokenizer.get_vocab() != self.layout.tokenizer.get_vocab() or _width(engine) != self._width
        ):
            raise InputError(f"{name}: its model has another vocabulary than the current one. {fix}")
        for anchor, own, first in zip(anchors, layout.passages, self.layout.passages, strict=True):
            if _targets(own) != _targets(first):
                raise InputError(f"{anchor.place}: under {name}, its replies have other tokens. {fix}")


class _Tools:
    """Scores the choice among the tools that any of the prompts offers."""

    def __init__(self, settings: Settings, offers: Sequence[Sequence[TextAnchor]]) -> None:
        self._settings, self.layout = settings, ToolLayout(*offers)
        self.labels, self.authors, self.digest = self.layout.labels, dict[str, int](), ""

    def bind(self, prompt: Prompt, network: _Network, anchors: Sequence[TextAnchor]) -> _Policy:
        turns = self.layout.turns(anchors, network.tokenizer, read_template(self._settings))
        self.digest = self.digest or turns_digest(turns)
        engine = ToolEngine(network.engine, turns, anchors)
        return _Policy(prompt, network, ToolReader(None, engine, self.layout), engine.noise)

    def read(self, policy: _Policy, anchors: Indices | None, progress: Progress) -> None:
        if anchors is None:
            policy.reader.require_calls(progress)
        else:
            policy.reader.read_all(anchors, progress, "Reference")


class Rivals:
    """The current prompt and its candidates. Those on one model share its network.

    Raises:
        InputError: A model cannot be loaded, or an anchor does not fit it under a prompt.
    """

    def __init__(self, old: Prompt, new: Sequence[Prompt], anchors: TextAnchors, settings: Settings) -> None:
        self._new, self._anchors, self._settings = new, anchors, settings
        self._networks: dict[str, _Network] = {}
        self.audit = (
            _Tools(settings, [list(map(prompt.shown, anchors.items)) for prompt in (old, *new)])
            if settings.audit
            else _Tokens(settings)
        )
        self.current = self._bound(old)

    def open(self, n: int) -> Update:
        """The update to one candidate."""
        path, audit = _Path(self, self.current, self._bound(self._new[n])), self.audit
        origin = Provenance(
            self.current.prompt.identity(),
            path.candidate.prompt.identity(),
            "whole",
            LIBRARIES,
            path.candidate.network.engine.device.type,
            path.candidate.network.identity,
            tokens=audit.digest,
            replies=audit.authors,
        )
        facts = AUDITED if self._settings.audit else {}
        steps = Steps(entries=("candidate",), facts=lambda _: facts)
        return Update(
            path,
            self._anchors,
            audit.layout,
            path,
            lambda: origin,
            self._reference,
            steps,
            labels=audit.labels,
            takes_temperature=not self._settings.audit,
        )

    def _reference(self, model: Any, anchors: Indices, progress: Progress) -> Comparator:
        prompt, policy = read_prompt(model, "reference", self._settings), self.current
        if prompt.files.files != policy.prompt.files.files:
            self.audit.read(policy := self._bound(prompt), anchors, progress)
        return Comparator(policy, prompt.identity(), MeasuredRounding(max(policy.noise, self.current.noise)))

    def _bound(self, prompt: Prompt) -> _Policy:
        settings, digest = self._settings, prompt.fields["model_digest"]
        anchors = list(map(prompt.shown, self._anchors.items))
        with quietly():
            if digest not in self._networks:
                source = locate_one(prompt.model, "model")
                engine, base = load_alone(source, settings.device)
                keeper = Keeper.open(settings, (base or source).identity(), engine.device)
                tokenizer = serving_tokenizer(source, base, settings)
                self._networks[digest] = _Network(engine, tokenizer, source.identity(), keeper)
            network = self._networks[digest]
            if anchors and prompt.fields.get("system"):
                _require_shown(anchors[0], network.tokenizer, read_template(settings))
            return self.audit.bind(prompt, network, anchors)


@dataclass(frozen=True)
class _Path:
    """Both the path of policies and the arithmetic behind them."""

    rivals: Rivals
    current: _Policy
    candidate: _Policy

    def at(self, step: float) -> _Policy | None:  # noqa: ARG002
        old, new = ({**side.prompt.fields, "model": None} for side in (self.current, self.candidate))
        return None if str(old) == str(new) else self.candidate  # As text, since the order of keys is shown.

    @property
    def rounding(self) -> MeasuredRounding:
        return MeasuredRounding(max(self.current.noise, self.candidate.noise))

    def prepare(self, progress: Progress) -> None:
        self.rivals.audit.read(self.current, None, progress)

    def confirm(self, policy: Any, anchor: int) -> bool:
        return all(side.reader.confirm(anchor) for side in (self.current, policy))


def _width(engine: Engine) -> int:
    return int(engine.model.config.get_text_config().vocab_size)


def _targets(passages: Sequence[Passage]) -> list[int]:
    return [token for passage in passages for token in passage.tokens[passage.scored + 1].tolist()]


def _require_shown(anchor: TextAnchor, tokenizer: Any, template: str | None) -> None:
    system, *rest = anchor.messages
    marked = [{**system, "content": _MARK}, *rest]
    conversation = Conversation(replace(anchor, messages=marked), tokenizer, template)
    conversation.check()
    if _MARK not in conversation.render(marked, anchor.tools):
        raise InputError(
            "The chat template drops the system prompt, so no change to it would show. Give the template "
            "that your server uses with --chat-template."
        )
