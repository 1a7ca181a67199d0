"""`caba.bounds`: what holds beyond the anchors, for one update."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from caba._anchors.sets import content_digests
from caba._errors import InputError, some
from caba._files.manifest import RECEIPT_NAME
from caba._models.kinds import kind_of, open_update
from caba._models.update import Settings, Update
from caba._progress import Progress, silent
from caba._receipts.statement import GATE_PREDICATE, GateRecord
from caba._workflow.bounds import shares
from caba._workflow.bounds.pair import NoCertificateError, Pair
from caba._workflow.bounds.premises import Premises
from caba._workflow.bounds.results import Bound, Bounds
from caba._workflow.bounds.uniform import horizon_bound, no_certificate, uniform_bounds
from caba._workflow.gate import GateResult
from caba._workflow.terms import Terms


def bounds(
    current: Any,
    shipped: Any,
    anchors: Any,
    *,
    fresh_anchors: bool = False,
    sample: Any = None,
    box: tuple[Any, Any] | None = None,
    radius: float | None = None,
    coverage: float | None = None,
    density: float = 1.0,
    horizon: int = 1,
    delta: float = 0.05,
    budget: float | None = None,
    temperature: float | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Bounds:
    """Say what holds beyond the anchors. Each bound comes with its assumptions, or with why there is none.

    Args:
        current: The model in service, as `caba.gate` takes it.
        shipped: A gate's result or output folder, whose receipt gives the contract; or any other model.
        anchors: Those that the gate used.
        fresh_anchors: They were drawn at random from the inputs in service, and used in no other decision.
        sample: Unused inputs, drawn at random, on which to count those over budget. Use it once.
        box: The low and the high end of every input: two numbers, or two lists with one for each feature.
        radius: Instead, the largest Euclidean norm of any input.
        coverage: The furthest that any input is from an anchor, if you can justify less than caba proves.
        density: The least density of anchors in the domain, as a share of the uniform one.
        horizon: The decisions in an episode.
        delta: The chance that a sampled bound is wrong.
        budget: What counts as over budget, for a model with no receipt. By default 0.05.
        temperature: The serving temperature, likewise. By default 1.
        progress: Called with a stage's name, the inputs done and their total.
        options: Settings of some kinds of model, as in `caba.drift`.

    Raises:
        InputError: A model, the anchors, the sample or a setting cannot be used.
        VerificationError: The folder is not what its receipt shipped.

    Example:
        >>> import caba
        >>> current, candidate = caba.Head([[1.0], [0.0]], [0.0, 0.0]), caba.Head([[2.0], [0.0]], [0.0, 0.0])
        >>> anchors = [[x / 100] for x in range(101)]
        >>> found = caba.bounds(current, caba.gate(current, candidate, anchors), anchors, box=(0, 1))
        >>> found["coverage"].basis, round(found.uniform_kl, 3)
        ('proved', 0.054)
    """
    premises = Premises(
        box=box, radius=radius, coverage=coverage, density=density, horizon=horizon, delta=delta
    )
    settings = Settings.of(options, progress, gating=False)
    model, gate = _with_receipt(shipped)
    if gate and (budget, temperature) != (None, None):
        raise InputError("The gate's receipt fixes the budget and the temperature. Leave them out.")
    terms = (
        shares.terms_for_one_input(gate.contract)
        if gate
        else Terms(
            0.05 if budget is None else budget, temperature=1.0 if temperature is None else temperature
        )
    )
    update = open_update(current, model, anchors, settings, allow_empty=False)
    if gate and update.provenance().current.files != gate.models.current.files:
        raise InputError(f"The receipt is for an update of {gate.models.current.name}. Give that very model.")
    if gate and update.anchors.digest != gate.anchors.digest:
        raise InputError(f"{update.anchors.source}: these are not the anchors in the receipt. Give those.")
    if sample is not None:
        inputs = unused_sample(kind_of(model).read_anchors(sample), update.anchors)
        over = shares.count_over(
            open_update(current, model, inputs, settings, allow_empty=False), terms, progress
        )
        share = shares.share_from_sample(over, len(inputs), delta)
    elif gate is None:
        share = shares.not_estimated("no gate's receipt says how the anchors were used")
    elif fresh_anchors:
        share = shares.share_from_anchors(gate, gate.anchors.count, delta)
    else:
        share = shares.not_estimated("reused or curated anchors void it, and --fresh-anchors is not given")
    uniform = certificates(lambda: update, premises, terms, gate)
    return Bounds(
        (
            shares.with_budget(share, terms),
            *uniform,
            shares.grid_resolution(gate),
            horizon_bound(uniform, premises),
        )
    )


def certificates(
    opened: Callable[[], Update], premises: Premises, terms: Terms, gate: GateRecord | None
) -> tuple[Bound, Bound, Bound]:
    """The bounds at every input, or why there are none."""
    try:
        return uniform_bounds(Pair.of(opened(), terms.temperature), premises, terms.budget)
    except NoCertificateError as error:
        return no_certificate(str(error), gate)


def unused_sample(sample: Any, anchors: Any) -> Any:
    """The sample, once it is known to share nothing with the anchors.

    Raises:
        InputError: It is empty or quantised, or an input in it is an anchor.
    """
    if not len(sample) or getattr(sample, "eta", None) is not None:
        raise InputError(f"{sample.source}: a sample needs some inputs, as they are served.")
    held = set(content_digests(anchors))
    if shared := [sample.id(n) for n, digest in enumerate(content_digests(sample)) if digest in held]:
        raise InputError(
            f"{sample.source}: {len(shared):,} of these inputs are anchors: {some(shared)}. The step was "
            "chosen to suit those. Draw a new sample."
        )
    return sample


def _with_receipt(shipped: Any) -> tuple[Any, GateRecord | None]:
    if isinstance(shipped, GateResult):
        model, statement = shipped.model, shipped.receipt
    elif isinstance(shipped, str | os.PathLike) and Path(shipped, RECEIPT_NAME).is_file():
        from caba._workflow.verify import verify

        model, statement = shipped, verify(shipped).receipt
    else:
        return shipped, None
    if statement["predicateType"] != GATE_PREDICATE:
        raise InputError(f"{shipped}: this was exported from a store. Run caba bounds there, with no models.")
    gate = GateRecord.model_validate(statement["predicate"])
    if not gate.step:
        raise InputError(
            "That gate rejected its candidate, so nothing shipped and there is nothing to bound."
        )
    return model, gate
