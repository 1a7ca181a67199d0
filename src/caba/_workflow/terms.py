"""What the user asked of a gate, and the limits that this puts on a loaded update."""

import math
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError, some
from caba._models.update import Update
from caba._retention.allowance import Rounding, allowance_for
from caba._retention.contracts import Limit
from caba._retention.grid import grid_steps
from caba._retention.labels import UNKNOWN_LABEL
from caba._retention.outputs import Categorical
from caba._retention.probe import Meter
from caba._retention.rules import Rule, for_tag
from caba._retention.scores import Indices


@dataclass(frozen=True)
class Terms:
    """A contract, its budgets and the steps to try.

    Raises:
        InputError: A value is out of range.
    """

    budget: float = 0.05
    grid: float = 0.05
    min_step: float = 0.0
    temperature: float = 1.0
    allow_empty_anchors: bool = False
    trace: bool = False
    rule: Rule = field(default_factory=Rule)
    tag_budgets: Mapping[str, float] = field(default_factory=dict)
    continuous: bool = False

    def __post_init__(self) -> None:
        for tag, budget in [(None, self.budget), *self.tag_budgets.items()]:
            if not (isinstance(budget, Real) and 0 <= budget < math.inf):
                raise InputError(
                    f"The budget{for_tag(tag)} is {budget}; give a finite number from 0, such as 0.05."
                )
            if budget >= self.rule.ceiling:
                raise InputError(
                    f"The budget{for_tag(tag)} is {budget:g}, and the {self.rule.figure} is never above "
                    f"{self.rule.ceiling:.3g}, so any update would pass. Give less, such as 0.05."
                )
        if not 0 < self.temperature < math.inf:
            raise InputError(
                f"The temperature is {self.temperature}; give the positive one that you serve at, or 1."
            )
        grid_steps(grid=self.grid, min_step=self.min_step)
        if self.continuous and self.rule.reads_labels:
            raise InputError(
                f"The contract {self.rule.name!r} is not monotone in the step, so the step cannot be "
                "continuous. Use a finer grid."
            )

    def require_tags(self, known: Collection[str | None]) -> None:
        """Refuse a budget for a tag that no anchor has, since a misspelt one would protect nothing.

        Raises:
            InputError: There is one.
        """
        if unknown := [tag for tag in self.tag_budgets if tag not in known]:
            tags = sorted(tag for tag in known if tag)
            found = f"The anchors have the tags {some(tags, 10)}." if tags else "The anchors have no tags."
            raise InputError(f"There is a budget for the tag {unknown[0]!r}, which no anchor has. {found}")
        spelt = {_loosely(tag): tag for tag in self.tag_budgets}
        if near := sorted(
            tag for tag in known if tag and tag not in self.tag_budgets and _loosely(tag) in spelt
        ):
            raise InputError(
                f"Anchors tagged {near[0]!r} would miss the budget for {spelt[_loosely(near[0])]!r}. Spell "
                "the tag one way, or give each spelling a budget."
            )


def _loosely(tag: str) -> str:
    return unicodedata.normalize("NFKC", tag).casefold().strip(" .")


