"""A measurement, in the terms of the user's anchors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from caba._display import Rows, card
from caba._models.update import Update
from caba._retention.contracts import Standing
from caba._retention.probe import DriftProbe
from caba._retention.rules import Rule
from caba._retention.scores import Scores

WORST_SHOWN = 5
_QUANTILES = (0.5, 0.9, 0.99)


@dataclass(frozen=True)
class AnchorDrift:
    """An anchor's worst position.

    Attributes:
        position: Counted from 0 among the anchor's scored positions.
        context: The text just before it; None for features.
        choice: The token or class whose probability moved most, or the dimension of an action that did.
        before: That probability, mean or action under the current model.
        after: And under the other.
    """

    id: str
    tag: str | None
    kl: float
    position: int
    context: str | None
    choice: str
    before: float
    after: float


@dataclass(frozen=True)
class Drift:
    """How far one model is from the current one.

    The fields named for KL hold whichever divergence was chosen: by default forward KL, in nats.

    Attributes:
        worst_kl: The largest over all scored positions.
        worst_anchor: The id of the anchor that has it.
        mean_kl: The mean over scored positions.
        quantiles: The median, 90th and 99th percentile over scored positions, as `p50`, `p90` and `p99`.
        flips: Scored positions whose top choice changed.
        anchors: The number of anchors.
        positions: The number of scored positions.
        worst: The worst anchors, worst first.
        seconds: The work after the models were loaded.
        output: What was compared: "categorical", "gaussian" or "actions".
        divergence: Its name.
        contract: The name of the contract.
        score: That contract's figure, leaving out tags with a budget of their own.
        tag_scores: The same for each such tag or, from `caba.drift`, for every tag if there are at most 100.
        fixed: Labelled positions whose top choice became right; None without labels.
        broken: Those where it became wrong.
    """

    worst_kl: float
    worst_anchor: str | None
    mean_kl: float
    quantiles: dict[str, float]
    flips: int
    anchors: int
    positions: int
    worst: tuple[AnchorDrift, ...]
    seconds: float = 0.0
    output: str = "categorical"
    divergence: str = "forward-kl"
    contract: str = "worst-position"
    score: float = 0.0
    tag_scores: dict[str, float] = field(default_factory=dict)
    fixed: int | None = None
    broken: int | None = None

    def _repr_html_(self) -> str:
        facts = {"Worst": self.worst_kl, "Mean": self.mean_kl, **self.quantiles, "Flips": self.flips}
        measured = f"{self.divergence} at {self.positions:,} positions in {self.anchors:,} anchors."
        return card("drift", measured, facts | {"Fixed": self.fixed, "Broken": self.broken}, worst_rows(self))


def worst_rows(drift: Drift | None) -> Rows:
    """The worst anchors for a notebook. A token would give an anchor's text away, and a class does not."""
    return [
        {
            "Worst anchors": anchor.id,
            "Tag": anchor.tag,
            "Drift": anchor.kl,
            "Moved most": anchor.choice if anchor.context is None else None,
            "Before": anchor.before,
            "After": anchor.after,
        }
        for anchor in (drift.worst if drift else ())
    ]


def describe(
    scores: Scores, step: float, probe: DriftProbe, update: Update, rule: Rule, found: Sequence[Standing]
) -> Drift | None:
    """Summarise a step's scores; None if the worst anchor fails the check that voids them."""
    peaks, layout, anchors = scores.peaks(WORST_SHOWN), update.layout, update.anchors
    if peaks and not update.arithmetic.confirm(probe.policy(step) or update.path.current, peaks[0].anchor):
        return None
    worst = tuple(
        AnchorDrift(
            anchors.id(peak.anchor),
            anchors.tag(peak.anchor),
            peak.kl,
            peak.position,
            layout.context(peak.anchor, peak.position),
            layout.choice(shift.choice),
            shift.before,
            shift.after,
        )
        for peak, shift in zip(peaks, probe.shifts(step, peaks), strict=True)
    )
    # Observed values, not interpolated ones: between a number and infinity lies nothing useful.
    ordered = np.sort(scores.kl) if peaks else np.zeros(1)
    mended = scores.mended if peaks and update.labels and update.labels(scores.anchors).max() >= 0 else None
    return Drift(
        worst_kl=float(ordered[-1]),
        worst_anchor=worst[0].id if worst else None,
        mean_kl=float(ordered.mean()),
        quantiles={f"p{100 * q:g}": float(ordered[math.ceil(q * len(ordered)) - 1]) for q in _QUANTILES},
        flips=int(np.count_nonzero(scores.flipped)),
        anchors=len(scores.anchors),
        positions=len(scores.kl),
        worst=worst,
        output=update.output.name,
        divergence=str(rule.divergence),
        contract=rule.name,
        score=next((each.score for each in found if each.limit.tag is None), 0.0),
        tag_scores={each.limit.tag: each.score for each in found if each.limit.tag is not None},
        fixed=None if mended is None else int(np.count_nonzero(mended > 0)),
        broken=None if mended is None else int(np.count_nonzero(mended < 0)),
    )
