"""The verdict: accept if every claim passes, reject if any is refuted, and otherwise defer.

A verdict costs one or two p-values a claim. Bounds, forecasts and wording are worked out when first read.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from caba._admission import wording
from caba._admission.account import ErrorAccount, Levels
from caba._admission.contract import Claim, Role
from caba._admission.evidence import Evidence, protected_tasks
from caba._admission.power import pairs_for_power
from caba._admission.rules import BETTING, EXACT, Rule
from caba._display import card, comparison_rows

Verdict = Literal["accept", "reject", "defer"]
Status = Literal["pass", "fail", "open"]
_RETRY_POWER = 0.8
_Policy = TypeVar("_Policy")


@dataclass(frozen=True, eq=False, repr=False)
class TaskResult:
    """One comparison. Differences are in the score's units, and positive where the candidate is better.

    Attributes:
        status: "pass", "fail" if shown to miss its threshold, or "open".
    """

    status: Status
    evidence: Evidence
    rule: Rule
    levels: Levels
    retry: Levels
    retry_power: float

    @property
    def claim(self) -> Claim:
        return self.evidence.claim

    @property
    def task(self) -> str:
        return self.claim.task

    @property
    def role(self) -> Role:
        return self.claim.role

    @property
    def threshold(self) -> float:
        return self.claim.threshold

    @property
    def pairs(self) -> int:
        """The independent pairs: a cluster counts once."""
        return len(self.evidence.differences)

    @property
    def wins(self) -> int:
        return int((self.evidence.differences > 0).sum())

    @property
    def losses(self) -> int:
        return int((self.evidence.differences < 0).sum())

    @property
    def difference(self) -> float:
        """The mean difference, after any clip."""
        return self.evidence.sample.mean * self.claim.scale.width

    @cached_property
    def lower(self) -> float:
        """A lower confidence bound on the true difference, at the level of acceptance."""
        bound = max(self.rule.lower(self.evidence.sample, self.levels.accept), -1.0) * self.claim.scale.width
        # A live test that has passed stays passed, whatever pairs follow.
        return max(bound, self.threshold) if self.status == "pass" else bound

    @cached_property
    def upper(self) -> float:
        """An upper confidence bound on the true difference, at the level of rejection."""
        bound = (
            -max(self.rule.lower(-self.evidence.sample, self.levels.reject), -1.0) * self.claim.scale.width
        )
        return min(bound, self.threshold) if self.status == "fail" else bound

    @property
    def won(self) -> tuple[str, ...]:
        """The items, clusters or seeds that improved, furthest first."""
        return self.evidence.flipped(1)

    @property
    def lost(self) -> tuple[str, ...]:
        """The items, clusters or seeds that got worse, furthest first."""
        return self.evidence.flipped(-1)

    @cached_property
    def pairs_needed(self) -> int | None:
        """For an open comparison, about how many pairs in all would decide it, if the observed rates hold.

        None if it is decided, has no pairs, or lies too near its threshold for any practical number.
        """
        sample, threshold = self.evidence.sample, self.claim.scaled_threshold
        if self.status != "open" or not sample.size:
            return None
        if sample.mean > threshold:
            return pairs_for_power(self.rule, sample, threshold, self.retry.accept, self.retry_power)
        return pairs_for_power(self.rule, -sample, -threshold, self.retry.reject, _RETRY_POWER)

    @property
    def more_pairs(self) -> int | None:
        """`pairs_needed`, less the pairs so far."""
        return None if self.pairs_needed is None else max(self.pairs_needed - self.pairs, 1)

    @cached_property
    def mean_scores(self) -> tuple[float, float]:
        """The comparator's and the candidate's."""
        comparator, candidate = (math.fsum(side.tolist()) for side in self.evidence.scores)
        return (comparator / self.pairs, candidate / self.pairs) if self.pairs else (math.nan, math.nan)

    def to_dict(self, *, items: bool = True) -> dict[str, Any]:
        """The fields as JSON values; `items=False` leaves out the names of the items that flipped."""
        claim, scale = self.claim, self.claim.scale
        names = "status pairs wins losses difference lower upper threshold pairs_needed more_pairs".split()  # noqa: SIM905
        means = self.mean_scores if math.isfinite(sum(self.mean_scores)) else (None, None)
        return {
            **{name: getattr(claim, name) for name in ("task", "metric", "slice", "role", "against")},
            **{name: getattr(self, name) for name in names},
            **dict(zip(("baseline_score", "candidate_score"), means, strict=True)),
            "range": [scale.low, scale.high] if math.isfinite(scale.low) else None,
            "clip": scale.clip,
            "lower_is_better": scale.lower_is_better,
            **({"won": list(self.won), "lost": list(self.lost)} if items else {}),
        }

    def __repr__(self) -> str:
        counts = f"{self.pairs} pairs, {self.wins} wins, {self.losses} losses"
        return f"<{self.claim.name}: {self.status}, {counts}, difference {self.difference:+.4g}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison:
    """A utility verdict and its evidence.

    Attributes:
        verdict: "accept", "reject" or "defer".
        tasks: One result for each task, metric and slice. `comparison[name]` finds one.
        promoted: After an acceptance, the protected tasks on which the candidate is certified no worse.
        rule: The test.
        levels: Its one-sided levels in this attempt.
        attempt: This attempt's number, from 1.
        account: The error account after this attempt.
        episodes: The scores that the verdict rests on, or the episodes that a live test has run.
        candidate: Which candidate of a pool this is, from 0.
        pool: Every candidate's comparison, if there were several.
        failures: Each live episode that crashed or timed out, and was scored by the declared rule.
        notes: What the reader should know about the evidence.
        sources: How each file was read.
    """

    verdict: Verdict
    tasks: tuple[TaskResult, ...]
    promoted: tuple[str, ...]
    rule: str
    levels: Levels
    attempt: int
    account: ErrorAccount
    episodes: int
    candidate: int = 0
    pool: tuple["Comparison", ...] = ()
    failures: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    sources: tuple[Mapping[str, Any], ...] = ()

    @cached_property
    def reason(self) -> str:
        """Why, and what to do next."""
        return wording.reason(self)

    @property
    def guarantee(self) -> str:
        """What the error rate covers."""
        return wording.guarantee(self)

    @property
    def more_pairs(self) -> int | None:
        """On a defer, about how many more pairs would decide. Finished results cannot be topped up."""
        undecided = [task for task in self.tasks if task.status == "open"]
        losing = [t.more_pairs for t in undecided if t.difference < t.threshold and t.more_pairs]
        needs = [task.more_pairs for task in undecided]
        if self.verdict != "defer" or (None in needs and not losing):
            return None
        # One refuted claim is enough to reject.
        return min(losing) if losing else sum(filter(None, needs))

    def next_references(self, references: Mapping[str, _Policy], candidate: _Policy) -> dict[str, _Policy]:
        """Each task's reference after this verdict.

        The candidate becomes the reference of a newly learnt task and of the promoted ones. Any other
        reference stays, so that losses within the margin cannot add up.
        """
        if self.verdict != "accept":
            return dict(references)
        learnt = {task.task: candidate for task in self.tasks if task.role == "new"}
        return {**learnt, **references, **dict.fromkeys(self.promoted, candidate)}

    def to_dict(self, *, items: bool = True) -> dict[str, Any]:
        """The fields as JSON values; `items=False` leaves out the names of the items that flipped."""
        names = "verdict reason guarantee rule attempt episodes more_pairs candidate".split()  # noqa: SIM905
        return {
            **{name: getattr(self, name) for name in names},
            "levels": asdict(self.levels),
            "account": asdict(self.account),
            "promoted": list(self.promoted),
            "tasks": [task.to_dict(items=items) for task in self.tasks],
            "pool": [member.to_dict(items=False) for member in self.pool],
            "failures": list(self.failures),
            "notes": list(self.notes),
            "sources": [dict(source) for source in self.sources],
        }

    def __getitem__(self, name: str) -> TaskResult:
        for task in self.tasks:
            if name in (task.claim.name, task.task):
                return task
        raise KeyError(name)

    def __bool__(self) -> bool:
        # Otherwise `if caba.compare(...)` would ship every candidate.
        return self.verdict == "accept"

    def __repr__(self) -> str:
        return f"<Comparison: {self.verdict}. {self.reason}>"

    def _repr_html_(self) -> str:
        facts = {"Rule": self.rule, "Attempt": self.attempt, "Episodes": self.episodes}
        rows = comparison_rows([task.to_dict(items=False) for task in self.tasks])
        return card(self.verdict, " ".join([self.reason, *self.notes]), facts, rows)


def levels_for(account: ErrorAccount, rule: Rule, claims: Sequence[Claim], pool: int = 1) -> Levels:
    """The levels of an account's next attempt at these claims."""
    protected = len(protected_tasks(claims))
    return account.levels(rule.schedule, comparisons=len(claims), protected=protected, pool=pool)


