"""A verdict in plain words: why, and what to do next."""

from typing import TYPE_CHECKING

from caba._errors import counted

if TYPE_CHECKING:
    from caba._admission.decision import Comparison, TaskResult


def reason(comparison: "Comparison") -> str:
    """Explain a verdict."""
    explain = {"accept": _accepted, "reject": _rejected, "defer": _deferred}[comparison.verdict]
    if failures := comparison.failures:
        return f"{explain(comparison)} {counted(len(failures), 'episode')} failed, first {failures[0]}"
    if not comparison.pool:
        return explain(comparison)
    return f"Candidate {comparison.candidate + 1} of {len(comparison.pool)} does best. {explain(comparison)}"


def guarantee(comparison: "Comparison") -> str:
    """Say what the error rate covers."""
    risk = comparison.levels.accept * max(len(comparison.pool), 1)
    return (
        f"A wrong accept has probability at most {100 * risk:.3g}% in this one comparison (attempt "
        f"{comparison.attempt}), if its pairs are fresh and independent. Counting each retry as an attempt "
        f"keeps the total within {100 * comparison.account.delta:.3g}%."
    )


def _quantity(task: "TaskResult") -> str:
    return "clipped difference" if task.claim.scale.clip else "difference"


def _accepted(comparison: "Comparison") -> str:
    gains = [task for task in comparison.tasks if task.role == "new"]
    protected = len(comparison.tasks) - len(gains)
    parts = [
        f"{task.claim.name} gains at least {task.lower:.3g}{' (clipped)' * bool(task.claim.scale.clip)}"
        for task in sorted(gains, key=lambda task: task.lower)[:1]
    ]
    if protected == 1:
        kept = next(task for task in comparison.tasks if task.role != "new")
        parts.append(f"{kept.claim.name} loses no more than its margin")
    elif protected:
        each = "both" if protected == 2 else f"all {protected:,}"
        parts.append(f"{each} protected comparisons are within their margins")
    return f"Shown: {', and '.join(parts)}. The candidate passes the utility key."


def _rejected(comparison: "Comparison") -> str:
    failed = [task for task in comparison.tasks if task.status == "fail"]
    worst = min(failed, key=lambda task: task.evidence.sample.mean - task.claim.scaled_threshold)
    fault = "loses more than its margin" if worst.role == "protected" else "falls short of the minimum gain"
    others = f" So {'does' if len(failed) == 2 else 'do'} {counted(len(failed) - 1, 'other comparison')}."
    return (
        f"{worst.claim.name} {fault}: its {_quantity(worst)} is {worst.difference:+.3g} (at most "
        f"{worst.upper:+.3g}) and must reach {worst.threshold:+.3g}.{others * (len(failed) > 1)} "
        "Keep the baseline."
    )


def _deferred(comparison: "Comparison") -> str:
    undecided = [task for task in comparison.tasks if task.status == "open"]
    names = ", ".join(task.claim.name for task in undecided[:3])
    opening = f"Too little evidence on {names}{f' and {len(undecided) - 3:,} more' * (len(undecided) > 3)}."
    live, more = comparison.rule == "betting", comparison.more_pairs
    if more is None:
        stuck = next(task for task in undecided if task.more_pairs is None)
        if not stuck.pairs:
            return f"{opening} Resume with more budget."
        return (
            f"{opening} The {_quantity(stuck)} on {stuck.claim.name}, {stuck.difference:+.3g}, is so near "
            "its threshold that more pairs at these rates would not decide."
        )
    losing = any(task.difference < task.threshold for task in undecided)
    forecast = (
        f"At these rates about {counted(more, 'more pair')} would {'reject' if losing else 'accept'} it"
    )
    if live:
        return f"{opening} {forecast}: resume with a budget of {counted(2 * more, 'episode')}."
    return (
        f"{opening} {forecast}. Rows cannot be added to judged results: run the larger evaluation on unused "
        f"items, as attempt {comparison.attempt + 1}."
    )
