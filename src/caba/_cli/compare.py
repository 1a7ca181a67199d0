"""`caba compare`."""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from caba._cli.output import (
    EXIT_STATUS,
    STATUS_COLOURS,
    console,
    json_option,
    print_json,
    print_verdict,
    printable,
    table,
)
from caba._cli.utility_options import utility_options

if TYPE_CHECKING:
    from caba._admission.decision import Comparison, TaskResult

_ROWS = 30
_FLIPPED_TASKS = 5
_FLIPPED_ITEMS = 5


@click.command(short_help="Accept, reject or defer a candidate from paired results.")
@click.argument("baseline", metavar="BASELINE_RESULTS")
@click.argument("candidates", metavar="CANDIDATE_RESULTS...", nargs=-1, required=True)
@utility_options
@click.option(
    "--rule",
    type=click.Choice(["gaffke", "clopper-pearson", "bernstein", "hoeffding"]),
    default="gaffke",
    help="The test. Choose it before you see the results.",
)
@click.option("--all", "everything", is_flag=True, help="List every comparison and every item that flipped.")
@click.option(
    "--report",
    "reports",
    multiple=True,
    metavar="FILE",
    help="Also write a page (.html), Markdown (.md) or JUnit XML (.xml). Repeat for more.",
)
@json_option
def command(
    baseline: str,
    candidates: tuple[str, ...],
    everything: bool,
    reports: tuple[str, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Accept, reject or defer a candidate, from its results and the baseline's on the same items.

    Results are a table with task, item and score; the output of lm-eval, Inspect, promptfoo or LeRobot; or
    a folder of those. FILE::N picks a column of a promptfoo file. Several candidates share the error rate.

    Exit status: 0 accept, 3 reject, 4 defer, 2 bad input.
    """
    from caba._workflow.compare import compare

    result = compare(baseline, *candidates, **settings)
    for out in reports:
        from caba._report.build import publish
        from caba._report.story import comparison_story

        publish(comparison_story(result), out)
    if as_json:
        print_json(result.to_dict())
    else:
        _show(result, candidates, everything)
    sys.exit(EXIT_STATUS[result.verdict])


def _show(result: "Comparison", candidates: Sequence[str], everything: bool) -> None:
    out = console()
    print_verdict(result.verdict, result.reason)
    out.print()
    for index, member in enumerate(result.pool):
        out.print(f"Candidate {index + 1}, {printable(candidates[index])}: {member.verdict}")
    if result.pool:
        out.print()
    # The worst come first, so that what is left off a long list has passed or is less urgent.
    ranked = sorted(result.tasks, key=_urgency)
    shown = result.tasks if everything or len(ranked) <= _ROWS else ranked[:_ROWS]
    _show_tasks(shown)
    if len(shown) < len(ranked):
        passed = sum(task.status == "pass" for task in ranked[_ROWS:])
        out.print(f"and {len(ranked) - _ROWS:,} more, of which {passed:,} pass (--all lists them)")
    out.print()
    flipped = [task for task in ranked if (task.wins or task.losses) and task.claim.slice is None]
    for task in flipped if everything else flipped[:_FLIPPED_TASKS]:
        lists = [
            _listing(word, items, everything)
            for word, items in (("lost", task.lost), ("won", task.won))
            if items
        ]
        out.print(printable(f"{task.claim.name}: {'; '.join(lists)}"))
    if flipped:
        out.print()
    promoted = [f"Certified no worse at all: {', '.join(result.promoted)}."] if result.promoted else []
    for line in (*promoted, *result.notes):
        out.print(printable(line))
    out.print(f"Rule: {result.rule}. {result.guarantee}", style="dim")


def _urgency(task: "TaskResult") -> tuple[int, bool, float]:
    spare = task.evidence.sample.mean - task.claim.scaled_threshold
    return ("fail", "open", "pass").index(task.status), task.role != "new", spare


def _listing(word: str, items: Sequence[str], everything: bool) -> str:
    shown = items if everything else items[:_FLIPPED_ITEMS]
    return f"{word} {', '.join(shown)}" + f" and {len(items) - len(shown):,} more" * (len(shown) < len(items))


def _show_tasks(tasks: Sequence["TaskResult"]) -> None:
    from rich.text import Text

    numeric = ("Pairs", "Wins", "Losses", "Diff.", "Bounds", "Needs")
    more = ["More"] if any(task.more_pairs for task in tasks) else []
    rows = table("Task", *numeric, "Status", *more, numeric=(*numeric, *more))
    # On a narrow terminal the names fold, and the numbers stay whole.
    for column in rows.columns[1:8]:
        column.no_wrap = True
    rows.padding = (0, 0, 0, 1)
    for task in tasks:
        claim = task.claim
        places = max(0, 3 - round(math.log10(claim.scale.width)))
        marks = {
            "new": claim.role == "new",
            "against its reference": claim.against == "reference",
            "lower is better": claim.scale.lower_is_better,
            "clipped": claim.scale.clip is not None,
        }
        rows.add_row(
            printable(", ".join([claim.name, *(mark for mark, applies in marks.items() if applies)])),
            *(f"{number:,}" for number in (task.pairs, task.wins, task.losses)),
            f"{task.difference:+.{places}f}",
            f"{task.lower:+.{places}f} {task.upper:+.{places}f}",
            f"{task.threshold:g}",
            Text(task.status, style=STATUS_COLOURS[task.status]),
            *(f"{task.more_pairs:,}" if task.more_pairs else "" for _ in more),
        )
    console().print(rows)