def conclude(
    evidence: Sequence[Evidence],
    statuses: Sequence[Status],
    no_worse: Sequence[bool],
    *,
    rule: Rule,
    account: ErrorAccount,
    pool: int = 1,
) -> Comparison:
    """Assemble a verdict from each claim's status, and whether it is certified to have lost nothing."""
    claims = [part.claim for part in evidence]
    levels, after = levels_for(account, rule, claims, pool), account.opened(rule.schedule)
    # A live test resumes at its own level. Finished results are retried as a new attempt.
    retry = levels if rule is BETTING else levels_for(after, rule, claims)
    power = _RETRY_POWER ** (1 / max(statuses.count("open"), 1))
    verdict: Verdict = "reject" if "fail" in statuses else "defer" if "open" in statuses else "accept"
    # A task is promoted only if none of its metrics or slices may have slipped.
    held_back = {c.task for c, good in zip(claims, no_worse, strict=True) if c.role != "new" and not good}
    return Comparison(
        verdict=verdict,
        tasks=tuple(
            TaskResult(status, part, rule, levels, retry, power)
            for status, part in zip(statuses, evidence, strict=True)
        ),
        promoted=tuple(t for t in protected_tasks(claims) if verdict == "accept" and t not in held_back),
        rule=rule.name,
        levels=levels,
        attempt=after.attempts,
        account=after.accepted(pool=pool) if verdict == "accept" else after,
        episodes=2 * sum(len(part.differences) for part in evidence),
    )


