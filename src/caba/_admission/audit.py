"""The opportunity audit of Ma and Wu: what a gate admitted, what it missed, and what that cost.

A gate that accepts nothing has no violations, so the misses count too. The true differences must come from
evidence that the learner never saw.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caba._admission.contract import DEFAULT_MARGIN
from caba._errors import InputError

# 0.45 − 0.5 and 0.5 − 0.55 fall either side of −0.05 in floating point.
_ROUNDING = 1e-12


@dataclass(frozen=True, kw_only=True)
class Round:
    """One pool of candidates, with the truth about each.

    Attributes:
        seed: The independent run that the round belongs to.
        gains: Shape (candidates,): the true difference on the new task. None for a maintenance update.
        changes: Shape (candidates, protected tasks): the true differences from each task's reference.
        adopted: The position of the candidate that was adopted, or None.
        episodes: What the decision cost.
        margins: Shape (protected tasks,), where they differ from the audit's margin.
    """

    seed: Hashable
    gains: ArrayLike | None = None
    changes: ArrayLike | None = None
    adopted: int | None
    episodes: int = 0
    margins: ArrayLike | None = None


@dataclass(frozen=True)
class Rate:
    """`count` out of `total`, with a percentile bootstrap interval.

    The value is None, not 0, when the total is 0. The interval is None with fewer than two seeds, and is
    no evidence of zero risk when the count is 0.
    """

    count: int
    total: int
    value: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class Audit:
    """A gate's record.

    Attributes:
        admissions: Per round.
        opportunities: Rounds whose pool held a valid candidate, per round.
        missed: Opportunities in which no valid candidate was adopted, per opportunity.
        violations: Invalid candidates adopted, per admission.
        retention_violations: Those that lost more than a margin, per admission.
        gain_violations: Those that gained too little, per admission. One admission can be of both kinds.
        episodes: Per round.
    """

    rounds: int
    seeds: int
    admissions: Rate
    opportunities: Rate
    missed: Rate
    violations: Rate
    retention_violations: Rate
    gain_violations: Rate
    episodes: Rate

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values."""
        return asdict(self)


_COLUMNS = ("rounds", "admissions", "opportunities", "missed", "violations", "retention", "gain", "episodes")


def audit(
    rounds: Iterable[Round],
    *,
    margin: float = DEFAULT_MARGIN,
    min_gain: float = 0.0,
    confidence: float = 0.95,
    resamples: int = 2000,
    seed: int = 0,
) -> Audit:
    """Count a gate's admissions, misses and violations. Intervals resample whole seeds, never rounds.

    Example:
        >>> import caba
        >>> pool = {"gains": [0.2, 0.3], "changes": [[0.0], [-0.4]]}
        >>> rounds = [caba.Round(seed=0, adopted=0, **pool), caba.Round(seed=1, adopted=1, **pool)]
        >>> record = caba.audit(rounds)
        >>> record.missed.value, record.retention_violations.count
        (0.5, 1)

    Raises:
        InputError: There are no rounds, a round's arrays do not fit together, or a setting is impossible.
    """
    if not (0 < confidence < 1 and resamples >= 1 and margin >= 0 and np.isfinite(min_gain)):
        raise InputError(
            "An audit needs a confidence in (0, 1), resamples ≥ 1, a margin ≥ 0 and a finite gain."
        )
    by_seed: dict[Hashable, np.ndarray] = {}
    for index, entry in enumerate(rounds):
        by_seed[entry.seed] = by_seed.get(entry.seed, 0) + np.array(_tally(entry, index, margin, min_gain))
    if not by_seed:
        raise InputError("There are no rounds to audit.")
    # Sorted, so that the order of the rounds cannot move an interval.
    tallies = np.array(sorted(tally.tolist() for tally in by_seed.values()), dtype=np.float64)
    seeds = len(tallies)
    draws = np.random.default_rng(seed).multinomial(seeds, np.full(seeds, 1 / seeds), size=resamples)
    totals = dict(zip(_COLUMNS, map(int, tallies.sum(axis=0)), strict=True))
    resampled = dict(zip(_COLUMNS, (draws @ tallies).T, strict=True))

    def rate(top: str, bottom: str) -> Rate:
        defined, interval = resampled[bottom] > 0, None
        if seeds > 1 and defined.any():
            ratios = resampled[top][defined] / resampled[bottom][defined]
            low, high = np.quantile(ratios, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()
            interval = low, high
        value = totals[top] / totals[bottom] if totals[bottom] else None
        return Rate(totals[top], totals[bottom], value, interval)

    return Audit(
        rounds=totals["rounds"],
        seeds=seeds,
        admissions=rate("admissions", "rounds"),
        opportunities=rate("opportunities", "rounds"),
        missed=rate("missed", "opportunities"),
        violations=rate("violations", "admissions"),
        retention_violations=rate("retention", "admissions"),
        gain_violations=rate("gain", "admissions"),
        episodes=rate("episodes", "rounds"),
    )


def _tally(entry: Round, index: int, margin: float, min_gain: float) -> Sequence[int]:
    fault = InputError(
        f"Round {index} of the audit needs finite gains of shape (candidates,), changes of shape "
        "(candidates, protected tasks) or both, margins to match, and the adopted position or None."
    )
    try:
        gains = None if entry.gains is None else np.asarray(entry.gains, dtype=np.float64)
        changes = np.asarray(
            [[]] * (0 if gains is None else gains.size) if entry.changes is None else entry.changes,
            np.float64,
        )
        gains = np.full(len(changes), min_gain) if gains is None else gains
        margins = np.broadcast_to(margin if entry.margins is None else entry.margins, changes.shape[1:])
    except (TypeError, ValueError) as error:
        raise fault from error
    if (
        (entry.gains is None and entry.changes is None)
        or changes.ndim != 2
        or gains.shape != changes.shape[:1]
        or not all(np.isfinite(values).all() for values in (gains, changes, margins))
        or isinstance(entry.adopted, bool | np.bool_)
        or entry.adopted not in (None, *range(len(gains)))
    ):
        raise fault
    forgot, fell_short = (changes < -margins - _ROUNDING).any(axis=1), gains < min_gain - _ROUNDING
    opportunity = not (forgot | fell_short).all()
    if entry.adopted is None:
        return 1, 0, opportunity, opportunity, 0, 0, 0, entry.episodes
    retention, gain = bool(forgot[entry.adopted]), bool(fell_short[entry.adopted])
    violation = retention or gain
    return 1, 1, opportunity, opportunity and violation, violation, retention, gain, entry.episodes
