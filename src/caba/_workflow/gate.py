"""`caba.gate`: keep the largest part of an update that fits the budget."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from caba._display import card
from caba._errors import InputError
from caba._models.update import Settings, Update
from caba._progress import Progress, silent
from caba._retention.contracts import Standing
from caba._retention.rules import Rule
from caba._retention.steps import Fact
from caba._workflow.findings import Drift, worst_rows
from caba._workflow.gate_reason import reason
from caba._workflow.retention import Decision, decide
from caba._workflow.shards import open_shared
from caba._workflow.terms import Terms


@dataclass(frozen=True)
class Witness:
    """One anchor's divergence at one step, and the contract's figure there.

    Attributes:
        score: The figure: exact in a trace, and otherwise the least that it can be.
        tag: The tag whose own budget the figure is held to, if any.
        fits: Whether it is within that budget.
    """

    step: float
    anchor: str
    kl: float
    score: float
    tag: str | None
    fits: bool


@dataclass(frozen=True)
class GateResult:
    """A verdict of the retention key, true only on an accept.

    The fields named for KL hold whichever divergence was chosen: by default forward KL, in nats.

    Attributes:
        verdict: "accept" if some part of the update may ship.
        reason: The verdict in plain words, with what to do next.
        step: The share of the update kept; 0 after a rejection.
        worst_kl: The worst KL at that step or, after a rejection, of the whole candidate.
        worst_anchor: The id of the anchor that has it.
        score: The contract's figure there, which the budget bounds. By default it is `worst_kl`.
        budget: The budget.
        contract: The contract's name.
        divergence: The divergence's name.
        path: The name of the path between the models.
        entry: The entry kept, if the path is a list.
        path_facts: What else the path says about that step.
        allowance: The part of the budget set aside for rounding error.
        seconds: The work after the models were loaded.
        candidate_kl: The worst KL found at step 1.
        candidate_kl_exact: False if that is only a lower bound, because one anchor sufficed to refute step 1.
        drift: The whole measurement behind `worst_kl`.
        witnesses: For each larger step, an anchor that refutes it.
        trace: Each step's worst anchor, if asked for.
    """

    verdict: Literal["accept", "reject"]
    reason: str
    step: float
    worst_kl: float
    worst_anchor: str | None
    score: float
    budget: float
    contract: str
    divergence: str
    entry: str | None
    path_facts: dict[str, Fact]
    allowance: float
    seconds: float
    candidate_kl: float
    candidate_kl_exact: bool
    drift: Drift = field(repr=False)
    witnesses: tuple[Witness, ...] = field(repr=False)
    trace: tuple[Witness, ...] | None = field(repr=False)
    _evidence: tuple[Decision, Update, Terms] = field(repr=False, compare=False)
    _created: datetime = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        # Otherwise `if caba.gate(...)` would ship every candidate.
        return self.verdict == "accept"

    def _repr_html_(self) -> str:
        facts = {"Step": self.step, "Entry": self.entry, "Path": self.path, "Contract": self.contract}
        figures = {"Figure" if self.step else "Whole candidate": self.score, "Budget": self.budget}
        return card(self.verdict, self.reason, facts | figures, worst_rows(self.drift))

    @cached_property
    def path(self) -> str:
        return self._evidence[1].provenance().path

    @cached_property
    def model(self) -> Any:
        """What may ship, as its own library's object, or None after a rejection."""
        policy = self._evidence[0].policy
        return policy and policy.model()

    @cached_property
    def receipt(self) -> dict[str, Any]:
        """The receipt's in-toto statement, as JSON data."""
        with tempfile.TemporaryDirectory() as scratch:
            self.save(Path(scratch, "out"))
        return self.receipt

    def save(self, out: str | os.PathLike[str], *, key: str | os.PathLike[str] | None = None) -> None:
        """Write the model, if there is one, and `receipt.json` to a folder; sign with a PEM key if given.

        Raises:
            InputError: The folder holds something else or cannot be written, or the key cannot be used.
        """
        self._write(Path(out), _signing_key(key))

    def report(self, out: str | os.PathLike[str] | None = None, **options: Any) -> str:
        """The decision as a page, Markdown or JUnit XML, written to `out` if given. See `caba report`."""
        from caba._workflow.gate_report import result_report

        return result_report(self.receipt, self.drift, out, **options)

    def _write(self, out: Path, key: Any) -> None:
        from caba._workflow.gate_output import write_output

        self.__dict__["receipt"] = write_output(out, *self._evidence, created=self._created, key=key)


