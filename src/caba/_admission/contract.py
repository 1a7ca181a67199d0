"""What an update must show, in each score's own units, and how that maps to differences in [−1, 1]."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from caba._admission.sample import Floats
from caba._errors import InputError, some

Role = Literal["new", "protected"]
Range = tuple[float, float]
EVERY_TASK = "*"
DEFAULT_MARGIN = 0.05
_UNIT_RANGE = (0.0, 1.0)
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Scale:
    """One task's scores: their range, their direction, and any clip on their paired differences."""

    low: float = 0.0
    high: float = 1.0
    clip: float | None = None
    lower_is_better: bool = False

    @property
    def width(self) -> float:
        """The largest possible difference, in the score's units."""
        return min(self.high - self.low, self.clip or math.inf)

    def holds(self, scores: Floats) -> bool:
        """Whether all the scores are finite and in range."""
        least, most = float(scores.min()), float(scores.max())
        return self.low <= least and most <= self.high and math.isfinite(least) and math.isfinite(most)

    def differences(self, comparator: Floats, candidate: Floats) -> Floats:
        """Differences in [−1, 1], positive where the candidate is better."""
        gains = comparator - candidate if self.lower_is_better else candidate - comparator
        return np.minimum(np.maximum(gains / self.width, -1.0), 1.0)


@dataclass(frozen=True)
class Claim:
    """One comparison that must pass.

    Attributes:
        task: The task.
        role: A new task must gain; a protected one may lose at most its margin.
        threshold: The least mean difference allowed, in the score's units. Positive is better.
        scale: How scores become differences.
        metric: Which of the task's scores, if it has a name.
        slice: The part of the task, or None for all of it.
        against: The comparator: "baseline", or the task's own "reference".
    """

    task: str
    role: Role
    threshold: float
    scale: Scale
    metric: str | None = None
    slice: str | None = None
    against: Literal["baseline", "reference"] = "baseline"

    @property
    def scaled_threshold(self) -> float:
        return self.threshold / self.scale.width

    @property
    def name(self) -> str:
        metric = f" ({self.metric})" if self.metric else ""
        return self.task + metric + (f" [{self.slice}]" if self.slice is not None else "")


@dataclass(frozen=True, kw_only=True)
class Contract:
    """The settings that are fixed before any evidence is seen.

    A mapping gives a setting task by task, and its key "*" covers the tasks that it does not name.
    """

    new_task: str | None = None
    margin: float | Mapping[str, float] | None = None
    min_gain: float = 0.0
    score_range: Range | Mapping[str, Range] | None = None
    clip: float | Mapping[str, float] | None = None
    lower_is_better: bool | str | Collection[str] = False

    def check_tasks(self, tasks: Collection[str]) -> None:
        """Refuse settings that would have no effect, since their author believes otherwise.

        Raises:
            InputError: A setting names an unknown task, or there is a minimum gain and no new task.
        """
        named = {
            "margin": self.margin,
            "range": self.score_range,
            "clip": self.clip,
            "lower-is-better": dict.fromkeys(self._lower_tasks()),
        }
        unknown = {
            setting: [task for task in value if task not in tasks and task != EVERY_TASK]
            for setting, value in named.items()
            if isinstance(value, Mapping)
        }
        unknown["new task"] = [] if self.new_task is None or self.new_task in tasks else [self.new_task]
        faults = [
            f"The {setting} setting names {len(names):,} unknown task{'s' * (len(names) > 1)}: {some(names)}."
            for setting, names in unknown.items()
            if names
        ]
        if faults:
            raise InputError("\n".join([*faults, f"The tasks are {some(sorted(tasks), 10)}."]))
        if self.min_gain and self.new_task is None:
            raise InputError("A minimum gain applies to the new task. Name one (--new-task).")

    def scale(self, task: str, *, lower_is_better: bool = False) -> Scale:
        """A task's scale. `lower_is_better` is what the task's own results say.

        Raises:
            InputError: Its range or clip is impossible.
        """
        clip, declared = _for_task(self.clip, task), _for_task(self.score_range, task)
        if clip is not None and not 0 < clip < math.inf:
            raise InputError(f"The clip of {task!r} is {clip}. Give a positive difference in its own units.")
        if declared is None:
            # A clip bounds the differences by itself.
            low, high = _UNIT_RANGE if clip is None else (-math.inf, math.inf)
        elif np.shape(declared) == (2,) and 0 < declared[1] - declared[0] < math.inf:
            low, high = declared
        else:
            raise InputError(f"The range of {task!r} is {declared}. Give two finite scores, lowest first.")
        lower = lower_is_better or not {task, EVERY_TASK}.isdisjoint(self._lower_tasks())
        return Scale(float(low), float(high), clip, lower)

    def threshold(self, task: str, role: Role, scale: Scale) -> float:
        """The least mean difference allowed, in the score's units.

        Raises:
            InputError: The margin is missing or impossible.
        """
        setting = "minimum gain" if role == "new" else "margin"
        size = self.min_gain if role == "new" else _for_task(self.margin, task)
        if size is None:
            if (scale.low, scale.high) != _UNIT_RANGE:
                raise InputError(
                    f"{task!r} has its own range or clip, so it needs a margin in its own units (--margin): "
                    "a fixed share of a wide range can hide a ruined model."
                )
            size = DEFAULT_MARGIN
        if not 0 <= size / scale.width < 1 - 1e-9:
            raise InputError(
                f"The {setting} of {task!r} is {size:g}. It must be at least 0 and below {scale.width:g}, "
                "the largest possible difference. It is in the score's units: 5 points of accuracy is 0.05."
            )
        return float(size) if role == "new" else 0.0 - size

    def _lower_tasks(self) -> Collection[str]:
        if isinstance(self.lower_is_better, bool):
            return [EVERY_TASK] if self.lower_is_better else []
        return [self.lower_is_better] if isinstance(self.lower_is_better, str) else self.lower_is_better


def _for_task(setting: _Value | Mapping[str, _Value] | None, task: str) -> _Value | None:
    return setting.get(task, setting.get(EVERY_TASK)) if isinstance(setting, Mapping) else setting
