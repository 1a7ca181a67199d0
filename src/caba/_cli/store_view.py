"""A store's decisions and entries, for a person to read."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from caba._cli.output import EXIT_STATUS, STATUS_COLOURS, console, print_json, print_verdict, printable, table
from caba._cli.retention_view import print_facts, print_worst

if TYPE_CHECKING:
    from caba._receipts.entries import Entry, UtilityRecord
    from caba._workflow.store.api import Store
    from caba._workflow.store.outcome import Outcome

_ROWS = 30


def print_rows(
    columns: Sequence[str], rows: Iterable[Sequence[object]], numeric: tuple[str, ...] = ()
) -> None:
    """Print a table of plain values."""
    grid = table(*columns, numeric=numeric)
    for row in rows:
        grid.add_row(
            *(printable("" if cell is None else f"{cell:,}" if type(cell) is int else cell) for cell in row)
        )
    console().print(grid)


def print_notes(notes: Iterable[str], style: str = "yellow") -> None:
    """Print each on its own line."""
    for note in notes:
        console().print(printable(note), style=style, soft_wrap=True)


def entry_fields(entry: "Entry") -> dict[str, Any]:
    """An entry in brief."""
    from caba._store.summary import summary

    change = entry.change
    return {
        "entry": entry.number,
        "created": entry.created.isoformat(),
        "actor": entry.actor,
        "kind": change.kind,
        "verdict": getattr(change, "verdict", None),
        "shipped": change.shipped and change.shipped.number,
        "summary": summary(entry),
    }


def print_logged(
    store: "Store", entry: "Entry", *, as_json: bool, more: Mapping[str, Any] | None = None
) -> None:
    """Say what a command has recorded, and what needs attention now."""
    fields, status = entry_fields(entry), store.status()
    if as_json:
        print_json(fields | {"version": status["version"], "warnings": status["warnings"], **(more or {})})
        return
    print_notes([f"Entry {entry.number}: {fields['summary'].rstrip('.')}."], "")
    print_notes(status["warnings"])


def finish(outcome: "Outcome", *, as_json: bool) -> NoReturn:
    """Print a decision, and exit with its status."""
    if as_json:
        print_json(outcome.to_dict())
    else:
        print_outcome(outcome)
    raise SystemExit(EXIT_STATUS[outcome.verdict])


def print_outcome(outcome: "Outcome") -> None:
    """Print a decision of either key."""
    print_verdict(outcome.verdict, outcome.reason)
    print_notes(outcome.notes)
    console().print()

    def at(anchor: str | None) -> str:
        return f", at anchor {anchor}" if anchor else ""

    rule, worst = outcome.contract.rule, {r.name: r.worst_anchor for r in outcome.references}
    whole = "" if outcome.step else "Whole candidate"
    facts = {"Step": f"{outcome.step:g}", "Path": outcome.contract.path}
    for own in outcome.budgets:
        name = f"From reference {own.reference}" if own.reference else whole or rule.heading
        anchor = worst[own.reference] if own.reference else outcome.worst_anchor
        alone = rule.name == "worst-position" and not outcome.contract.tag_budgets
        facts[name + f", tag {own.tag}" * bool(own.tag)] = (
            f"{own.score:.4g}{rule.budget_unit} of {own.budget:g}{at(anchor if alone else None)}"
        )
    if outcome.drift and outcome.drift.fixed is not None:
        facts["Top choice"] = f"{outcome.drift.fixed:,} fixed, {outcome.drift.broken:,} broken"
    facts |= {
        "Receipt": f"entry {outcome.entry}" + f", gated in {outcome.seconds:.2g} s" * bool(outcome.seconds),
    }
    print_facts(facts)
    if outcome.drift:
        print_worst(outcome.drift, f"Worst anchors at step {outcome.step or 1:g}")
    if outcome.trace:
        console().print()
        points = [(f"{point.step:g}", f"{point.score:.4g}", point.anchor) for point in outcome.trace]
        print_rows(("Step", rule.heading, "Anchor"), points, ("Step", rule.heading))
    if outcome.request:
        print_request(outcome.request)
    if outcome.utility:
        _print_utility(outcome.utility)


def print_request(request: Mapping[str, Any]) -> None:
    """Print what must be evaluated."""
    console().print(f"\nEvidence for attempt {request['attempt']}", style="bold")
    rows = [
        (
            name + ", new" * (comparison["role"] == "new"),
            task["items"] or ("as needed" if request["method"] == "live" else "all"),
            task["evidence"],
            f"staged, {comparison['against']}",
            f"{comparison['threshold']:g}",
        )
        for name, task in request["tasks"].items()
        for comparison in task["comparisons"]
    ]
    print_rows(("Task", "Items", "Evidence", "Evaluate", "Needs"), rows, ("Items", "Needs"))


def _print_utility(utility: "UtilityRecord") -> None:
    from rich.text import Text

    numeric = ("Pairs", "Wins", "Losses", "Diff.", "Bounds", "Needs")
    rows = table("Task", "Against", *numeric, "Status", numeric=numeric)
    rows.padding = (0, 0, 0, 1)
    claims = utility.claims
    if len(claims) > _ROWS:
        claims = sorted(claims, key=lambda claim: ("fail", "open", "pass").index(claim.status))[:_ROWS]
    for claim in claims:
        places = (
            3
            if (size := max(abs(claim.lower), abs(claim.upper))) <= 1
            else max(0, 3 - round(math.log10(size)))
        )
        name = (
            claim.task + f" ({claim.metric})" * bool(claim.metric) + f" [{claim.slice}]" * bool(claim.slice)
        )
        rows.add_row(
            printable(name + ", new" * (claim.role == "new")),
            f"v{claim.comparator}",
            *(f"{number:,}" for number in (claim.pairs, claim.wins, claim.losses)),
            f"{claim.difference:+.{places}f}",
            "exact"
            if claim.evidence == "benchmark"
            else f"{claim.lower:+.{places}f} {claim.upper:+.{places}f}",
            f"{claim.threshold:g}",
            Text(claim.status, style=STATUS_COLOURS[claim.status]),
        )
    console().print()
    console().print(rows)
    if len(claims) < len(utility.claims):
        console().print(f"and {len(utility.claims) - _ROWS:,} more (--json lists them)")
    console().print()
    if utility.promoted:
        print_notes(
            [f"No worse at all, so this version is now the reference of: {', '.join(utility.promoted)}."], ""
        )
    source = "caba ran the evaluation." if utility.produced_by == "caba" else "You attested the results."
    print_notes([f"{source} {utility.guarantee}"], "dim")


def print_groups(groups: Sequence[Mapping[str, Any]]) -> None:
    """Print the anchor groups."""
    rows = [
        (
            group["group"],
            group["count"],
            "waits for an update"
            if group["reference"] is None
            else f"v{group['reference']}"
            + "".join(f", {tag}: v{version}" for tag, version in group["repinned"].items()),
            group["quarantined"] or None,
            group["pinned"] or None,
            group["queries"],
            ", ".join(list(group["tags"])[:4])
            + f" and {len(group['tags']) - 4:,} more" * (len(group["tags"]) > 4),
        )
        for group in groups
    ]
    columns = ("Group", "Anchors", "Reference", "Quarantined", "Pinned", "Queries", "Tags")
    print_rows(columns, rows, ("Anchors", "Quarantined", "Pinned", "Queries"))


def print_tasks(tasks: Sequence[Mapping[str, Any]]) -> None:
    """Print the tasks."""
    rows = [
        (
            task["task"],
            task["status"],
            None if task["reference"] is None else f"v{task['reference']}",
            f"{task['margin']:g}",
            task["evidence"],
            task["items"],
        )
        for task in tasks
    ]
    print_rows(("Task", "Status", "Reference", "Margin", "Evidence", "Items"), rows, ("Margin", "Items"))
