"""The receipt's format: an in-toto Statement v1 about the files that a decision shipped.

It holds ids and hashes, never anchor content. Unknown fields are refused, since one of them could have
turned the verdict. Infinity and NaN are written as the strings "Infinity" and "NaN". Fields
named for KL hold the divergence that the contract names.
"""

import hashlib
import json
from typing import Annotated, Any, Final, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, WithJsonSchema

from caba._retention.grid import FINEST_GRID
from caba._retention.rules import CONTRACTS, DIVERGENCES, Rule
from caba._retention.steps import Fact, Steps

FORMAT_VERSION: Final = 1
STATEMENT_TYPE: Final = "https://in-toto.io/Statement/v1"
GATE_PREDICATE: Final = "urn:caba:gate"

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Nats = Annotated[float, WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["Infinity", "NaN"]}]})]
Budget = Annotated[float, Field(ge=0, allow_inf_nan=False)]
ContractName = Annotated[str, Field(pattern=f"^({'|'.join(CONTRACTS)})$")]
DivergenceName = Annotated[str, Field(pattern=f"^({'|'.join(DIVERGENCES)})$")]
Step = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    """A strict, immutable part of a receipt."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        extra="forbid",
        ser_json_inf_nan="strings",
        serialize_by_alias=True,
        validate_by_name=True,
        use_attribute_docstrings=True,
    )

    def digest_of_json(self) -> str:
        """SHA-256 of its JSON with sorted keys and no spaces."""
        canonical = json.dumps(json.loads(self.model_dump_json()), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(canonical.encode()).hexdigest()


class ModelRecord(Record):
    """A model, identified by its files."""

    name: str
    digest: Sha256
    """SHA-256 of the lines `<sha256>  <name>`, sorted by name."""
    files: dict[str, Sha256]


class Models(Record):
    """The models that a decision was about."""

    current: ModelRecord
    candidate: ModelRecord
    base: ModelRecord | None
    """The checkpoint under the adapters."""
    shipped: ModelRecord | None
    """Null after a rejection."""


class ContractRecord(Record):
    """What a step had to satisfy, and which steps were on offer."""

    name: ContractName
    violations: Annotated[int, Field(ge=0)] | None
    quantile: Annotated[float, Field(gt=0, le=1)] | None
    output: Annotated[str, Field(pattern="^(categorical|gaussian|actions)$")]
    divergence: DivergenceName
    """forward-kl is KL(current ‖ shipped), and symmetric-kl the sum of both directions."""
    budget: Budget
    tag_budgets: dict[str, Budget]
    """Tags whose anchors are judged apart from the rest."""
    temperature: Annotated[float, Field(gt=0)]
    path: Annotated[str, Field(min_length=1)]
    entries: Annotated[list[str], Field(min_length=1)] | None
    """A finite path, most preferred first. Of n, the one at index k is step (n − k)/n."""
    grid: Annotated[float, Field(ge=FINEST_GRID, le=1)] | None
    """Null for a finite path."""
    continuous: bool
    """Whether millionths were on offer between the grid's steps."""
    monotone: bool
    """Whether the figure is proved to grow with the step, before rounding."""
    min_step: Step
    max_rank: int | None
    allow_empty_anchors: bool

    def steps(self) -> list[float]:
        """The grid's or the list's steps, largest first."""
        return Steps(tuple(self.entries or ())).offered(grid=self.grid or 1, min_step=self.min_step)

    @property
    def rule(self) -> Rule:
        return Rule(self.name, self.divergence, self.violations, self.quantile)


class AnchorSet(Record):
    """The anchors, without their content."""

    digest: Sha256
    count: int
    positions: int
    """Scored positions over all anchors."""
    labels_digest: Sha256 | None
    """Covers each position's label, if the contract reads them."""
    tags_digest: Sha256 | None
    """Covers each anchor's tag, if some have their own budget."""
    tokens_digest: Sha256 | None
    """Covers the token ids and scored positions, and so the tokenizer, the template and generated replies."""
    generated_replies: dict[str, int]
    """For each model that wrote replies to bare prompts, by digest, how many."""
    eta: Budget | None
    """The furthest that quantising moved an anchor; null if none was quantised."""
    searches: Annotated[int, Field(ge=1)]
    """How often the steps were searched: again after a shortcut failed its check, or after distilling."""
    queries: int
    """Steps that this decision tried on the set."""
    earlier_queries: int | None
    """Steps that earlier decisions tried on it; null where no history is kept."""