def gate(
    current: Any,
    candidate: Any,
    anchors: Any,
    *,
    budget: float = 0.05,
    contract: str | None = None,
    divergence: str | None = None,
    violations: int | None = None,
    quantile: float | None = None,
    tag_budgets: Mapping[str, float] | None = None,
    grid: float = 0.05,
    continuous: bool = False,
    min_step: float = 0.0,
    trace: bool = False,
    out: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
    temperature: float = 1.0,
    allow_empty_anchors: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> GateResult:
    """Keep the largest step toward the candidate at which every anchor's KL fits the budget.

    This is one update's retention key. It does not show that the update helps, and does not bound drift
    over several updates. The caller's models are left as they were.

    Args:
        current: The model in service, of any kind in docs/models.md: an object, a path or a hub name.
        candidate: The updated model, of the same kind, or an adapter on the current one. Or a list of
            candidates, most preferred first.
        anchors: Held-out inputs: a file, an array, a data frame or a list of records.
        budget: The most forward KL, in nats, at any scored position; or the most that another contract's
            figure may be.
        contract: "worst-position" (the default), "anchor-mean", "anchor-sum", "violations", "quantile",
            "mean", "exact-match", "bits" or "free-corrections". See docs/contracts.md.
        divergence: "forward-kl" (the default), "reverse-kl", "symmetric-kl", "jensen-shannon" or
            "total-variation". For executed actions, "euclidean" (the default) or "chebyshev".
        violations: Let this many anchors be over budget.
        quantile: Require only this share of the anchors to be within it.
        tag_budgets: Tags whose anchors are judged apart, each with a budget of its own.
        grid: The spacing of the steps that are tried.
        continuous: Find the step to a millionth, on a path that is proved monotone.
        min_step: Reject sooner than keep a smaller step.
        trace: Measure every anchor at every step. The answer is the same.
        out: A folder for the model and `receipt.json`.
        key: A PEM file with an Ed25519 private key, to sign that receipt.
        temperature: The temperature that the model is served at.
        allow_empty_anchors: Let an update pass unchecked if there are no anchors.
        progress: Called with a stage's name, the anchors done and their total.
        options: Settings of some kinds of model, such as `device`, `max_rank`, `tokenizer`, `chat_template`
            and `trust_pickle`. They are the flags that `caba gate --help` lists, with underscores.

    Raises:
        InputError: A model, the anchors, the folder, the key or a setting cannot be used.

    Example:
        >>> import caba
        >>> current, candidate = caba.Head([[1.0], [0.0]], [0.0, 0.0]), caba.Head([[2.0], [0.0]], [0.0, 0.0])
        >>> result = caba.gate(current, candidate, [[0.5], [1.0]], budget=0.05)
        >>> result.verdict, result.step, result.model.weight.tolist()
        ('accept', 0.75, [[1.75], [0.0]])
    """
    rule = Rule.of(contract, divergence, violations, quantile)
    budgets = {str(tag): own for tag, own in (tag_budgets or {}).items()}
    terms = Terms(budget, grid, min_step, temperature, allow_empty_anchors, trace, rule, budgets, continuous)
    settings = Settings.of(options, progress, gating=True)
    if key is not None and out is None:
        raise InputError(
            "A key signs the receipt that is written: give `out` too, or use result.save(out, key=...)."
        )
    signing_key = _signing_key(key)
    _check_folder(out, None)
    update = open_shared(current, candidate, anchors, settings, allow_empty=allow_empty_anchors)
    _check_folder(out, update)
    if budgets and len(update.anchors):
        terms.require_tags(set(map(update.anchors.tag, range(len(update.anchors)))))
    result = gate_result(decide(update, terms, progress), update, terms)
    if out is not None:
        result._write(Path(out), signing_key)
    return result


# Receipts load pydantic and cryptography, which a caller who only wants the verdict never waits for.
def _signing_key(key: str | os.PathLike[str] | None) -> Any:
    if key is None:
        return None
    from caba._receipts.signing import SigningKey

    return SigningKey(key)


def _check_folder(out: str | os.PathLike[str] | None, update: Update | None) -> None:
    if out is not None:
        from caba._workflow.gate_output import require_replaceable

        require_replaceable(Path(out), update.provenance() if update else None)


def gate_result(decision: Decision, update: Update, terms: Terms) -> GateResult:
    """A decision in the user's terms."""
    outcome, drift = decision.outcome, decision.drift

    def named(found: dict[float, Standing]) -> tuple[Witness, ...]:
        return tuple(
            Witness(step, update.anchors.id(each.anchor), each.kl, each.score, each.limit.tag, each.fits)
            for step, each in found.items()
        )

    at_one = decision.curve.get(1.0) or outcome.witnesses.get(1.0)
    shows_whole = outcome.step in {0, 1}
    return GateResult(
        verdict="accept" if outcome.step else "reject",
        reason=reason(decision, update, terms),
        step=outcome.step,
        worst_kl=drift.worst_kl,
        worst_anchor=drift.worst_anchor,
        score=drift.score,
        budget=terms.budget,
        contract=drift.contract,
        divergence=drift.divergence,
        entry=update.steps.entry(outcome.step),
        path_facts=dict(update.steps.facts(outcome.step or 1.0)),
        allowance=decision.allowance,
        seconds=drift.seconds,
        candidate_kl=drift.worst_kl if shows_whole else at_one.kl if at_one else 0.0,
        candidate_kl_exact=shows_whole or terms.trace,
        drift=drift,
        witnesses=named(outcome.witnesses),
        trace=named(decision.curve) if terms.trace else None,
        _evidence=(decision, update, terms),
        _created=datetime.now(UTC),
    )
