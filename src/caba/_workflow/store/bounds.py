"""`Store.bounds`: what holds beyond the anchors, for one version and for the history that led to it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from caba._anchors.sets import content_digests, subset
from caba._errors import InputError, some
from caba._models.kinds import open_update
from caba._models.update import Update
from caba._progress import Progress, silent
from caba._receipts.entries import Admission, Entry, Proposal, Sample
from caba._receipts.parts import Version
from caba._receipts.statement import GateRecord
from caba._retention.lipschitz import return_bound
from caba._store.chain import walk
from caba._store.history import History
from caba._workflow.bounds import shares
from caba._workflow.bounds.pair import NoCertificateError, require_features
from caba._workflow.bounds.premises import Premises
from caba._workflow.bounds.results import Bound, Bounds, missing, tightest_proved, upward
from caba._workflow.bounds.uniform import SAME_WORLD, horizon_bound, over_horizon
from caba._workflow.bounds.verb import certificates, unused_sample
from caba._workflow.store.anchor_sets import comparable, held_anchors
from caba._workflow.store.freshness import Item, record_items, used_before
from caba._workflow.store.models import Checkout, require_held, settings_for
from caba._workflow.terms import Terms


def store_bounds(
    history: History,
    version: int | str | None,
    *,
    sample: Any = None,
    device: str | None = None,
    progress: Progress = silent,
    **declared: Any,
) -> Bounds:
    """See `Store.bounds`."""
    premises = Premises(**declared)
    if not (
        match := re.fullmatch(r"v?(\d+)", str(history.head().state.serving if version is None else version))
    ):
        raise InputError(f"No version is named {version!r}. Give one such as v3.")
    with history.scratch() as scratch:
        bounder = _Bounder(history, Checkout(history, scratch), premises, device, progress)
        return bounder.bounds(*history.version(int(match[1])), sample)


def _gate_of(entry: Entry) -> GateRecord | None:
    return entry.change.gate if isinstance(entry.change, Proposal | Admission) else None


@dataclass
class _Bounder:
    history: History
    checkout: Checkout
    premises: Premises
    device: str | None
    progress: Progress

    def __post_init__(self) -> None:
        self._state = state = self.history.head().state
        self._held = comparable(held_anchors(self.history, state), state)
        self._settings = settings_for(self.history, state.contract.retention, self.device, self.progress)
        self._terms = Terms(state.contract.retention.budget, temperature=state.contract.retention.temperature)

    def bounds(self, version: Version, entry: Entry, sample: Any) -> Bounds:
        if version.parent is None:
            raise InputError("v0 is where the history starts, so there is no update to bound. See caba log.")
        parent, gate = self.history.version(version.parent)[0], _gate_of(entry)
        if gate:
            self._terms = shares.terms_for_one_input(gate.contract)
        uniform = self._uniform(parent, version, gate)
        # This comes last of what can fail, since it uses the sample up.
        composed = self._composed(version, uniform)
        if sample is not None:
            self._score(parent, version, sample)
        share = shares.with_budget(self._share(version, entry), self._terms)
        return Bounds(
            (share, *uniform, shares.grid_resolution(gate), horizon_bound(uniform, self.premises), composed)
        )

    def _open(self, old: Version, new: Version, inputs: Any) -> Update:
        for version in (old, new):
            require_held(self.history, version.model, f"v{version.number}")
        models = (self.checkout(version.model, f"v{version.number}") for version in (old, new))
        return open_update(next(models), next(models), inputs, self._settings, allow_empty=False)

    def _uniform(self, old: Version, new: Version, gate: GateRecord | None) -> tuple[Bound, Bound, Bound]:
        def opened() -> Update:
            if not old.lineage == new.lineage == self._state.current.lineage:
                raise NoCertificateError(
                    "the backbone has changed, so distances between features mean nothing"
                )
            require_features(anchors := self._held.anchors if self._held.members else ())
            try:
                # Theorem 1 holds for any anchors, as their drift is measured again. A head may reorder them.
                return self._open(old, new, subset(anchors, range(len(anchors))))  # type: ignore[type-var]
            except InputError as error:
                raise NoCertificateError(str(error).rstrip(".")) from error

        return certificates(opened, self.premises, self._terms, gate)

    def _ancestry(self, version: Version) -> Iterator[tuple[Version, Version, GateRecord | None]]:
        entry = self.history.version(version.number)[1]
        while version.parent is not None:
            parent, earlier = self.history.version(version.parent)
            yield parent, version, _gate_of(entry)
            version, entry = parent, earlier

    def _composed(self, version: Version, latest: tuple[Bound, ...]) -> Bound:
        """Corollary 2, or Proposition 2 between the two ends if that is tighter."""
        links: list[Bound] = []
        for old, new, gate in self._ancestry(version):
            self.progress("History", len(links), version.number)
            same = gate if gate and gate.contract.temperature == self._terms.temperature else None
            best = tightest_proved(*(self._uniform(old, new, same) if links else latest)[:2])
            if best is None:
                return missing(
                    "history", f"It needs a proved bound for each update, and v{new.number} has none."
                )
            links.append(best)
        horizon = self.premises.horizon
        summed = return_bound([link.value or 0 for link in links], horizon)
        facts = {"updates": len(links), "horizon": horizon, "summed": summed}
        ends = tightest_proved(*self._uniform(old, version, None)[:2]) if len(links) > 1 else None
        if ends:
            facts["direct"] = return_bound([ends.value or 0], horizon)
            links.append(ends)
        change = min(summed, facts.get("direct", 1))
        how = f"summed over {facts['updates']:,} update{'s' * (facts['updates'] != 1)}"
        if change < summed:
            how = f"from the two ends; {how}, it is {upward(summed)}"
        statement = (
            f"{over_horizon(self.premises)} has changed by at most {upward(change)} from v0 to "
            f"v{version.number}, {how}."
        )
        assumptions = dict.fromkeys(each for link in links for each in link.assumptions)
        return Bound("history", "proved", change, statement, (*assumptions, SAME_WORLD), change >= 1, facts)

    def _score(self, old: Version, new: Version, sample: Any) -> None:
        history = self.history
        if self._sampled(new):
            raise InputError(
                f"v{new.number} has had its sample, and drawing until one looks good would void the bound. "
                "Leave out --sample to see it."
            )
        inputs = self._held.kind.read_anchors(sample)
        for group in self._held.groups.values():
            unused_sample(inputs, group)
        items = [
            Item("", inputs.id(n), digest, own_id=False) for n, digest in enumerate(content_digests(inputs))
        ]
        if used := used_before(history, items):
            raise InputError(
                f"{inputs.source}: {len(used):,} of these inputs were scored before: "
                f"{some(item.id for item in used)}. A sample is used once. Draw a new one."
            )
        over = shares.count_over(self._open(old, new, inputs), self._terms, self.progress)
        history.ready()
        record = record_items(history, items)
        history.commit(lambda _: Sample(of_version=new.number, count=len(inputs), over=over, items=record))

    def _sampled(self, version: Version) -> Sample | None:
        changes = (entry.change for entry in self.history.entries(kind="sample"))
        return next((c for c in changes if isinstance(c, Sample) and c.of_version == version.number), None)

    def _share(self, version: Version, entry: Entry) -> Bound:
        if sampled := self._sampled(version):
            return shares.share_from_sample(sampled.over, sampled.count, self.premises.delta)
        if not isinstance(entry.change, Proposal | Admission):
            return shares.not_estimated(f"v{version.number} was shipped by an override")
        number = entry.change.proposal if isinstance(entry.change, Admission) else entry.number
        for link, before, _ in walk(self.history.ledger.rows(through=number)):
            proposal, state = link.entry.change, before
        assert isinstance(proposal, Proposal)  # noqa: S101
        assert state is not None  # noqa: S101
        exempt = set(proposal.intent.tags if proposal.intent else ())
        fresh = sum(
            group.count
            for group in map(state.groups.__getitem__, proposal.groups)
            if not (group.queries or group.curated or group.pinned or group.quarantined)
            and exempt.isdisjoint(group.tags)
        )
        if not fresh:
            return shares.not_estimated("its anchors had been used before, or were curated")
        if any(each.over for each in proposal.gate.budgets if each.reference is None):
            return shares.not_estimated("a store holds an input once, so one over budget may stand for many")
        return shares.share_from_anchors(proposal.gate, fresh, self.premises.delta)