class Finding(Record):
    """One scored position at one step, and the contract's figure there."""

    step: Step
    anchor: str
    position: int
    """Counted from 0 among the anchor's scored positions."""
    kl: Nats
    score: Nats
    """Exact in a trace. In a witness, the least that it can be."""
    reference: str | None = None
    """The reference that it is measured from; null for the current model."""
    tag: str | None = None
    """The tag whose own budget the figure is held to."""


class BudgetRecord(Record):
    """One budget, and the contract's figure on the anchors that it covers, at the step measured."""

    reference: str | None
    tag: str | None
    anchors: Annotated[int, Field(ge=1)]
    budget: Budget
    allowance: Nats
    score: Nats
    over: int | None
    """Anchors that are over it. Null for a reference, and where the budget is not on a divergence."""

    def admits(self, score: float) -> bool:
        return self.allowance >= 0 and score + self.allowance <= self.budget


class ReferenceRecord(Record):
    """Drift from a pinned older model, on its own anchors, at the step measured."""

    name: str
    digest: Sha256
    anchors: int
    budget: float
    allowance: Nats
    worst_kl: Nats
    worst_anchor: str | None


class Measurement(Record):
    """All anchors at the step kept or, after a rejection, at step 1."""

    step: Step
    worst_kl: Nats
    worst_anchor: str | None
    mean_kl: Nats
    flips: int
    fixed: int | None
    """Labelled positions whose top choice became right; null without labels."""
    broken: int | None
    scores_digest: Sha256
    """SHA-256 of every position's KL as little-endian float64, in the anchors' order."""


class ArithmeticRecord(Record):
    """How the divergences were computed. A step passes only if its figure plus the allowance fits."""

    precision: Literal["float32", "float64"]
    device: str
    allowance: Nats
    allowance_is: Literal["proved", "measured"]


class GateRecord(Record):
    """One decision of the retention key."""

    format_version: Literal[1]
    created: AwareDatetime
    verdict: Literal["accept", "reject"]
    step: Step
    step_means: str | None
    """What the step kept stands for, where it is not a share of the update."""
    path_facts: dict[str, Fact]
    """What the path says about the step measured, such as the threshold that it stands for."""
    models: Models
    contract: ContractRecord
    contract_digest: Sha256
    anchors: AnchorSet
    measurement: Measurement
    budgets: list[BudgetRecord]
    """An accept fits every one."""
    references: list[ReferenceRecord]
    witnesses: list[Finding]
    """For each step above the one kept, what refutes it."""
    unchanged_steps: list[Step]
    """Steps above the one kept that change no weight, and so need no witness."""
    trace: list[Finding] | None
    """The worst position at every step, if it was asked for."""
    arithmetic: ArithmeticRecord
    libraries: dict[str, str]
    limits: list[str]
    """What the receipt does not show."""
    signer: str | None
    """The signer's Ed25519 public key in hex. It proves integrity, not identity."""

    def nearest(self, reference: str | None = None) -> BudgetRecord | None:
        """Of the budgets on drift from one model, that which is furthest exceeded or nearest to it."""
        own = [each for each in self.budgets if each.reference == reference]
        return max(own, key=lambda each: (each.score != each.score, each.score - each.budget), default=None)


class Digests(Record):
    """An in-toto digest set."""

    sha256: Sha256


class Subject(Record):
    """A shipped file or, after a rejection, the candidate."""

    name: str
    digest: Digests


class Statement(Record):
    """A caba receipt."""

    type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    subject: Annotated[list[Subject], Field(min_length=1)]
    predicate_type: Literal["urn:caba:gate"] = Field(alias="predicateType")
    predicate: GateRecord


def subjects_of(record: GateRecord) -> list[Subject]:
    """What a statement about this decision must name."""
    shipped = record.models.shipped
    files = shipped.files if shipped else {"candidate": record.models.candidate.digest}
    return [Subject(name=name, digest=Digests(sha256=digest)) for name, digest in files.items()]


def statement_bytes(record: GateRecord) -> bytes:
    """The statement as it is stored, or signed."""
    statement = Statement(
        _type=STATEMENT_TYPE, subject=subjects_of(record), predicateType=GATE_PREDICATE, predicate=record
    )
    return statement.model_dump_json(indent=2).encode() + b"\n"


def json_schema() -> dict[str, Any]:
    """The published schema of a statement."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Statement.model_json_schema()}
