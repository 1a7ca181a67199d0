"""The utility verdict from finished results."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from caba._admission.account import ErrorAccount, account_for
from caba._admission.contract import Contract, Range
from caba._admission.decision import Comparison, decide
from caba._admission.rules import file_rule
from caba._workflow.paired_results import pair_results


def compare(
    baseline: Any,
    candidate: Any,
    *rivals: Any,
    new_task: str | None = None,
    margin: float | Mapping[str, float] | None = None,
    min_gain: float = 0.0,
    rule: str = "gaffke",
    attempt: int | None = None,
    delta: float | None = None,
    account: ErrorAccount | None = None,
    references: Any = None,
    score_range: Range | Mapping[str, Range] | None = None,
    clip: float | Mapping[str, float] | None = None,
    lower_is_better: bool | str | Collection[str] = False,
    tasks: str | Collection[str] = (),
    metric: str | Collection[str] = (),
    cluster: str | None = None,
    slice_by: str | None = None,
) -> Comparison:
    """Accept, reject or defer a candidate, from its scores and the baseline's on the same items.

    The candidate, the settings and the number of items must be fixed before any score is seen. Results are a
    path, a polars or pandas table with `task`, `item` and `score`, or a mapping from each task to its
    scores: by item, or as a sequence that is paired by position. A setting given as a mapping is per task,
    with "*" for the rest.

    Example:
        >>> import caba
        >>> baseline = {"old": [1] * 80, "new": [0] * 80}
        >>> candidate = {"old": [1] * 80, "new": [1] * 20 + [0] * 60}
        >>> result = caba.compare(baseline, candidate, new_task="new")
        >>> result.verdict, result["new"].wins
        ('accept', 20)

    Args:
        baseline: The results of the model in use.
        candidate: The candidate's results.
        *rivals: Further candidates on the same items. The pool shares the error rate, and the best stands.
        new_task: The task that must gain. All others are protected.
        margin: The loss allowed on a protected task, in its own units: 0.05 for scores from 0 to 1.
        min_gain: The gain that the new task must show.
        rule: "gaffke", or the paper's "clopper-pearson", "bernstein" or "hoeffding".
        attempt: Which try this is, from 1. Later ones are stricter, so that all together err at most `delta`.
        delta: The error rate over all attempts, 0.05 by default.
        account: In place of `attempt` and `delta`, the `account` of the previous result.
        references: Results of the older models that protected tasks answer to, in place of the baseline.
        score_range: The lowest and highest possible score, if not 0 and 1.
        clip: Cap each paired difference at this size. The verdict is then about the clipped difference.
        lower_is_better: True, or the tasks for which it is.
        tasks: Judge only these.
        metric: Judge only these score columns, metrics or scorers.
        cluster: The column or field shared by dependent items. Each cluster counts as one pair.
        slice_by: The column or field that splits tasks into parts, each protected by itself.

    Raises:
        InputError: A setting is impossible or names an unknown task, results cannot be read, or items are
            missing, duplicated, unscored, out of range or different between the two.
    """
    test, before = file_rule(rule), account_for(account, attempt=attempt, delta=delta)
    contract = Contract(
        new_task=new_task,
        margin=margin,
        min_gain=min_gain,
        score_range=score_range,
        clip=clip,
        lower_is_better=lower_is_better,
    )
    paired = pair_results(
        baseline,
        [candidate, *rivals],
        contract,
        references=references,
        tasks=tasks,
        metric=metric,
        cluster=cluster,
        slice_by=slice_by,
    )
    return replace(
        decide(paired.evidence, rule=test, account=before), notes=paired.notes, sources=paired.sources
    )
