"""Changing the anchors. Each change is one entry, since it changes what is claimed."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from caba._anchors.quantising import quantised
from caba._anchors.selection import Method, select
from caba._anchors.sets import AnchorSet, concatenate, content_digests, save, subset, tagged
from caba._errors import InputError, some
from caba._models.kinds import open_update
from caba._progress import Progress, silent
from caba._receipts.entries import AnchorEdit, Entry
from caba._receipts.parts import Group
from caba._retention.probe import DriftProbe
from caba._retention.search import measure
from caba._store.contract_file import did_you_mean
from caba._store.history import History
from caba._store.state import State
from caba._workflow.store.anchor_sets import Held, Member, held_anchors, members_of
from caba._workflow.store.gating import terms_of
from caba._workflow.store.models import Checkout, named_model, settings_for
from caba._workflow.terms import Judge

_NAME = r"\w[\w.+-]{0,99}"


@dataclass
class Editor:
    """One change to the anchors, committed only if nobody else has changed them meanwhile."""

    history: History

    def __post_init__(self) -> None:
        self.state = self.history.ready()
        self.held = held_anchors(self.history, self.state)
        self.groups = dict(self.state.groups)

    def add(
        self,
        source: Any,
        *,
        name: str | None,
        tag: str | None,
        after_update: bool,
        pin: bool,
        quantise: bool,
        method: Method | None,
    ) -> Entry:
        """See `Store.add_anchors`."""
        state, name = self.state, self._new_name(source, name)
        offered = self.held.kind.read_anchors(source)
        if not len(offered):
            raise InputError(f"{offered.source}: there are no anchors in it.")
        anchors = self._new_ones(tagged(offered, tag) if tag else offered)
        anchors = quantised(anchors) if quantise else anchors
        self._require_fit(anchors)
        self.groups[name] = Group(
            **self._stored(anchors),
            offered=len(anchors),
            reference=None if after_update else state.serving,
            repinned={},
            quarantined=[],
            pinned=list(anchors.ids) if pin else [],
            lineage=state.current.lineage,
            queries=0,
            curated=False,
        )
        members = [*self.held.members, *members_of(name, self.groups[name], anchors)]
        self.held = Held(self.held.kind, {**self.held.groups, name: anchors}, members)
        # One anchor of each group shows whether they can be joined.
        concatenate(
            [
                (f"{n}/", subset(own, [0]))
                for n, own in self.held.groups.items()
                if self.groups[n].lineage == state.current.lineage
            ]
        )
        copies = len(offered) - len(anchors)
        notes = [f"left out {copies:,} that repeat another"] * bool(copies)
        if (eta := getattr(anchors, "eta", None)) is not None:
            notes.append(f"quantised, which moved none by more than {eta:.3g}")
        facts: dict[str, Any] = {"reason": "; ".join(notes) or None}
        capacity = state.contract.anchors.capacity
        if method and capacity and self._load() > capacity:
            facts |= self._select(capacity, method, None)
        return self._commit("add", count=len(anchors), **facts)

    def mark(self, action: str, names: Collection[str], tags: Collection[str], reason: str | None) -> Entry:
        """Quarantine, release, pin or unpin."""
        field = "quarantined" if action in ("quarantine", "release") else "pinned"
        on = action in ("quarantine", "pin")
        changed = [member for member in self._chosen(names, tags) if getattr(member, field) != on]
        if not changed:
            raise InputError(f"There is nothing to {action}: see caba anchors list --all.")
        for group in {member.group for member in changed}:
            own = {member.name for member in changed if member.group == group}
            self._update(
                group, **{field: sorted(own.symmetric_difference(getattr(self.groups[group], field)))}
            )
        return self._commit(action, count=len(changed), ids=[member.id for member in changed], reason=reason)

    def remove(self, names: Collection[str], tags: Collection[str], reason: str | None) -> Entry:
        """See `Store.remove_anchors`."""
        chosen = self._chosen(names, tags)
        if pinned := [member.id for member in chosen if member.pinned]:
            raise InputError(
                f"{some(pinned)} is pinned. To remove it all the same, first run caba anchors unpin."
            )
        self._drop(chosen, curated=True)
        return self._commit("remove", count=len(chosen), ids=[member.id for member in chosen], reason=reason)

    def repin(self, names: Collection[str], tags: Collection[str], reason: str | None) -> Entry:
        """See `Store.repin_anchors`."""
        state = self.state
        if single := [name for name in names if "/" in name]:
            raise InputError(f"References belong to groups and tags, and {some(single)} is one anchor.")
        chosen = self._chosen(names, tags)
        for name in {member.group for member in chosen}:
            group = self.groups[name]
            if group.lineage != state.current.lineage and self.held.kind.takes_features:
                raise InputError(
                    f"The features of {name!r} came from another backbone. Remove it, and add it anew."
                )
            if name in names:
                self._update(name, reference=state.serving, repinned={}, lineage=state.current.lineage)
            elif group.reference is not None:
                self._update(
                    name, repinned=group.repinned | {tag: state.serving for tag in tags if tag in group.tags}
                )
        return self._commit("repin", count=len(chosen), reason=reason)

    def select(
        self, keep: int | None, method: Method, candidate: Any, device: str | None, progress: Progress
    ) -> Entry:
        """See `Store.select_anchors`."""
        keep = self.state.contract.anchors.capacity if keep is None else keep
        if keep is None:
            raise InputError(
                "Say how many anchors to keep: --keep N, or capacity under [anchors] in caba.toml."
            )
        if candidate is not None and method != "conflict":
            raise InputError("A candidate is only for selecting by conflict.")
        if self._load() <= keep:
            raise InputError(
                f"The store holds {self._load():,} anchors, so there is none to drop to keep {keep:,}."
            )
        if stale := self.state.stale_groups:
            raise InputError(f"The anchors of {some(stale)} are stale. Refresh or remove them first.")
        facts = self._select(keep, method, lambda pool: self._conflict(pool, candidate, device, progress))
        return self._commit("drop", count=len(facts["ids"]), **facts)

    def _select(self, keep: int, method: Method, conflict: Callable[[Held], Any] | None) -> dict[str, Any]:
        pool = self.held.where(not member.quarantined for member in self.held.members)
        # One seed for the store's life makes repeated selection one uniform sample of all ever offered.
        seed = int(self.history.store[:12], 16)
        selection = select(
            pool.anchors,
            keep,
            method=method,
            pinned=[n for n, member in enumerate(pool.members) if member.pinned],
            conflict=conflict(pool) if conflict and method == "conflict" else None,
            seed=seed,
        )
        dropped = [pool.members[n] for n in selection.dropped]
        self._drop(dropped, curated=method != "reservoir")
        return {
            "ids": [member.id for member in dropped],
            "method": method,
            "seed": seed,
            "radius": selection.radius,
        }

    def _conflict(self, pool: Held, candidate: Any, device: str | None, progress: Progress) -> Any:
        """Each anchor's worst KL from the serving version to the whole candidate."""
        history, state = self.history, self.state
        with history.scratch() as scratch:
            checkout = Checkout(history, scratch)
            if candidate is None:
                if not (last := history.entries(kind="proposal", last=1)):
                    raise InputError(
                        "Conflict is measured on a candidate, and none was proposed. Give --candidate."
                    )
                candidate = checkout(
                    named_model(history, f"candidate-{last[0].number}")[1], "the last candidate"
                )
            settings = settings_for(history, state.contract.retention, device, progress)
            anchors = subset(pool.anchors, np.arange(len(pool.members)))
            current = checkout(state.current.model, f"v{state.serving}")
            update = open_update(current, candidate, anchors, settings, allow_empty=False)
            update.arithmetic.prepare(progress)
            path, judge = update.path, Judge(terms_of(state.contract.retention), update)
            probe = DriftProbe(
                path.current, path.at, update.layout, judge.meter(update.arithmetic.rounding), progress
            )
            if probe.policy(1.0) is None:
                raise InputError(
                    "That candidate is the serving version, so nothing conflicts. Give --candidate."
                )
            peaks = measure(1.0, probe, len(anchors)).peaks(len(anchors))
        for name in {member.group for member in pool.members}:
            self._update(name, queries=self.groups[name].queries + 1)
        return [peak.kl for peak in sorted(peaks, key=lambda peak: peak.anchor)]

    def _new_name(self, source: Any, name: str | None) -> str:
        if name is None:
            stem = Path(source).stem if isinstance(source, str | Path) else "anchors"
            stem = re.sub(r"[^\w.+-]+", "-", stem).strip(".+-")[:90] or "anchors"
            names = (stem if n == 1 else f"{stem}-{n}" for n in range(1, len(self.groups) + 2))
            return next(name for name in names if name not in self.groups)
        if not re.fullmatch(_NAME, name):
            raise InputError(f"{name!r} cannot name a group. Use up to 100 letters, digits, dots and dashes.")
        if name in self.groups:
            raise InputError(
                f"There is already a group {name!r}, with its own reference. Choose another name."
            )
        return name

    def _new_ones(self, anchors: AnchorSet) -> AnchorSet:
        tags = {
            digest: tag
            for group in self.held.groups.values()
            for digest, tag in zip(content_digests(group), group.tags, strict=True)
        }
        first, budgeted = list[int](), self.state.contract.retention.tag_budgets or {}
        for row, (digest, tag) in enumerate(zip(content_digests(anchors), anchors.tags, strict=True)):
            if digest not in tags:
                tags[digest] = tag
                first.append(row)
            elif tag in budgeted and tag != tags[digest]:
                raise InputError(
                    f"{anchors.source}: anchor {anchors.id(row)!r} repeats one that lacks its tag, and would "
                    f"miss the budget for {tag!r}. Remove the other, which caba anchors overlap finds."
                )
        if not first:
            raise InputError(
                f"{anchors.source}: the store already holds all {len(anchors):,} of these anchors."
            )
        return anchors if len(first) == len(anchors) else subset(anchors, first)

    def _require_fit(self, anchors: AnchorSet) -> None:
        history, state, kind = self.history, self.state, self.held.kind
        if kind.checks_anchors:
            with history.scratch() as scratch:
                model = Checkout(history, scratch)(state.current.model, f"v{state.serving}")
                settings = settings_for(history, state.contract.retention, None, silent, keeping=False)
                kind.check_anchors(model, anchors, settings)

    def _chosen(self, names: Collection[str], tags: Collection[str]) -> list[Member]:
        members, names, tags = self.held.members, set(names), set(tags)
        if not names and not tags:
            raise InputError("Name the anchors: as GROUP/ID, by their group, or with --tag.")
        if unknown := sorted(names - self.groups.keys() - {member.id for member in members}):
            raise InputError(f"There is no group or anchor {some(unknown)}. See caba anchors list --all.")
        known = {member.tag for member in members if member.tag}
        if unknown := sorted(tags - known):
            raise InputError(
                f"No anchor has the tag {unknown[0]!r}.{did_you_mean(unknown[0], sorted(known))}"
            )
        return [m for m in members if m.group in names or m.id in names or m.tag in tags]

    def _drop(self, members: Collection[Member], *, curated: bool) -> None:
        gone: dict[str, set[str]] = {}
        for member in members:
            gone.setdefault(member.group, set()).add(member.name)
        for name, names in gone.items():
            group, anchors = self.groups[name], self.held.groups[name]
            rest = [row for row, own in enumerate(anchors.ids) if own not in names]
            if not rest:
                del self.groups[name]
                continue
            stored = self._stored(subset(anchors, rest))
            self._update(
                name,
                **stored,
                repinned={tag: version for tag, version in group.repinned.items() if tag in stored["tags"]},
                quarantined=[own for own in group.quarantined if own not in names],
                curated=group.curated or curated,
            )

    def _stored(self, anchors: AnchorSet) -> dict[str, Any]:
        with self.history.scratch() as scratch:
            path = save(anchors, scratch)
            file = self.history.artifacts.put(path)
        tags = dict(Counter(filter(None, anchors.tags)))
        return {"file": file, "suffix": path.suffix, "count": len(anchors), "tags": tags}

    def _update(self, name: str, **fields: Any) -> None:
        self.groups[name] = self.groups[name].model_copy(update=fields)

    def _load(self) -> int:
        return _load(self.groups)

    def _commit(self, action: str, *, count: int, ids: Collection[str] = (), **facts: Any) -> Entry:
        before, capacity = self.state.groups, self.state.contract.anchors.capacity
        if capacity and self._load() > max(capacity, _load(before)):
            raise InputError(
                f"That makes {self._load():,} anchors, and the capacity is {capacity:,}. Raise it in "
                "caba.toml, or choose which stay with caba anchors add --select, or caba anchors select."
            )
        changed = {
            name: self.groups.get(name)
            for name in before | self.groups
            if before.get(name) != self.groups.get(name)
        }

        def edit(state: State) -> AnchorEdit:
            if (state.counter, state.groups) != (self.state.counter, before):
                raise InputError("The store changed meanwhile, and nothing was done. Try again.")
            return AnchorEdit(action=action, groups=changed, count=count, ids=list(ids), **facts)

        return self.history.commit(edit)[0]


def _load(groups: Mapping[str, Group]) -> int:
    """The anchors that count toward the capacity."""
    return sum(group.count - len(group.quarantined) for group in groups.values())
