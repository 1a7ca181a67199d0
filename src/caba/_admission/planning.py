"""What each rule costs in episodes, before any are run. A pair costs two episodes.

Comparisons are taken to be independent, and a rule for files gives each the same number of pairs.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from caba._admission.account import ErrorAccount, Levels
from caba._admission.betting import log_mixture, log_returns
from caba._admission.contract import Claim
from caba._admission.decision import levels_for
from caba._admission.power import MOST_PAIRS, chance_of_passing, fewest, information, least_pairs
from caba._admission.rules import BETTING, CLOPPER_PEARSON, FILE_RULES, GAFFKE, Rule
from caba._admission.sample import Floats, Sample
from caba._display import card
from caba._errors import counted

_RUNS = 2000
_MOST_VALUES = 24
_TOOTH = 20


@dataclass(frozen=True, eq=False)
class Forecast:
    """A claim, and the law that its differences are expected to follow."""

    claim: Claim
    law: Sample


@dataclass(frozen=True, kw_only=True)
class RulePlan:
    """One rule's cost. None means that no practical number is enough, or that it does not apply.

    Attributes:
        rule: Its name. "betting" is the live test.
        pairs: For a file, the pairs in each comparison that reach the power.
        episodes: The budget that reaches the power.
        mean_episodes: What that budget spends on average, which is less for the live test.
        least_pairs: The pairs needed with no noise: protected tasks never change, a new one always wins.
        least_episodes: The budget needed then.
        feasible: Whether the given budget reaches `least_episodes`.
        power_at_budget: The chance of acceptance with the given budget.
    """

    rule: str
    pairs: int | None
    episodes: int | None
    mean_episodes: int | None
    least_pairs: int | None
    least_episodes: int | None
    feasible: bool | None
    power_at_budget: float | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The cost of an attempt under each rule.

    Attributes:
        reason: The plan in a few sentences.
        rules: By name.
        floor: The mean episodes below which no rule at the default level reaches the power.
    """

    reason: str
    rules: dict[str, RulePlan]
    floor: int | None
    comparisons: int
    power: float
    budget: int | None
    attempt: int
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values."""
        return {**asdict(self), "notes": list(self.notes)}

    def _repr_html_(self) -> str:
        names = {"Rule": "rule", "Pairs each": "pairs", "Episodes": "episodes", "Mean spent": "mean_episodes"}
        rows = [
            {head: getattr(cost, name) for head, name in names.items()}
            | {"Chance at budget": cost.power_at_budget and round(cost.power_at_budget, 2)}
            for cost in self.rules.values()
        ]
        facts = {"Power": self.power, "Budget": self.budget, "No rule averages under": self.floor}
        return card("plan", " ".join([self.reason, *self.notes]), facts, rows)


def make_plan(forecasts: Sequence[Forecast], account: ErrorAccount, power: float, budget: int | None) -> Plan:
    """Cost an attempt. Give alike comparisons as one object repeated, and they are worked out once."""
    claims = [forecast.claim for forecast in forecasts]
    kinds = Counter({Forecast(f.claim, _coarse(f.law)): n for f, n in Counter(forecasts).items()})
    hopeless = [f.claim.name for f in kinds if f.law.mean <= f.claim.scaled_threshold + 1e-12]
    rules = {}
    for rule in (GAFFKE, BETTING, *list(FILE_RULES.values())[1:]):
        unfit = rule is CLOPPER_PEARSON and not all(forecast.law.outcomes for forecast in kinds)
        if not unfit and account.schedule in (None, rule.schedule):
            cost = _cost_live if rule is BETTING else _cost_file
            rules[rule.name] = cost(
                rule, kinds, levels_for(account, rule, claims), power, budget, bool(hopeless)
            )
    level = levels_for(account, FILE_RULES[next(iter(rules))], claims).accept
    return Plan(
        reason=_reason(rules, hopeless, power, budget),
        rules=rules,
        floor=None if hopeless else _floor(kinds, level, power),
        comparisons=len(claims),
        power=power,
        budget=budget,
        attempt=account.attempts + 1,
    )


def _floor(kinds: Counter[Forecast], level: float, power: float) -> int:
    """2·kl(power, level)·Σ 1/I, by the change-of-measure argument for any stopping rule."""
    needed = power * math.log(power / level) + (1 - power) * math.log((1 - power) / (1 - level))
    pairs = sum(n / max(information(f.law, f.claim.scaled_threshold), 1e-30) for f, n in kinds.items())
    return round(2 * needed * pairs)


def _least(rule: Rule, kinds: Counter[Forecast], level: float) -> list[int] | None:
    """Each comparison's pairs with no noise. A margin of 0 can never pass an unchanged task."""
    claims = [forecast.claim for forecast in kinds.elements()]
    needs = {q: least_pairs(rule, q, level) or 0 for q in {claim.scaled_threshold for claim in claims}}
    if 0 in needs.values() or any(c.role == "protected" and c.threshold == 0 for c in claims):
        return None
    return [needs[claim.scaled_threshold] for claim in claims]


