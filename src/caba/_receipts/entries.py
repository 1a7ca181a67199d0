"""The ledger's format: each entry is an in-toto Statement v1 that names the hash of the one before.

Like a gate's receipt, an entry holds ids and hashes, never the content of anchors or items.
"""

from typing import Annotated, Any, Final, Literal

from pydantic import AwareDatetime, Field

from caba._receipts.parts import (
    Count,
    Demand,
    EvidenceKind,
    Group,
    Part,
    Request,
    StoreContract,
    StoredModel,
    Task,
    Version,
)
from caba._receipts.statement import STATEMENT_TYPE, Digests, GateRecord, Sha256, Subject

ENTRY_FORMAT: Final = 1
ENTRY_PREDICATE: Final = "urn:caba:entry"


class _Change(Part):
    @property
    def shipped(self) -> Version | None:
        """The version that this entry makes."""
        return None

    @property
    def model(self) -> StoredModel | None:
        """The model that this entry is the receipt of."""
        return self.shipped.model if self.shipped else None

    @property
    def seen_items(self) -> str | None:
        """The file of the items that are no longer fresh after this entry."""
        return None

    def artifacts(self) -> dict[str, str]:
        """The files that the store must hold when this entry is committed, each with a description."""
        seen = {self.seen_items: "the record of used items"} if self.seen_items else {}
        return _described(self.model, "the model") | seen


def _described(model: StoredModel | None, role: str) -> dict[str, str]:
    return {digest: f"{name} of {role}" for digest, name in model.artifacts().items()} if model else {}


def _present(*files: tuple[str | None, str]) -> dict[str, str]:
    return {digest: description for digest, description in files if digest}


class _Shipping(_Change):
    version: Version | None

    @property
    def shipped(self) -> Version | None:
        return self.version


class Init(_Shipping):
    """The first entry."""

    kind: Literal["init"] = "init"
    version: Version
    contract: StoreContract


class ContractEdit(_Change):
    """An edit of `caba.toml`, found when it was next used."""

    kind: Literal["contract"] = "contract"
    contract: StoreContract
    changed: list[str]


class AnchorEdit(_Change):
    """A change to the anchors."""

    kind: Literal["anchors"] = "anchors"
    action: str
    groups: dict[str, Group | None]
    """The groups that changed, as they now are. Null for one that is gone."""
    count: Count
    """The anchors added, dropped or marked."""
    ids: list[str]
    """Those of them that were already held, unless whole groups were meant."""
    reason: str | None = None
    method: str | None = None
    seed: int | None = None
    radius: float | None = None

    def artifacts(self) -> dict[str, str]:
        return {group.file: f"the anchors of group {name}" for name, group in self.groups.items() if group}


class TaskEdit(_Change):
    """A task declared, changed or retired."""

    kind: Literal["task"] = "task"
    action: Literal["add", "change", "retire"]
    name: str
    task: Task
    reference: Version | None = None
    reason: str | None = None


class Intent(Part):
    """A deliberate change of behaviour, and the anchors that it exempts."""

    tags: list[str]
    reason: str
    anchors: list[str]


class RepairRecord(Part):
    """The repair that made a proposal's candidate: the digests of what went in, and how it ended."""

    original: Sha256
    """The candidate before repair."""
    task: Sha256
    rehearsal: Sha256
    seed: Count
    ending: Literal["fits", "time", "rounds"]
    summary: str


class Proposal(_Shipping):
    """The retention key's decision. `version` is set if nothing more was required."""

    kind: Literal["proposal"] = "proposal"
    verdict: Literal["accept", "reject", "staged"]
    reason: str
    parent: Count
    counter: Count
    contract: StoreContract
    contract_digest: Sha256
    groups: list[str]
    """The anchor groups that were queried."""
    candidate: StoredModel
    staged: StoredModel | None
    gate: GateRecord
    intent: Intent | None
    repair: RepairRecord | None
    new_task: str | None
    demands: list[Demand]
    request: Request | None
    proposed_before: Count
    """How many earlier proposals had this candidate."""
    details: Sha256
    """The worst anchors' tokens, kept apart so that they can be deleted."""
    items: Sha256 | None

    @property
    def model(self) -> StoredModel | None:
        return self.staged

    @property
    def seen_items(self) -> str | None:
        return self.items

    def artifacts(self) -> dict[str, str]:
        details = {self.details: "the worst anchors' details"}
        return _described(self.candidate, "the candidate") | super().artifacts() | details


class LiveStart(_Change):
    """Episodes are about to run. Unless an admission follows, the attempt cannot be tried again."""

    kind: Literal["live"] = "live"
    proposal: Count


