"""Drawing a report and writing it."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from caba._errors import InputError
from caba._files.folders import sync
from caba._receipts.entries import Entry
from caba._receipts.statement import GateRecord
from caba._report import text
from caba._report.facts import facts_of, keys_of, limits_of
from caba._report.retention import curve_of, worst_anchors
from caba._report.story import Details, Story, gate_story, store_story
from caba._report.utility import intervals_of
from caba._retention.rules import Rule

Out = str | os.PathLike[str] | None
_STAMP = "<!-- caba report -->"
_MARKDOWN_SUFFIXES = (".md", ".markdown")


def store_report(
    entries: Sequence[Entry],
    details: Callable[[int], Details | None],
    *,
    out: Out = None,
    entry: int | None = None,
    markdown: bool = False,
    anchor_text: bool | None = None,
    blind: bool = False,
) -> str:
    """Report a store's decision, by default its latest. Returns the text, and writes it to `out` if given.

    Args:
        entries: The whole history.
        details: Gives the worst anchors of a proposal, by its entry's number, or None if they are gone.
        out: A new file, or an earlier report. One named `.md` is Markdown.
        entry: The number of the decision's entry.
        markdown: Write Markdown for a pull request, not a page.
        anchor_text: Show the worst anchors' text and tokens. By default a page does, and Markdown does not.
        blind: Name no anchor at all, for the party that trains.

    Raises:
        InputError: The entry is not a decision, or the file holds something else or cannot be written.
    """
    return _publish(store_story(entries, details, entry), out, markdown, anchor_text, blind)


def gate_report(
    gate: GateRecord,
    details: Details | None = None,
    *,
    out: Out = None,
    markdown: bool = False,
    anchor_text: bool | None = None,
    blind: bool = False,
) -> str:
    """Report a one-off gate's decision. See `store_report`."""
    return _publish(gate_story(gate, details), out, markdown, anchor_text, blind)


def _publish(story: Story, out: Out, markdown: bool, anchor_text: bool | None, blind: bool) -> str:
    markdown = markdown or (out is not None and Path(out).suffix.lower() in _MARKDOWN_SUFFIXES)
    if blind and anchor_text:
        raise InputError("A blind report shows nothing of any anchor. Leave out --anchor-text or --blind.")
    gate, details = story.gate, story.details
    shown = not markdown if anchor_text is None else anchor_text
    worst = (
        worst_anchors(details, gate.contract.budget, anchor_text=shown)
        if gate and details and not blind
        else []
    )
    page = _environment(markdown=markdown).get_template("report.md" if markdown else "report.html")
    report = page.render(
        vars(_without_anchors(story) if blind else story),
        stamp=Markup(_STAMP),  # noqa: S704 - A constant.
        label="No decision yet" if story.verdict == "none" else story.verdict.capitalize(),
        keys=keys_of(story),
        facts=facts_of(story),
        limits=limits_of(story),
        blind=blind,
        rule=gate.contract.rule if gate else Rule(),
        curve=gate and curve_of(gate),
        worst=worst,
        intervals=intervals_of(story.utility.claims) if story.utility else [],
    )
    if out is not None:
        _write(Path(out), report)
    return report


def _without_anchors(story: Story) -> Story:
    """Only the reason of a gate's rejection names an anchor."""
    if story.gate and story.verdict == "reject" and not story.gate.step:
        return replace(story, reason=gate_story(story.gate, None).reason)
    return story


@cache
def _environment(*, markdown: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("caba._report"),
        autoescape=not markdown,  # noqa: S701 - The Markdown template escapes with `code` and `prose`.
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: text.visible(value) if type(value) is str and not markdown else value,
    )
    filters = (text.cell, text.code, text.prose, text.nats, text.percent, text.counted, text.score, text.when)
    environment.filters.update(
        {each.__name__: each for each in filters}, g="{:g}".format, thousands="{:,}".format
    )
    return environment


def _write(out: Path, report: str) -> None:
    try:
        if out.exists() and not (out.is_file() and _replaceable(out)):
            raise InputError(
                f"{out}: it exists, and is not an earlier report. Choose another name for --out."
            )
        target = out.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            draft = Path(scratch, "report")
            draft.write_text(report, encoding="utf-8", newline="\n")
            sync(draft)
            draft.replace(target)
    except OSError as error:
        raise InputError(
            f"{out}: cannot be written ({error.strerror}). Check the path and the free space."
        ) from error


def _replaceable(out: Path) -> bool:
    with out.open("rb") as file:
        start = file.read(100)
    return not start or _STAMP.encode() in start
