"""The anchors that a store holds, read back from their groups' files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, groupby
from typing import TYPE_CHECKING, NamedTuple

from caba._anchors.sets import AnchorSet, concatenate, content_digests, read_saved, subset
from caba._anchors.texts import TextAnchors
from caba._errors import InputError, some
from caba._models.kind import Kind
from caba._models.kinds import kind_named
from caba._receipts.parts import Group
from caba._store.history import History
from caba._store.state import State

if TYPE_CHECKING:
    from caba._workflow.store.freshness import Item


class Member(NamedTuple):
    """One anchor: its place in its group's file, its own id there, and its standing."""

    group: str
    row: int
    name: str
    tag: str | None
    reference: int | None
    quarantined: bool
    pinned: bool

    @property
    def id(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def protects(self) -> bool:
        return self.reference is not None and not self.quarantined


@dataclass(frozen=True)
class Held:
    """Some anchors of these groups, in the groups' order."""

    kind: Kind
    groups: Mapping[str, AnchorSet]
    members: list[Member]

    def where(self, chosen: Iterable[bool]) -> "Held":
        return Held(self.kind, self.groups, list(compress(self.members, chosen)))

    @cached_property
    def anchors(self) -> AnchorSet:
        """Their content as one set, with full ids."""
        parts = []
        for name, members in groupby(self.members, lambda member: member.group):
            rows, whole = [member.row for member in members], self.groups[name]
            parts.append((f"{name}/", whole if len(rows) == len(whole) else subset(whole, rows)))
        if parts:
            return concatenate(parts, source="the store's anchors")
        none: AnchorSet = self.kind.read_anchors([])
        return none


def serving_kind(state: State) -> Kind:
    """The kind of the serving model."""
    return kind_named(state.current.model.kind)


def members_of(name: str, group: Group, anchors: AnchorSet) -> list[Member]:
    """A group's anchors."""
    quarantined, pinned = set(group.quarantined), set(group.pinned)
    return [
        Member(
            name,
            row,
            own,
            tag,
            group.repinned.get(tag or "", group.reference),
            own in quarantined,
            own in pinned,
        )
        for row, (own, tag) in enumerate(zip(anchors.ids, anchors.tags, strict=True))
    ]


def held_anchors(history: History, state: State) -> Held:
    """Every anchor, whatever its standing.

    Raises:
        VerificationError: A group's file is missing or has changed.
    """
    groups, members, kind = {}, [], serving_kind(state)
    for name, group in sorted(state.groups.items()):
        file = history.artifacts.local(group.file, f"The anchor file of group {name}")
        with history.scratch() as scratch:
            (link := scratch / f"anchors{group.suffix}").symlink_to(file.absolute())
            anchors = read_saved(link)
        if isinstance(anchors, TextAnchors):
            anchors = TextAnchors(
                name, [replace(item, place=f"anchor {name}/{item.id}") for item in anchors.items]
            )
        else:
            anchors.source = f"group {name}"
        groups[name] = anchors
        members += members_of(name, group, anchors)
    return Held(kind, groups, members)


def comparable(held: Held, state: State) -> Held:
    """Without the groups whose features came from another backbone."""
    lineage = state.current.lineage
    return held.where(
        not held.kind.takes_features or state.groups[m.group].lineage == lineage for m in held.members
    )


def require_apart(held: Held, items: Sequence["Item"], examples: AnchorSet | None = None) -> None:
    """Refuse evidence that is an anchor, by its content's digest or, given the examples, by its input too.

    Raises:
        InputError: Some is.
    """
    if not held.members:
        return
    if examples is None:
        contents = {digest for anchors in held.groups.values() for digest in content_digests(anchors)}
        shared = [item.id for item in items if item.content in contents]
    else:
        from caba._anchors.overlap import overlap

        shared = [examples.id(row) for row in overlap(examples, held.anchors).rows]
    if shared:
        raise InputError(
            f"{len(shared):,} of these items are also anchors: {some(shared)}. The step was chosen on the "
            "anchors, so they are no evidence for it. Leave them out."
        )