def decide(
    candidates: Sequence[Sequence[Evidence]],
    *,
    rule: Rule,
    account: ErrorAccount,
    exact: Collection[str] = (),
) -> Comparison:
    """Judge finished results, as one attempt. Of a pool, the best candidate with the best verdict stands.

    The tasks in `exact` are whole benchmarks, whose means are compared with no test.
    """
    pool = [
        replace(_decide_one(evidence, rule, account, len(candidates), exact), candidate=index)
        for index, evidence in enumerate(candidates)
    ]
    return pool[0] if len(pool) == 1 else replace(max(pool, key=_merit), pool=tuple(pool))


def _decide_one(
    evidence: Sequence[Evidence], rule: Rule, account: ErrorAccount, pool: int, exact: Collection[str]
) -> Comparison:
    levels = levels_for(account, rule, [part.claim for part in evidence], pool)
    rules = [EXACT if part.claim.task in exact else rule for part in evidence]

    def status(part: Evidence) -> Status:
        if part.claim.task in exact:
            no_gain = part.claim.role == "new" and EXACT.passes(-part.sample, 0.0, 0.0)
            return (
                "pass"
                if EXACT.passes(part.sample, part.claim.scaled_threshold, 0.0) and not no_gain
                else "fail"
            )
        if rule.passes(part.sample, part.claim.scaled_threshold, levels.accept):
            return "pass"
        return "fail" if rule.passes(-part.sample, -part.claim.scaled_threshold, levels.reject) else "open"

    statuses = [status(part) for part in evidence]
    accepted = set(statuses) == {"pass"}
    no_worse = [
        accepted and own.passes(part.sample, 0.0, levels.promote)
        for own, part in zip(rules, evidence, strict=True)
    ]
    result = conclude(evidence, statuses, no_worse, rule=rule, account=account, pool=pool)
    if not exact:
        return result
    return replace(
        result, tasks=tuple(replace(task, rule=own) for task, own in zip(result.tasks, rules, strict=True))
    )


def _merit(comparison: Comparison) -> tuple[int, float, float]:
    means = [(task.role, task.evidence.sample.mean) for task in comparison.tasks]
    gain = sum(mean for role, mean in means if role == "new")
    return ("reject", "defer", "accept").index(comparison.verdict), gain, sum(mean for _, mean in means)
