"""Drawing a report and writing it."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from caba._errors import InputError, printable
from caba._files.folders import replacing_file
from caba._report import text
from caba._report.facts import facts_of, keys_of, limits_of
from caba._report.junit import junit as as_junit
from caba._report.retention import curve_of, worst_anchors
from caba._report.story import Story, gate_story
from caba._report.utility import intervals_of
from caba._retention.rules import Rule

Out = str | os.PathLike[str] | None
_STAMP = "<!-- caba report -->"
_MARKDOWN_SUFFIXES = (".md", ".markdown")


def publish(
    story: Story,
    out: Out = None,
    *,
    markdown: bool = False,
    junit: bool = False,
    anchor_text: bool | None = None,
    blind: bool = False,
) -> str:
    """Draw a decision. Returns the text, and writes it to `out` if given.

    Args:
        story: The decision.
        out: A new file, or an earlier report. One named `.md` is Markdown, and `.xml` JUnit.
        markdown: Write Markdown for a pull request, not a page.
        junit: Write JUnit XML for a CI system's test results.
        anchor_text: Show the worst anchors' text and tokens. By default a page does, and Markdown does not.
        blind: Name no anchor at all, for the party that trains.

    Raises:
        InputError: The options disagree, or the file holds something else or cannot be written.
    """
    suffix = "" if out is None else Path(out).suffix.lower()
    markdown, junit = markdown or suffix in _MARKDOWN_SUFFIXES, junit or suffix == ".xml"
    if markdown and junit:
        raise InputError("A report is either Markdown (.md) or JUnit (.xml). Write one at a time.")
    if blind and anchor_text:
        raise InputError("A blind report shows nothing of any anchor. Leave out --anchor-text or --blind.")
    story = _without_anchors(story) if blind else story
    shown = not markdown if anchor_text is None else anchor_text
    report = as_junit(story, _STAMP) if junit else _page(story, markdown, shown, blind)
    if out is not None:
        _write(Path(out), report)
    return report


def _page(story: Story, markdown: bool, anchor_text: bool, blind: bool) -> str:
    gate, details = story.gate, story.details
    worst = (
        worst_anchors(details, gate.contract.budget, anchor_text=anchor_text)
        if gate and details and not blind
        else []
    )
    page = _environment(markdown=markdown).get_template("report.md" if markdown else "report.html")
    return page.render(
        vars(story),
        stamp=Markup(_STAMP),  # noqa: S704 - A constant.
        label="No decision yet" if story.verdict == "none" else story.verdict.capitalize(),
        keys=keys_of(story),
        facts=facts_of(story),
        limits=limits_of(story),
        comparator=story.comparator,
        blind=blind,
        rule=gate.contract.rule if gate else Rule(),
        curve=gate and curve_of(gate),
        worst=worst,
        intervals=intervals_of(story.utility.claims) if story.utility else [],
    )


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
        finalize=lambda value: printable(value) if type(value) is str and not markdown else value,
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
        with replacing_file(out) as draft:
            draft.write_text(report, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(
            f"{out}: cannot be written ({error.strerror}). Check the path and the free space."
        ) from error


def _replaceable(out: Path) -> bool:
    with out.open("rb") as file:
        start = file.read(100)
    return not start or _STAMP.encode() in start
