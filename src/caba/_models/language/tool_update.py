"""A change of weights, judged by which tools the model chooses."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from caba._anchors.texts import TextAnchor, TextAnchors
from caba._files.manifest import json_digest
from caba._models.language.loading import quietly
from caba._models.language.policy import LanguagePolicy
from caba._models.language.reading import load_beside
from caba._models.language.sources import locate_one
from caba._models.language.tokenizers import read_template
from caba._models.language.tool_calls import ToolLayout, Turn
from caba._models.language.tool_reading import ToolEngine, ToolReader
from caba._models.language.update import open_language_models
from caba._models.update import Comparator, Settings, Update
from caba._progress import Progress
from caba._retention.allowance import MeasuredRounding
from caba._retention.scores import Indices
from caba._retention.steps import Steps

AUDITED = {"audited": "tools"}


class _Policy(ToolReader):
    def __init__(self, whole: LanguagePolicy, engine: ToolEngine, layout: ToolLayout) -> None:
        super().__init__(whole.weights, engine, layout)
        self._whole = whole

    def save(self, folder: Path) -> None:
        self._whole.save(folder)

    def model(self) -> Any:
        return self._whole.model()


@dataclass
class _ToolPath:
    """The same models as `tokens` has on its path, read otherwise."""

    tokens: Any
    engine: ToolEngine
    layout: ToolLayout
    anchors: TextAnchors

    def __post_init__(self) -> None:
        self.current, self.candidate = map(self._policy, (self.tokens.current, self.tokens.candidate))
        self.rounding = MeasuredRounding(self.engine.noise)

    def at(self, step: float) -> _Policy | None:
        whole = self.tokens.at(step)
        return whole and self._policy(whole)

    def prepare(self, progress: Progress) -> None:
        self.current.require_calls(progress)

    def confirm(self, policy: Any, anchor: int) -> bool:
        return bool(policy.confirm(anchor))

    def reference(self, model: Any, anchors: Indices, progress: Progress) -> Comparator:
        with quietly():
            source = locate_one(model, "reference")
            identity = source.identity()
            if identity.files == self.tokens.origin.current.files and not source.is_adapter:
                return Comparator(self.current, identity, self.rounding)
            weights, engine = self.tokens.weights.sibling(source), self.engine
            if weights is None:
                engine = ToolEngine(load_beside(source, engine.engine)[0], engine.turns, self.anchors.items)
        reader = ToolReader(weights, engine, self.layout)
        reader.read_all(anchors, progress, "Reference")
        return Comparator(reader, identity, self.rounding)

    def _policy(self, whole: LanguagePolicy) -> _Policy:
        return _Policy(whole, self.engine, self.layout)


def open_tool_choices(current: Any, candidate: Any, anchors: TextAnchors, settings: Settings) -> Update:
    """Load two language models, to compare their choices among each anchor's tools.

    Raises:
        InputError: The models cannot be loaded or compared, or an anchor does not fit them.
    """
    layout = ToolLayout(anchors.items)
    answered = TextAnchors(anchors.source, list(map(_answered, anchors.items)))
    update = open_language_models(current, candidate, answered, replace(settings, kept=None))
    tokens: Any = update.path
    turns = layout.turns(anchors.items, tokens.layout.tokenizer, read_template(settings))
    path = _ToolPath(tokens, ToolEngine(tokens.weights.engine, turns, anchors.items), layout, anchors)
    origin = replace(update.provenance(), tokens=turns_digest(turns))
    steps = Steps(facts=lambda _: AUDITED)
    update = Update(path, anchors, layout, path, lambda: origin, path.reference, steps, labels=layout.labels)
    # A server tempers each token, which the tools' summed probabilities no longer show.
    return replace(update, takes_temperature=False)


def turns_digest(turns: list[list[Turn]]) -> str:
    """SHA-256 of exactly what a model reads."""
    return json_digest([[(turn.prompt, list(turn.calls.items())) for turn in own] for own in turns])


def _answered(anchor: TextAnchor) -> TextAnchor:
    """No reply is scored, so the model need not write one."""
    if anchor.messages[-1]["role"] == "assistant":
        return anchor
    return replace(anchor, messages=[*anchor.messages, {"role": "assistant", "content": "."}])
