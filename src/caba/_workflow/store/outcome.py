"""A store's decision, as its caller sees it."""

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from caba._display import card, comparison_rows
from caba._receipts.entries import Admission, Proposal, UtilityRecord
from caba._receipts.statement import BudgetRecord, ContractRecord, Finding, ReferenceRecord
from caba._workflow.store.request_document import request_document

if TYPE_CHECKING:
    from caba._workflow.findings import Drift


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What `propose` or `admit` decided. It is true only if a version shipped.

    Attributes:
        verdict: "staged" if the retention key passed and evidence is awaited.
        reason: The verdict in plain words, with what to do next.
        entry: The number of its receipt.
        version: The version that now serves.
        step: The share of the update that the retention key passed; 0 if it rejected.
        worst_kl: The worst KL from the serving model at that step, or of the whole of a rejected candidate.
        contract: What the step had to satisfy.
        budgets: Each budget, with the contract's figure on the anchors that it covers.
        references: Drift from each pinned reference.
        request: The evidence to bring to `admit`.
        utility: The comparisons, once they are judged.
        seconds: The gate's work after the models were loaded.
        drift: The worst anchors, with their tokens.
    """

    verdict: Literal["accept", "reject", "defer", "staged"]
    reason: str
    entry: int
    version: int
    step: float
    worst_kl: float
    worst_anchor: str | None
    budget: float
    seconds: float = 0.0
    proposed_before: int = 0
    contract: ContractRecord = field(repr=False)
    budgets: tuple[BudgetRecord, ...] = field(repr=False)
    references: tuple[ReferenceRecord, ...] = field(repr=False)
    trace: tuple[Finding, ...] | None = field(repr=False)
    request: dict[str, Any] | None = field(repr=False)
    utility: UtilityRecord | None = field(repr=False)
    notes: tuple[str, ...] = ()
    drift: "Drift | None" = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return self.verdict == "accept"

    def _repr_html_(self) -> str:
        from caba._workflow.findings import worst_rows

        facts = {"Step": self.step, "Serving": f"v{self.version}", "Entry": self.entry}
        budgets = [
            {"Drift from": b.reference or "serving", "Tag": b.tag, "Figure": b.score, "Budget": b.budget}
            for b in self.budgets
        ]
        claims = comparison_rows(
            [claim.model_dump() for claim in self.utility.claims] if self.utility else []
        )
        text = " ".join([self.reason, *self.notes])
        return card(self.verdict, text, facts, claims, budgets, worst_rows(self.drift))

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values."""
        return vars(self) | {
            "contract": self.contract.model_dump(),
            "budgets": [budget.model_dump() for budget in self.budgets],
            "references": [reference.model_dump() for reference in self.references],
            "trace": self.trace and [point.model_dump() for point in self.trace],
            "utility": self.utility and self.utility.model_dump(),
            "drift": self.drift and asdict(self.drift),
        }

    def blinded(self) -> "Outcome":
        """Without anything that singles out an anchor."""
        references = tuple(r.model_copy(update={"worst_anchor": None}) for r in self.references)
        return replace(self, worst_anchor=None, references=references, trace=None, drift=None)


def outcome_of(change: Proposal | Admission, number: int, serving: int) -> Outcome:
    """The decision in entry `number`."""
    gate, proposal = change.gate, isinstance(change, Proposal)
    return Outcome(
        verdict=change.verdict,
        reason=change.reason,
        entry=number,
        version=serving,
        step=gate.step,
        worst_kl=gate.measurement.worst_kl,
        worst_anchor=gate.measurement.worst_anchor,
        budget=gate.contract.budget,
        proposed_before=change.proposed_before if isinstance(change, Proposal) else 0,
        contract=gate.contract,
        budgets=tuple(gate.budgets),
        references=tuple(gate.references),
        trace=tuple(gate.trace) if gate.trace else None,
        request=request_document(change.request) if proposal and change.request else None,
        utility=change.utility if isinstance(change, Admission) else None,
    )