def _cost_file(
    rule: Rule, kinds: Counter[Forecast], levels: Levels, power: float, budget: int | None, hopeless: bool
) -> RulePlan:
    def chance(pairs: int, give_up: float = 0.0) -> float:
        joint = 1.0
        for forecast, n in kinds.items():
            joint *= (
                chance_of_passing(rule, forecast.law, pairs, forecast.claim.scaled_threshold, levels.accept)
                ** n
            )
            if joint < give_up:
                break
        return joint

    def enough(pairs: int) -> bool:
        return chance(pairs, power) >= power

    per_pair, least = 2 * kinds.total(), _least(rule, kinds, levels.accept)
    tolerance, start = 0.0 if len(kinds) <= 2 else 0.01, max(least or [1])
    pairs = None if hopeless else fewest(enough, start=start, tolerance=tolerance)
    if pairs and not tolerance and pairs < 10_000:
        # Power is a sawtooth in the pairs, so a slightly smaller number may do as well.
        while smaller := next((n for n in range(pairs - 1, pairs - _TOOTH, -1) if n > 0 and enough(n)), 0):
            pairs = smaller
    least_episodes = least and per_pair * max(least)
    return RulePlan(
        rule=rule.name,
        pairs=pairs,
        episodes=pairs and per_pair * pairs,
        mean_episodes=pairs and per_pair * pairs,
        least_pairs=max(least) if least else None,
        least_episodes=least_episodes or None,
        feasible=None if budget is None else bool(least_episodes and budget >= least_episodes),
        power_at_budget=None if budget is None else chance(min(budget // per_pair, MOST_PAIRS)),
    )


def _cost_live(
    rule: Rule, kinds: Counter[Forecast], levels: Levels, power: float, budget: int | None, hopeless: bool
) -> RulePlan:
    random = np.random.default_rng(0)
    totals = np.zeros(_RUNS)
    for forecast, n in kinds.items():
        # Errors average out over many kinds, so each needs fewer runs.
        stops = _stopping_times(forecast, levels, random, _RUNS if len(kinds) < 10 else _RUNS // 8)
        totals += 2 * sum(random.permutation(np.resize(stops, _RUNS)) for _ in range(n))
    enough = float(np.quantile(totals, power, method="higher"))
    reached, least = math.isfinite(enough) and not hopeless, _least(rule, kinds, levels.accept)
    return RulePlan(
        rule=rule.name,
        pairs=None,
        episodes=int(enough) if reached else None,
        mean_episodes=round(np.minimum(totals, enough).mean()) if reached else None,
        least_pairs=max(least) if least else None,
        least_episodes=2 * sum(least) if least else None,
        feasible=None if budget is None else bool(least and budget >= 2 * sum(least)),
        power_at_budget=None if budget is None else float((totals <= budget).mean()),
    )


def _stopping_times(forecast: Forecast, levels: Levels, random: np.random.Generator, runs: int) -> Floats:
    """Simulate the pairs until a claim passes; ∞ if it does not. Looking every 2% errs a little high."""
    law, threshold = forecast.law, forecast.claim.scaled_threshold
    returns = np.stack([log_returns(law.values, threshold), log_returns(-law.values, -threshold)])
    bars = -np.log([[levels.accept], [levels.reject]])
    stops, running, drawn = np.full(runs, np.inf), np.arange(runs), 0
    counts = np.zeros((runs, len(law.values)))
    while len(running) and drawn < MOST_PAIRS:
        batch = 1 + drawn // (50 if drawn < 10**4 else 10)
        drawn += batch
        counts += random.multinomial(batch, law.counts / law.size, size=len(running))
        wealth = counts @ returns
        # The mixture is below its best bet, so most runs need no closer look.
        crossed = wealth.max(axis=-1) >= bars
        crossed[crossed] = log_mixture(wealth[crossed]) >= np.broadcast_to(bars, crossed.shape)[crossed]
        stops[running[crossed[0]]] = drawn
        going = ~crossed.any(axis=0)
        running, counts = running[going], counts[going]
    return stops


def _coarse(law: Sample) -> Sample:
    """Merge near values at their mean, which keeps the law's mean and nearly all its variance."""
    if len(law.values) <= _MOST_VALUES:
        return law
    _, bins = np.unique(np.round((law.values - law.mean) / law.deviation * 2.5), return_inverse=True)
    counts = np.asarray(np.bincount(bins, law.counts), dtype=np.float64)
    return Sample(np.bincount(bins, law.counts * law.values) / counts, counts)


def _reason(rules: dict[str, RulePlan], hopeless: list[str], power: float, budget: int | None) -> str:
    file, live = next(iter(rules.values())), rules.get(BETTING.name)
    if hopeless:
        return (
            f"No budget can certify {hopeless[0]}: its expected difference does not exceed its threshold. "
            "It takes a better candidate, a wider margin or a lower minimum gain."
        )
    if not (file.pairs and file.episodes):
        return f"Over {MOST_PAIRS:,} pairs would be needed. It takes a wider margin or a larger gain."
    text = (
        f"To accept {100 * power:.4g}% of the time, run {counted(file.pairs, 'pair')} in each comparison: "
        f"{counted(file.episodes, 'episode')}."
    )
    if live and live.episodes:
        text += f" Live, budget {live.episodes:,} and expect to spend {live.mean_episodes:,}."
    if budget is None:
        return text
    if file.least_episodes and not any(plan.feasible for plan in rules.values()):
        return f"A budget of {counted(budget, 'episode')} is too small even with no noise. {text}"
    chances = f"{file.power_at_budget:.0%} from files" + (
        f" and {live.power_at_budget:.0%} live" if live else ""
    )
    return f"With {counted(budget, 'episode')}, the chance of acceptance is {chances}. {text}"
