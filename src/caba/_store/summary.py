"""An entry in one line, for logs and reports. It names no anchor."""

from collections.abc import Callable
from typing import Any

from caba._receipts import entries as form

_PAST = {
    "add": "added",
    "change": "changed",
    "drop": "dropped",
    "pin": "pinned",
    "quarantine": "quarantined",
    "release": "released",
    "remove": "removed",
    "repin": "re-pinned",
    "retire": "retired",
    "unpin": "unpinned",
}


def _why(reason: str | None) -> str:
    return f": {reason}" if reason else ""


def _proposal(change: form.Proposal) -> str:
    name, gate = change.candidate.name, change.gate
    if change.verdict == "reject":
        return f"rejected {name}: no step fits"
    result = f"shipped v{change.version.number} from" if change.version else "staged"
    intends = f"; intends {', '.join(change.intent.tags)}" if change.intent else ""
    figure = f"{gate.contract.rule.figure} {nearest.score if (nearest := gate.nearest()) else 0:.3g}"
    return f"{result} {name} at step {gate.step:g}, {figure}{intends}"


def _admission(change: form.Admission) -> str:
    attempt, utility = f"attempt {change.request.attempt}", change.utility
    if change.version:
        promoted = f"; promoted {', '.join(utility.promoted)}" if utility.promoted else ""
        return f"accepted {attempt}, shipped v{change.version.number}{promoted}"
    status, word = ("fail", "rejected") if change.verdict == "reject" else ("open", "deferred")
    tasks = list(dict.fromkeys(claim.task for claim in utility.claims if claim.status == status))
    return f"{word} {attempt} on {', '.join(tasks[:3])}" + f" and {len(tasks) - 3} more" * (len(tasks) > 3)


def _anchors(change: form.AnchorEdit) -> str:
    method = f" by {change.method}" if change.method else ""
    groups = ", ".join(change.groups)
    anchors = f"{change.count:,} anchor{'s' * (change.count != 1)}"
    radius = "" if change.radius is None else f", radius {change.radius:.4g}"
    if change.action == "add" and change.method:
        method = f", then dropped {len(change.ids):,}{method}"
    return (
        f"{_PAST.get(change.action, change.action)} {anchors}{method}{radius} ({groups}){_why(change.reason)}"
    )


def _task(change: form.TaskEdit) -> str:
    reference = "" if change.task.reference is None else f", reference v{change.task.reference}"
    return f"{_PAST[change.action]} task {change.name}{reference}{_why(change.reason)}"


def summary(entry: form.Entry) -> str:
    """What happened."""
    words: dict[str, Callable[[Any], str]] = {
        "init": lambda c: f"started with {c.version.model.name} as v0",
        "contract": lambda c: f"changed {'; '.join(c.changed)}",
        "anchors": _anchors,
        "task": _task,
        "proposal": _proposal,
        "live": lambda c: f"began live episodes for entry {c.proposal}",
        "admission": _admission,
        "withdrawal": lambda c: f"withdrew the model staged by entry {c.proposal}{_why(c.reason)}",
        "rollback": lambda c: f"moved from v{c.parent} to v{c.to.number}{_why(c.reason)}",
        "override": lambda c: (
            f"{c.who} shipped v{c.version.number}, waiving {' and '.join(c.waived)}: {c.reason}"
        ),
        "audit": lambda c: f"missed {c.missed} of {c.opportunities} opportunities in {c.rounds} proposals",
        "sample": lambda c: f"found {c.over:,} of {c.count:,} fresh inputs over budget in v{c.of_version}",
        "free": lambda c: f"freed {len(c.files):,} files of the past",
    }
    return words[entry.change.kind](entry.change)
