"""The values that a store's entries and its state share: contract, models, anchor groups, tasks, requests.

These are signed and kept for good. A field added later must default to None, which digests leave out.
"""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from caba._receipts.statement import ContractName, DivergenceName, GateRecord, Record, Sha256
from caba._retention.rules import Rule
from caba._retention.steps import Fact

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1, le=10**9)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
FileName = Annotated[str, Field(pattern=r"^[^/\\.:\x00][^/\\:\x00]*$")]
EvidenceKind = Literal["fresh", "benchmark", "sampled"]


class Part(Record):
    """A record whose validator is built on first use, since most commands need few of them."""

    model_config = ConfigDict(defer_build=True)

    def canonical(self) -> str:
        """Its JSON with sorted keys, no spaces and no nulls."""
        fields = self.model_dump(mode="json", exclude_none=True)
        return json.dumps(fields, sort_keys=True, separators=(",", ":"))

    def fingerprint(self) -> str:
        """SHA-256 of its canonical JSON."""
        return hashlib.sha256(self.canonical().encode()).hexdigest()


class RetentionTerms(Part):
    """What a step must satisfy."""

    budget: Amount
    reference_budget: Amount
    grid: Annotated[float, Field(gt=0, le=1)]
    min_step: Annotated[float, Field(ge=0, le=1)]
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    allow_empty_anchors: bool
    max_new_tokens: Positive
    max_rank: Positive | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    """The template itself, so that an edit of its file is an edit of the contract."""
    contract: ContractName | None = None
    """Null for worst-position."""
    divergence: DivergenceName | None = None
    violations: Count | None = None
    quantile: Annotated[float, Field(gt=0, le=1)] | None = None
    tag_budgets: dict[str, Amount] | None = None
    continuous: bool | None = None
    options: dict[str, Fact] | None = None
    """Further settings of some kinds of model, each a key of [retention] in `caba.toml`."""

    @property
    def rule(self) -> Rule:
        return Rule.of(self.contract, self.divergence, self.violations, self.quantile)

    def governs(self, gate: GateRecord) -> bool:
        """Whether a decision was made under these terms."""
        used = gate.contract
        usual = "euclidean" if used.output == "actions" else "forward-kl"
        return (
            (used.name, used.violations, used.quantile) == (self.rule.name, self.violations, self.quantile)
            and (used.divergence, used.temperature) == (self.divergence or usual, self.temperature)
            and (used.budget, used.tag_budgets) == (self.budget, self.tag_budgets or {})
            and all(reference.budget == self.reference_budget for reference in gate.references)
        )


class UtilityTerms(Part):
    """What evidence must show, where a task does not say otherwise."""

    required: bool
    delta: Annotated[float, Field(ge=1e-12, le=0.5)]
    margin: Annotated[float, Field(ge=0, lt=1)]
    min_gain: Amount
    items: Positive
    evidence: Literal["fresh", "benchmark"]


class AnchorTerms(Part):
    """Limits on the anchors held."""

    capacity: Positive | None = None


class StoreContract(Part):
    """`caba.toml` with its defaults filled in, less where the store is kept."""

    retention: RetentionTerms
    utility: UtilityTerms
    anchors: AnchorTerms


class HubModel(Part):
    """A pinned revision on the Hugging Face Hub."""

    repo: str
    commit: str


class StoredModel(Part):
    """A model whose files the store holds by content or, if it is on the hub, can fetch and check."""

    name: str
    kind: str
    digest: Sha256
    files: dict[FileName, Sha256]
    representation: str | None = None
    """Changes with whatever turns an input into features or tokens."""
    address: str | None = None
    """What an adapter on this model names as its base."""
    hub: HubModel | None = None
    base: "StoredModel | None" = None

    def artifacts(self) -> dict[str, str]:
        """Each stored file's digest, with its name."""
        own = {} if self.hub else {digest: name for name, digest in self.files.items()}
        return own | (self.base.artifacts() if self.base else {})


class Version(Part):
    """A model that has served."""

    number: Count
    parent: Count | None = None
    model: StoredModel
    lineage: Count
    """The first version with this backbone, tokenizer and template."""


class Group(Part):
    """Anchors that were added together. An anchor's full id is `group/id`."""

    file: Sha256
    suffix: Annotated[str, Field(pattern=r"^\.[a-z]+$")]
    count: Count
    offered: Count
    """How many it has ever held, before selection and removal."""
    tags: dict[str, int]
    reference: Count | None = None
    """The version that drift is bounded from. Null while the group waits for its own batch's update."""
    repinned: dict[str, int]
    """Tags whose anchors have a later reference, after an intended change."""
    quarantined: list[str]
    pinned: list[str]
    lineage: Count
    queries: Count
    """Steps that decisions have tried on it."""
    curated: bool
    """Whether anchors were dropped other than at random."""


class Task(Part):
    """How a task is scored and protected. A null setting follows the contract."""

    reference: Count | None = None
    """The version that it is compared with. Null until it is protected."""
    retired: bool = False
    evidence: EvidenceKind | None = None
    items: Positive | None = None
    pool: Positive | None = None
    """The size of the benchmark that a sampled task draws from."""
    benchmark: Sha256 | None = None
    """Identifies a benchmark's items, from its first use."""
    margin: Amount | None = None
    min_gain: Amount | None = None
    score_range: tuple[float, float] | None = None
    clip: float | None = None
    lower_is_better: bool | None = None
    metric: str | None = None
    cluster: str | None = None
    slice_by: str | None = None

    def resolved(self, terms: UtilityTerms) -> "Task":
        """With the contract's settings where it has none."""
        # The contract's figures are for scores from 0 to 1, and mean nothing in other units.
        unit = self.clip is None and self.score_range in (None, (0.0, 1.0))
        defaults = {
            "evidence": terms.evidence,
            "margin": terms.margin if unit else None,
            "min_gain": terms.min_gain if unit else 0.0,
        }
        return self.model_copy(
            update={key: value for key, value in defaults.items() if getattr(self, key) is None}
        )


class Demand(Part):
    """One comparison that a candidate must pass."""

    task: str
    role: Literal["new", "protected"]
    comparator: Count
    comparator_digest: Sha256
    threshold: float
    """The least mean difference allowed, in the score's units."""
    evidence: EvidenceKind
    items: Positive | None = None
    """Null in a live evaluation, which stops when it has decided."""
    settings: Task


class Account(Part):
    """The attempts at the utility key."""

    attempts: Count
    unaccepted: Count


class Request(Part):
    """What an attempt's evidence must be, fixed before any of it is seen."""

    attempt: Positive
    method: Literal["results", "examples", "live"]
    staged_digest: Sha256
    demands: list[Demand]
    account: Account
    """As it stood before this attempt."""
    delta: float
    accept_level: float
    promote_level: float
    seed: Count
    """Drawn when the attempt was recorded. It fixes live episodes and the draws from a sampled benchmark."""
