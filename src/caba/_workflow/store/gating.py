"""The retention key in a store: against the serving version, and each anchor's pinned reference."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from caba._errors import InputError, some
from caba._models.update import Settings, Stored, Update
from caba._receipts.parts import RetentionTerms
from caba._retention.rules import for_tag
from caba._store.contract_file import did_you_mean
from caba._store.state import State
from caba._workflow.gate_reason import caveat, kept, refusal, within
from caba._workflow.retention import Decision, Reference, decide
from caba._workflow.shards import open_shared
from caba._workflow.store.anchor_sets import Held
from caba._workflow.store.models import Checkout
from caba._workflow.terms import Terms

LIMITS = [
    "Drift is bounded on these anchors alone: from the serving version, and from each pinned reference.",
    "It holds for the files as written, computed in float32 or better. Merging or quantising them voids it.",
]


@dataclass(frozen=True)
class Guard:
    """The anchors that protect against one proposal.

    Attributes:
        active: Those that neither wait, nor are quarantined or exempt.
        exempt: The ids of those that an intended change exempts.
    """

    active: Held
    exempt: list[str]


def terms_of(rules: RetentionTerms, *, trace: bool = False) -> Terms:
    """What `caba.toml` asks of the gate."""
    return Terms(
        rules.budget,
        rules.grid,
        rules.min_step,
        rules.temperature,
        rules.allow_empty_anchors,
        trace,
        rules.rule,
        rules.tag_budgets or {},
        bool(rules.continuous),
    )


def guard_for(held: Held, state: State, intends: Collection[str]) -> Guard:
    """Choose the anchors.

    Raises:
        InputError: They are stale, none is left, or none has a tag that is intended.
    """
    if stale := state.stale_groups:
        fix = (
            "Compute their features again: caba anchors remove, then add"
            if held.kind.takes_features
            else "Pin them to it: caba anchors repin"
        )
        raise InputError(
            f"The anchors of {some(stale)} were made for another backbone, tokenizer or template than "
            f"v{state.serving} has. {fix}."
        )
    if held.members:
        terms_of(state.contract.retention).require_tags({anchor.tag for anchor in held.members})
    protecting = held.where([anchor.protects for anchor in held.members])
    tags = {anchor.tag for anchor in protecting.members if anchor.tag}
    if unknown := [tag for tag in intends if tag not in tags]:
        raise InputError(
            f"No protecting anchor has the tag {unknown[0]!r}.{did_you_mean(unknown[0], sorted(tags))}"
        )
    active = protecting.where([anchor.tag not in intends for anchor in protecting.members])
    if not active.members and not state.contract.retention.allow_empty_anchors:
        cause = (
            "Every anchor is waiting, quarantined or exempt" if held.members else "The store has no anchors"
        )
        raise InputError(
            f"{cause}, so nothing would be protected. Add some with caba anchors add FILE, or set "
            "allow_empty_anchors = true in caba.toml to let an update through unchecked."
        )
    return Guard(active, [anchor.id for anchor in protecting.members if anchor.tag in intends])


def serving_for(candidate: Stored, state: State, checkout: Checkout) -> Stored:
    """The serving version, as the model that this candidate updates."""
    current = checkout(state.current.model, f"v{state.serving}")
    if candidate.base and state.current.model.address is None:
        # A checkpoint that the store shipped is known only by where the candidate was trained on it.
        return replace(current, address=candidate.base.address)
    return current


def run_gate(
    state: State, guard: Guard, candidate: Stored, checkout: Checkout, settings: Settings, *, trace: bool
) -> tuple[Decision, Update, Terms]:
    """Find the largest step."""
    rules = state.contract.retention
    terms = terms_of(rules, trace=trace)
    current = serving_for(candidate, state, checkout)
    update = open_shared(current, candidate, guard.active.anchors, settings, allow_empty=True)
    pinned = np.array([anchor.reference for anchor in guard.active.members], dtype=np.intp)
    references = [
        Reference(
            f"v{n}",
            checkout(state.versions[n].model, f"v{n}"),
            np.flatnonzero(pinned == n),
            rules.reference_budget,
        )
        for n in np.unique(pinned).tolist()
    ]
    return decide(update, terms, settings.progress, references), update, terms


def retention_reason(decision: Decision, update: Update, terms: Terms, *, blind: bool) -> str:
    """What the gate found. After a rejection, also what to do."""
    step, witnesses = decision.outcome.step, decision.outcome.witnesses
    smallest = min(witnesses, default=0)
    pinned = witnesses[smallest].limit.reference if witnesses else None
    if step and not len(update.anchors):
        return "No anchor protects, so the update passes the retention key unchecked."
    if step:
        name, meaning = kept(step, update.steps)
        held = f" More would drift too far from the reference, {pinned}." if pinned else ""
        share = f"{name}, {meaning}," if meaning else name
        return f"{share} fits: {within(decision)}.{held}{caveat(decision, update, terms)}"
    if not witnesses:
        return "The candidate changes no weight of the serving version. Check that it is the model you meant."
    witness, rule = witnesses[smallest], decision.rule
    anchor = "an anchor" if blind else f"anchor {update.anchors.id(witness.anchor)}"
    found = refusal(smallest, witness, update.steps, anchor)
    if math.isnan(witness.score):
        return f"{found} Check whether training diverged."
    if advice := update.steps.advice():
        return f"{found} {advice}"
    if pinned:
        moved = (
            f"puts {anchor} {witness.kl:.3g}{rule.unit}"
            if rule.name == "worst-position"
            else f"takes the {rule.figure} to at least {witness.score:.3g}{rule.budget_unit}"
        )
        return (
            f"No step fits: even {smallest:g} {moved} from its reference, {pinned}, whose budget"
            f"{for_tag(witness.limit.tag)} is {witness.limit.budget:g}. Earlier updates have used up that "
            f"room. Train a candidate that stays nearer {pinned}; or, if the change is meant, use "
            "--intends TAG or caba anchors repin."
        )
    return (
        f"{found} Make a candidate that drifts less (see --repair), set a finer grid in caba.toml or, if "
        "the change is meant, use --intends TAG."
    )
