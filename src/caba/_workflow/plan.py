"""How many episodes an attempt needs, from stated rates or from a pilot."""

from dataclasses import fields, replace
from typing import Any

from caba._admission.account import ErrorAccount, account_for
from caba._admission.contract import Claim, Contract, Role
from caba._admission.evidence import MOST_COMPARISONS
from caba._admission.planning import Forecast, Plan, make_plan
from caba._admission.sample import Sample
from caba._errors import InputError, some
from caba._workflow.paired_results import pair_results

_CONTRACT = {field.name for field in fields(Contract)}
_PILOT_ONLY = {
    "new_task",
    "score_range",
    "clip",
    "lower_is_better",
    "references",
    "tasks",
    "metric",
    "cluster",
    "slice_by",
}


def plan(
    *,
    protected: int | None = None,
    disagreement: float | None = None,
    gain: float | None = None,
    pilot: tuple[Any, Any] | None = None,
    power: float = 0.8,
    budget: int | None = None,
    attempt: int | None = None,
    delta: float | None = None,
    account: ErrorAccount | None = None,
    **settings: Any,
) -> Plan:
    """For each rule, the episodes that make acceptance likely, and what a given budget can do.

    Example:
        >>> import caba
        >>> costs = caba.plan(protected=2, disagreement=0.05, gain=0.2, min_gain=0.05).rules
        >>> costs["gaffke"].episodes, costs["clopper-pearson"].episodes
        (1578, 3510)

    Args:
        protected: How many protected tasks there are, 1 by default. They are taken to be no better or worse.
        disagreement: The share of their pass/fail pairs that differ, 0.05 by default.
        gain: The true gain on the new task, on top of the same disagreement. None if there is no new task.
        pilot: In place of those three, the baseline's and the candidate's results on items that the real
            attempt will not use.
        power: The chance of acceptance to plan for.
        budget: The episodes available. A pair costs two.
        attempt: As for `compare`.
        delta: As for `compare`.
        account: As for `compare`.
        **settings: `margin` and `min_gain`; with a pilot, any setting of `compare` on tasks and results.

    Returns:
        The `reason`, the `floor` that no rule beats, and in `rules` each rule's `pairs`, `episodes`,
        `mean_episodes`, `least_pairs`, `least_episodes`, `feasible` and `power_at_budget`.

    Raises:
        InputError: A setting is impossible, or the pilot cannot be read.
    """
    before = account_for(account, attempt=attempt, delta=delta)
    if not 0.5 <= power <= 0.999:
        raise InputError(f"power is {power}. Give a chance from 0.5 to 0.999, such as 0.8.")
    if budget is not None and not (0 <= budget < 10**18 and budget % 1 == 0):
        raise InputError(f"budget is {budget}. Give a whole number of episodes.")
    budget = None if budget is None else int(budget)
    if unknown := settings.keys() - _CONTRACT - _PILOT_ONLY:
        raise TypeError(f"plan() got unexpected keyword arguments: {some(sorted(unknown))}")
    contract = Contract(**{name: value for name, value in settings.items() if name in _CONTRACT})
    if pilot is None:
        if idle := sorted(name for name in _PILOT_ONLY if settings.get(name)):
            raise InputError(f"Settings that describe results need a pilot (--pilot): {some(idle)}.")
        rate = 0.05 if disagreement is None else disagreement
        forecasts = _stated(contract, 1 if protected is None else protected, rate, gain)
        assumed = f"Assumes pass/fail scores, with {100 * rate:.4g}% of pairs disagreeing by chance."
        return replace(make_plan(forecasts, before, power, budget), notes=(assumed,))

    if (protected, disagreement, gain) != (None, None, None):
        raise InputError("A pilot sets the tasks, the disagreement and the gain. Give it or them, not both.")
    reading = {name: value for name, value in settings.items() if name not in _CONTRACT}
    paired = pair_results(pilot[0], [pilot[1]], contract, **reading)
    forecasts = [Forecast(part.claim, part.sample) for part in paired.evidence[0]]
    caveat = (
        f"Takes the pilot's rates as true, from as few as {min(f.law.size for f in forecasts):,.0f} pairs. "
        "Judge on other items than the pilot's."
    )
    return replace(make_plan(forecasts, before, power, budget), notes=(*paired.notes, caveat))


def _stated(contract: Contract, protected: int, disagreement: float, gain: float | None) -> list[Forecast]:
    if not (gain is None) <= protected <= MOST_COMPARISONS:
        raise InputError(f"protected is {protected}. Give 1 to {MOST_COMPARISONS:,} tasks, or 0 with a gain.")
    if not (disagreement >= 0 and (gain or 0) >= 0 and disagreement + (gain or 0) <= 1):
        raise InputError(
            "The disagreement and the gain are shares of the pairs: at least 0, and together at most 1."
        )
    if gain is None and contract.min_gain:
        raise InputError("A minimum gain applies to the new task. State the gain that you expect (--gain).")
    replace(contract, min_gain=0.0).check_tasks(["every protected task"])

    def forecast(name: str, role: Role, extra: float) -> Forecast:
        scale, half = contract.scale(name), disagreement / 2
        law = Sample.of_outcomes(wins=half + extra, ties=1 - disagreement - extra, losses=half)
        return Forecast(Claim(name, role, contract.threshold(name, role, scale), scale), law)

    new = [] if gain is None else [forecast("the new task", "new", gain)]
    return new + [forecast("a protected task", "protected", 0.0)] * protected
