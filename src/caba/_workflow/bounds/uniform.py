"""Bounds on forward KL at every input, and what follows from them."""

import math
from dataclasses import replace

import numpy as np

from caba._errors import InputError
from caba._files.limits import MOST_ROWS
from caba._receipts.statement import GateRecord
from caba._retention import lipschitz
from caba._retention.domain import Domain, covering_radius, log_anchors_needed, observed_gap
from caba._workflow.bounds.pair import Pair
from caba._workflow.bounds.premises import Premises
from caba._workflow.bounds.results import Bound, missing, tightest_proved, upward

# This much lets a certain answer become a coin toss.
_VACUOUS_KL = math.log(2)
_DECLARE = "For a proof, declare where inputs lie, with --box or --radius."
SAME_WORLD = (
    "Inputs include every state that a policy can reach. Actions are sampled from the policy, the "
    "environment is the same, and rewards lie in [0, 1]."
)


def uniform_bounds(pair: Pair, premises: Premises, budget: float) -> tuple[Bound, Bound, Bound]:
    """The anchor-free bound, Theorem 1 with Corollary 1, and Theorem 2.

    Raises:
        InputError: An anchor lies outside the declared domain.
    """
    declared, eta = premises.domain(pair.width), getattr(pair.anchors, "eta", None) or 0.0
    centre = declared.centre if declared else np.zeros(pair.width)
    reach, outside = 0.0, 0
    for rows in pair.rows():
        reach = max(reach, float(np.linalg.norm(rows - centre, axis=1).max()))
        outside += declared.outside(rows, slack=eta) if declared else 0
    if outside:
        fix = "Widen it" if premises.radius is None else f"They reach {upward(reach)} from the origin"
        raise InputError(
            f"{outside:,} of the anchors lie outside the declared domain, which must hold every input. {fix}."
        )
    domain = declared or Domain(centre, reach)
    assumptions = (premises.where,) if declared else ()
    # The slope must hold on the way from any input to its anchor.
    slope = lipschitz.kl_lipschitz(pair.old, pair.new, centre, max(reach, domain.radius))
    worst = pair.worst_kl(reach + float(np.linalg.norm(centre)))
    bounds = (
        _anchor_free(pair, domain, assumptions),
        _coverage(pair, domain, premises, assumptions, worst=worst, slope=slope, eta=eta),
    )
    if declared:
        return *bounds, _anchors_needed(domain, premises, assumptions, slope=slope, budget=budget)
    observed = "With the anchors' own spread in place of the domain, it would be"
    free, covered = (
        replace(b, basis="diagnostic", statement=f"{observed} {upward(b.value or 0)} nats. {_DECLARE}")
        for b in bounds
    )
    return free, covered, missing("anchors-needed", "It needs a domain: give --box or --radius.")


def no_certificate(why: str, gate: GateRecord | None) -> tuple[Bound, Bound, Bound]:
    """The same three, for models that cannot be taken apart."""
    free = missing("anchor-free", f"No certificate: {why}.")
    if gate and gate.contract.path == "mixture" and gate.step < 1 and gate.contract.temperature == 1:
        kl = -math.log1p(-gate.step) * (1 + 1e-9)
        kept = f"the mixture keeps {100 * (1 - gate.step):g}% of every probability"
        statement = f"Forward KL is at most {upward(kl)} nats at any input whatever: {kept}."
        free = Bound("anchor-free", "proved", kl, statement, (), kl >= _VACUOUS_KL, {"step": gate.step})
    return (
        free,
        missing("coverage", f"No certificate: {why}."),
        missing("anchors-needed", "It needs a slope."),
    )


def horizon_bound(uniform: tuple[Bound, ...], premises: Premises) -> Bound:
    """Proposition 2."""
    best = tightest_proved(*uniform[:2])
    if best is None or best.value is None:
        return missing("horizon", "It needs a proved bound at every input.")
    change = lipschitz.return_bound([best.value], premises.horizon)
    return Bound(
        "horizon",
        "proved",
        change,
        f"{over_horizon(premises)} changes by at most {upward(change)}.",
        (*best.assumptions, SAME_WORLD),
        change >= 1,
        {"horizon": premises.horizon, "kl": best.value},
    )


def over_horizon(premises: Premises) -> str:
    """The subject of a sentence about returns."""
    if premises.horizon == 1:
        return "The expected reward of one decision"
    return f"Over {premises.horizon:,} decisions, the expected mean reward"


def _anchor_free(pair: Pair, domain: Domain, assumptions: tuple[str, ...]) -> Bound:
    spread = lipschitz.logit_spread(pair.old, pair.new, domain)
    kl, gap = (
        lipschitz.kl_from_spread(spread),
        lipschitz.logit_gap(pair.old, pair.new, domain.centre, domain.radius),
    )
    statement = f"Forward KL is at most {upward(kl)} nats at every input, from the change in weights alone."
    facts = {"radius": domain.radius, "logit_gap": gap, "logit_spread": spread}
    return Bound("anchor-free", "proved", kl, statement, assumptions, not kl < _VACUOUS_KL, facts)


def _coverage(
    pair: Pair,
    domain: Domain,
    premises: Premises,
    assumptions: tuple[str, ...],
    *,
    worst: float,
    slope: float,
    eta: float,
) -> Bound:
    rows = pair.some_rows()
    # A radius that is found from the anchors as they are held owes nothing for quantising them.
    rho = covering_radius(rows, domain) if premises.declared else observed_gap(rows)
    owed, how = 0.0, "proved"
    if premises.coverage and premises.coverage + eta < rho:
        rho, owed, how = premises.coverage, eta, "declared"
        assumptions += (f"Every input is within {rho:g} of an anchor{', as it was given' * bool(eta)}.",)
    kl = worst + (slope and slope * (rho + owed))
    distance = f"({upward(rho)} {how} + {upward(owed)} for quantising)" if owed else f"{upward(rho)} ({how})"
    statement = (
        f"Forward KL is at most {upward(kl)} nats at every input: {upward(worst)} on the anchors, plus a "
        f"slope of {upward(slope)} times a distance to the nearest of {distance}."
    )
    facts = {"epsilon": worst, "lipschitz": slope, "rho": rho, "eta": owed}
    return Bound("coverage", "proved", kl, statement, assumptions, not kl < _VACUOUS_KL, facts)


def _anchors_needed(
    domain: Domain, premises: Premises, assumptions: tuple[str, ...], *, slope: float, budget: float
) -> Bound:
    rho = premises.coverage or (budget / slope if slope else 0)
    if not 0 < rho < math.inf:
        return missing("anchors-needed", "Give the distance to reach with --coverage.")
    log_count = log_anchors_needed(domain, coverage=rho, density=premises.density, delta=premises.delta)
    count = math.ceil(math.exp(log_count) * (1 + 1e-12)) if log_count < 700 else math.inf
    digits = log_count / math.log(10)
    density = "uniform" if premises.density == 1 else f"at least {premises.density:g} of the uniform one"
    return Bound(
        "anchors-needed",
        "sampled",
        count,
        f"With {100 * (1 - premises.delta):.10g}% confidence, "
        f"{f'{count:,}' if digits < 12 else f'10^{math.ceil(digits):,}'} random anchors leave no input "
        f"further than {rho:.3g} from one, which adds {upward(slope * rho)} nats to their worst KL.",
        (*assumptions, f"Anchors are drawn independently, and their density there is {density}."),
        count > MOST_ROWS,
        {"rho": rho, "log10": digits, "delta": premises.delta},
    )