class Judge:
    """Terms applied to one update.

    Raises:
        InputError: They do not suit its outputs, its path or its anchors.
    """

    def __init__(self, terms: Terms, update: Update) -> None:
        self._terms, self._update = terms, update
        self._everything = np.arange(len(update.anchors))
        self.rule = replace(terms.rule, divergence=terms.rule.divergence or update.output.divergences[0])
        if fault := next(self._faults(), None):
            raise InputError(fault)

    def meter(self, rounding: Rounding) -> Meter:
        update, temperature = self._update, self._terms.temperature
        tie = rounding.allowance(budget=0.0, temperature=temperature)
        return Meter(update.output, self.rule, temperature, update.labels, tie)

    def allowance(self, budget: float, rounding: Rounding) -> float:
        return allowance_for(
            self.rule, rounding, budget=budget, temperature=self._terms.temperature, longest=self._longest
        )

    def limits(
        self,
        rounding: Rounding,
        anchor: Indices,
        members: NDArray[np.bool_] | None = None,
        reference: tuple[str, float] | None = None,
    ) -> list[Limit]:
        """One limit for each tag that has its own budget, and one for the rest.

        Args:
            rounding: That of this comparison.
            anchor: The anchor behind each item that the search sees.
            members: The items to judge, if not all.
            reference: Its name and budget. A tag's budget grows in the same proportion.
        """
        terms = self._terms
        name, budget = reference or (None, terms.budget)
        scale = budget / terms.budget if terms.budget else 1.0
        limits = []
        for group, tag in enumerate([None, *terms.tag_budgets]):
            own = members
            if terms.tag_budgets:
                own = (self._groups[anchor] == group) & (True if members is None else members)
            count = len(anchor) if own is None else int(np.count_nonzero(own))
            if reference is None and 0 < count <= self.rule.spared(count):
                raise InputError(
                    f"{self.rule.violations:,} violations are allowed, and the budget{for_tag(tag)} covers "
                    f"only {count:,} anchors, so any update would pass. Allow fewer, or add anchors."
                )
            allowed = budget if tag is None else float(f"{scale * terms.tag_budgets[tag]:.15g}")
            if tag is not None and reference is None:
                allowed = float(terms.tag_budgets[tag])
            if count:
                limits.append(
                    Limit(self.rule, allowed, self.allowance(allowed, rounding), count, own, tag, name)
                )
        return limits

    @cached_property
    def _groups(self) -> Indices:
        places: dict[str | None, int] = {tag: n + 1 for n, tag in enumerate(self._terms.tag_budgets)}
        tags = map(self._update.anchors.tag, range(len(self._everything)))
        return np.array([places.get(tag, 0) for tag in tags], np.intp)

    @cached_property
    def _longest(self) -> int:
        if self.rule.name != "anchor-sum":
            return 1
        return int(self._update.layout.counts(self._everything).max(initial=1))

    def _faults(self) -> Iterator[str]:
        terms, rule, output = self._terms, self.rule, self._update.output
        if rule.divergence not in output.divergences:
            yield (
                f"These models' outputs ({output.name}) cannot be compared by {rule.divergence}. "
                f"Choose from: {', '.join(output.divergences)}."
            )
        if terms.temperature != 1 and not isinstance(output, Categorical):
            yield f"These models' outputs ({output.name}) have no temperature. Leave it at 1."
        if terms.temperature != 1 and not self._update.takes_temperature:
            yield "A choice among tools has no temperature. Leave it at 1, or score tokens without --audit."
        if terms.continuous and not self._update.steps.grows_at(terms.temperature):
            yield (
                "Drift along this path is not proved to grow with the step, so the step cannot be "
                "continuous. Use a finer grid."
            )
        if rule.reads_labels and len(self._everything):
            yield from self._label_faults()

    def _label_faults(self) -> Iterator[str]:
        update, name = self._update, self.rule.name
        if not isinstance(update.output, Categorical) or len(update.output.factors) > 1:
            yield f"The contract {name!r} is for models that choose one class or token. Choose another."
        labels = update.labels(self._everything) if update.labels else np.empty(0, np.intp)
        if len(unknown := np.flatnonzero(labels == UNKNOWN_LABEL)):
            anchor = int(
                np.searchsorted(update.layout.counts(self._everything).cumsum(), unknown[0], "right")
            )
            yield (
                f"{update.anchors.source}: the label of anchor {update.anchors.id(anchor)!r} is not one of "
                f"the model's classes, such as {update.layout.choice(0)!r}. Use those, or leave it empty."
            )
        if name == "free-corrections" and not (labels >= 0).any():
            yield (
                f"{update.anchors.source}: no anchor has a right answer, so nothing can be a correction. "
                "Give them a 'label' or, for a language model, their replies."
            )
