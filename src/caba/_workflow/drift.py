"""`caba.drift`: measure, with no verdict."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from caba._models.update import Settings, Update
from caba._progress import Progress, silent
from caba._retention.contracts import Limit, standings
from caba._retention.rules import Rule
from caba._retention.scores import Scores
from caba._retention.search import measure
from caba._workflow.findings import Drift, describe
from caba._workflow.shards import open_shared, probe_for
from caba._workflow.terms import Judge, Terms

_MOST_TAGS = 100


def drift(
    current: Any,
    candidate: Any,
    anchors: Any,
    *,
    contract: str | None = None,
    divergence: str | None = None,
    violations: int | None = None,
    quantile: float | None = None,
    temperature: float = 1.0,
    progress: Progress = silent,
    **options: Any,
) -> Drift:
    """Measure how far the whole candidate is from the current model on the anchors.

    The arguments are those of `caba.gate`. The contract chooses the figure in `score` and `tag_scores`.

    Raises:
        InputError: A model, the anchors or a setting cannot be used.

    Example:
        >>> import caba
        >>> current, candidate = caba.Head([[1.0], [0.0]], [0.0, 0.0]), caba.Head([[2.0], [0.0]], [0.0, 0.0])
        >>> result = caba.drift(current, candidate, [[0.5], [1.0]])
        >>> result.worst_anchor, round(result.worst_kl, 4)
        ('1', 0.0826)
    """
    terms = Terms(temperature=temperature, rule=Rule.of(contract, divergence, violations, quantile))
    settings = Settings.of(options, progress, gating=False)
    update = open_shared(current, candidate, anchors, settings, allow_empty=False)
    start, judge, found = time.perf_counter(), Judge(terms, update), None
    while found is None:
        update.arithmetic.prepare(progress)
        rounding, count = update.arithmetic.rounding, len(update.anchors)
        limits = judge.limits(rounding, np.arange(count))
        probe = probe_for(update, judge.meter(rounding), progress, whole=True)
        scores = measure(1.0, probe, count)
        found = describe(scores, 1.0, probe, update, judge.rule, standings(limits, scores))
    return replace(found, tag_scores=_by_tag(scores, limits[0], update), seconds=time.perf_counter() - start)


def _by_tag(scores: Scores, limit: Limit, update: Update) -> dict[str, float]:
    tags = list(map(update.anchors.tag, range(limit.count)))
    names = sorted({tag for tag in tags if tag})
    if not 0 < len(names) <= _MOST_TAGS:
        return {}
    places = {name: n for n, name in enumerate(names)}
    column = np.array([places.get(tag or "", -1) for tag in tags])
    parts = {name: scores.select(column == n) for name, n in places.items()}
    return {name: replace(limit, count=len(own.anchors)).standing(own).score for name, own in parts.items()}