class ClaimRecord(Part):
    """One comparison's result. Differences are in the score's units, and positive is better."""

    task: str
    metric: str | None
    slice: str | None
    role: Literal["new", "protected"]
    comparator: Count
    evidence: EvidenceKind
    status: Literal["pass", "fail", "open"]
    pairs: Count
    wins: Count
    losses: Count
    difference: float
    lower: float
    upper: float
    threshold: float
    baseline_score: float | None
    candidate_score: float | None
    more_pairs: int | None


class UtilityRecord(Part):
    """The utility key's evidence."""

    produced_by: Literal["caba", "user"]
    """Whether caba ran the evaluation, or the user attested its results."""
    rule: str
    levels: dict[str, float]
    claims: list[ClaimRecord]
    promoted: list[str]
    episodes: Count
    failed_episodes: Count
    overlap_checked: bool
    """Whether caba saw the items' content, and so could check that none is an anchor."""
    guarantee: str
    notes: list[str]
    scores: Sha256
    """The scores that were judged, or a live evaluation's state."""
    libraries: dict[str, str]


class Admission(_Shipping):
    """The utility key's decision on the model that a proposal staged."""

    kind: Literal["admission"] = "admission"
    verdict: Literal["accept", "reject", "defer"]
    reason: str
    proposal: Count
    request: Request
    gate: GateRecord
    """The proposal's, so that this receipt shows both keys by itself."""
    intent: Intent | None
    utility: UtilityRecord
    benchmarks: dict[str, tuple[Sha256, int]]
    """The digest and size of each benchmark used for the first time."""
    items: Sha256 | None

    @property
    def seen_items(self) -> str | None:
        return self.items

    def artifacts(self) -> dict[str, str]:
        return super().artifacts() | _present((self.utility.scores, "the scores"))


class Withdrawal(_Change):
    """An attempt given up. It stays charged."""

    kind: Literal["withdrawal"] = "withdrawal"
    proposal: Count
    reason: str | None


class Rollback(_Change):
    """The pointer moved to a version that served before."""

    kind: Literal["rollback"] = "rollback"
    parent: Count
    to: Version
    reason: str | None

    @property
    def model(self) -> StoredModel | None:
        return self.to.model


class Override(_Shipping):
    """A model shipped despite a key."""

    kind: Literal["override"] = "override"
    version: Version
    who: str
    reason: str
    waived: list[Literal["retention", "utility"]]
    proposal: Count | None
    charged: bool
    """Whether this entry adds an unaccepted attempt. False if its proposal already did."""


class Audit(_Change):
    """Items were scored to find missed updates, and so are no longer fresh."""

    kind: Literal["audit"] = "audit"
    rounds: Count
    opportunities: Count
    missed: Count
    violations: Count
    items: Sha256

    @property
    def seen_items(self) -> str | None:
        return self.items


class Sample(_Change):
    """Fresh inputs were scored to bound the share over budget, for the update that made a version."""

    kind: Literal["sample"] = "sample"
    of_version: Count
    count: Count
    over: Count
    items: Sha256

    @property
    def seen_items(self) -> str | None:
        return self.items


class Freeing(_Change):
    """Files that only history referred to were deleted."""

    kind: Literal["free"] = "free"
    files: list[Sha256]


Change = (
    Init
    | ContractEdit
    | AnchorEdit
    | TaskEdit
    | Proposal
    | LiveStart
    | Admission
    | Withdrawal
    | Rollback
    | Override
    | Audit
    | Sample
    | Freeing
)


class Entry(Part):
    """One link of a store's history."""

    format_version: Literal[1]
    store: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    number: Count
    previous: Sha256 | None
    """SHA-256 of the statement before."""
    created: AwareDatetime
    actor: str
    signer: Sha256
    """The signer's Ed25519 public key in hex."""
    state: Sha256
    """SHA-256 of the store's state after this entry."""
    change: Annotated[Change, Field(discriminator="kind")]


class EntryStatement(Part):
    """An entry of a caba store."""

    type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    subject: Annotated[list[Subject], Field(min_length=1)]
    predicate_type: Literal["urn:caba:entry"] = Field(alias="predicateType")
    predicate: Entry


def subject_files(entry: Entry) -> dict[str, str]:
    """What a statement about this entry must name: its model's files, or else the state."""
    model = entry.change.model
    return model.files if model else {"state": entry.state}


def entry_bytes(entry: Entry) -> bytes:
    """The statement that is signed."""
    subject = [Subject(name=n, digest=Digests(sha256=d)) for n, d in subject_files(entry).items()]
    statement = EntryStatement(
        _type=STATEMENT_TYPE, subject=subject, predicateType=ENTRY_PREDICATE, predicate=entry
    )
    return statement.model_dump_json().encode()


def entry_schema() -> dict[str, Any]:
    """The published schema of an entry's statement."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **EntryStatement.model_json_schema()}
