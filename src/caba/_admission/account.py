"""How one error rate, δ, is spread over an endless stream of attempts.

With w(i) = 6/(π²i²), t the attempt's number and k the earlier attempts that were not accepted:

- Acceptance has level 0.9·δ·w(k+1) in every comparison. A bad candidate must pass the comparison that it
  violates, so the level is not divided among them. Until the first false acceptance, every bad attempt has
  raised k, so those levels sum to at most 0.9·δ.
- Promotion has level 0.1·δ·w(t)/r for each of r protected tasks, and is never refunded.
- Rejection has level 0.05/m for each of m comparisons. It harms no protected task, so it lies outside δ.

The paper's rules keep the paper's schedule: all 2m bounds of an attempt share δ·w(t).
"""

import math
from dataclasses import dataclass, replace

from caba._admission.rules import Schedule
from caba._errors import InputError

_REJECTION = 0.05


@dataclass(frozen=True)
class Levels:
    """The one-sided level of each test in an attempt."""

    accept: float
    promote: float
    reject: float


@dataclass(frozen=True, kw_only=True)
class ErrorAccount:
    """The attempts made so far. Pass each result's `account` to the next comparison.

    Attributes:
        delta: The chance that any attempt, ever, is wrongly accepted or promotes a worse reference.
        attempts: All attempts recorded.
        unaccepted: Those rejected, deferred, abandoned or still open, and every pool.
        schedule: "default" or "paper", set by the first attempt. Each spends all of δ, so they cannot mix.

    Raises:
        InputError: δ is not in (0, 0.5], or the counts are impossible.
    """

    delta: float = 0.05
    attempts: int = 0
    unaccepted: int = 0
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        if not 1e-12 <= self.delta <= 0.5:
            raise InputError(f"delta is {self.delta}. Give an error rate from 1e-12 to 0.5, such as 0.05.")
        if not 0 <= self.unaccepted <= self.attempts <= 10**9:
            raise InputError(
                f"An account cannot have {self.unaccepted} unaccepted attempts out of {self.attempts}."
            )

    def levels(
        self, schedule: Schedule = "default", *, comparisons: int, protected: int, pool: int = 1
    ) -> Levels:
        """The levels of the next attempt, for each of `pool` candidates judged on the same evidence.

        Raises:
            InputError: Earlier attempts used the other schedule.
        """
        self._check(schedule)
        overall = self.delta * _weight(self.attempts + 1) / pool
        if schedule == "paper":
            level = overall / (2 * comparisons)
            return Levels(level, level, level)
        accept = 0.9 * self.delta * _weight(self.unaccepted + 1) / pool
        return Levels(accept, 0.1 * overall / max(protected, 1), _REJECTION / comparisons)

    def opened(self, schedule: Schedule = "default") -> "ErrorAccount":
        """The account with one more attempt, which counts as not accepted until `accepted` is called.

        Raises:
            InputError: Earlier attempts used the other schedule.
        """
        self._check(schedule)
        return replace(self, attempts=self.attempts + 1, unaccepted=self.unaccepted + 1, schedule=schedule)

    def accepted(self, *, pool: int = 1) -> "ErrorAccount":
        """The account once an open attempt is accepted.

        A pool stays charged: its good candidate may have been adopted after a bad one had its chance.
        """
        return replace(self, unaccepted=self.unaccepted - (pool == 1))

    def _check(self, schedule: Schedule) -> None:
        if self.schedule not in (None, schedule):
            raise InputError(
                f"This account's attempts use the {self.schedule} error schedule, and this rule uses the "
                f"{schedule} one. Together they could spend delta twice: keep to the earlier kind of rule."
            )


def account_for(account: ErrorAccount | None, *, attempt: int | None, delta: float | None) -> ErrorAccount:
    """The caller's account, or one in which every earlier attempt failed.

    Raises:
        InputError: Both forms are given, or the attempt is not a positive whole number.
    """
    if account is not None:
        if attempt is not None or delta is not None:
            raise InputError("An account already fixes attempt and delta. Give one or the other.")
        return account
    if attempt is not None and not (1 <= attempt <= 10**9 and attempt % 1 == 0):
        raise InputError(f"attempt is {attempt}. Count attempts in whole numbers from 1, up to a billion.")
    earlier = int(attempt or 1) - 1
    return ErrorAccount(delta=0.05 if delta is None else delta, attempts=earlier, unaccepted=earlier)


def _weight(index: int) -> float:
    return 6 / (math.pi * index) ** 2
