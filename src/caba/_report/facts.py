"""The short statements of a report: how each key stands, and what the decision rests on."""

from collections import Counter
from dataclasses import dataclass, replace

from caba._report.story import Story
from caba._report.text import counted, nats
from caba._retention.rules import for_tag


@dataclass(frozen=True)
class Key:
    """How one key stands. None of it is users' text.

    Attributes:
        tone: "pass", "fail", "open" or "none".
    """

    name: str
    question: str
    tone: str
    status: str
    figure: str
    note: str


def keys_of(story: Story) -> list[Key]:
    """Retention and utility, or nothing before the first decision."""
    keys = [] if story.verdict == "none" else [_retention(story), _utility(story)]
    return [
        replace(key, tone="open", status="waived") if key.name.lower() in story.waived else key
        for key in keys
    ]


def _retention(story: Story) -> Key:
    key = Key("Retention", "how far did it drift?", "none", "not judged", "Not measured", "No gate ran.")
    if (gate := story.gate) is None:
        return key
    if (nearest := gate.nearest()) is None:
        return replace(key, tone="open", status="unchecked", note="There were no anchors.")
    measured, rule = gate.measurement, gate.contract.rule
    scored = counted(gate.anchors.count, "anchor")
    if gate.anchors.positions != gate.anchors.count:
        scored = f"{gate.anchors.positions:,} positions in {scored}"
    where = f"At step {gate.step:g}" if gate.step else "The whole candidate; no step passed"
    mended = "" if measured.fixed is None else f": {measured.fixed:,} fixed, {measured.broken:,} broken"
    changed = f"The top choice changed at {measured.flips:,} of {scored}{mended}."
    note = f"{where}. {changed}" if gate.contract.output == "categorical" else f"{where}, on {scored}."
    budget = "budget" if nearest.tag is None else "a tag's budget"
    if rule.concession:
        note += f" The worst {rule.label} is {nats(measured.worst_kl)}."
    return replace(
        key,
        tone="pass" if gate.step else "fail",
        status="pass" if gate.step else "fail",
        figure=f"{rule.heading} {nats(nearest.score)}, {budget} {nearest.budget:g}",
        note=note,
    )


def _utility(story: Story) -> Key:
    key = Key("Utility", "does it help?", "none", "not judged", story.no_utility, "No task was compared.")
    if (utility := story.utility) is None:
        return key
    statuses = Counter(claim.status for claim in utility.claims)
    tone = next((status for status in ("fail", "open") if statuses[status]), "pass")
    source = "caba ran the evaluation" if utility.produced_by == "caba" else "The user attested the results"
    crashed = f", of which {utility.failed_episodes:,} crashed or timed out" * bool(utility.failed_episodes)
    return replace(
        key,
        tone=tone,
        status=tone,
        figure=f"{statuses['pass']:,} of {counted(len(utility.claims), 'comparison')} passed",
        note=f"{source}: {counted(utility.episodes, 'score')}{crashed}.",
    )


def facts_of(story: Story) -> dict[str, str]:
    """What identifies the decision's inputs."""
    if (gate := story.gate) is None:
        return {}
    anchors, arithmetic = gate.anchors, gate.arithmetic
    facts = {role.capitalize(): f"{model.digest[:16]} ({model.name})" for role, model in gate.models if model}
    if shipped := facts.pop("Shipped", None):
        facts[f"Step {gate.step:g}"] = shipped.removesuffix(" (shipped)")
    earlier = "" if anchors.earlier_queries is None else f" and {anchors.earlier_queries:,} before"
    facts["Anchors"] = f"{anchors.digest[:16]}, queried at {counted(anchors.queries, 'step')} here{earlier}"
    contract = gate.contract
    budgets = "".join(f", budget {own:g}{for_tag(tag)}" for tag, own in contract.tag_budgets.items())
    facts["Contract"] = (
        f"{contract.name}, {contract.divergence}, temperature {contract.temperature:g}{budgets}"
    )
    steps = f"a list of {len(contract.entries):,}" if contract.entries else f"grid {contract.grid:g}"
    particulars = [f"{name.replace('_', ' ')} {value}" for name, value in gate.path_facts.items()]
    facts["Path"] = ", ".join([contract.path, "continuous" if contract.continuous else steps, *particulars])
    facts["Arithmetic"] = (
        f"{arithmetic.precision} on {arithmetic.device}, with {nats(arithmetic.allowance)} nats of the "
        f"budget set aside for rounding ({arithmetic.allowance_is})"
    )
    if story.utility:
        facts["Utility rule"] = story.utility.rule
    signer = story.entry.signer if story.entry else gate.signer
    facts["Signer"] = f"Ed25519 key {signer[:16]}" if signer else "none"
    return facts


def limits_of(story: Story) -> list[str]:
    """What the decision does not show."""
    limits = [*story.gate.limits] if story.gate else []
    if story.utility:
        limits.append(story.utility.guarantee)
    if not (story.gate or story.history):
        return [*limits, "A one-off comparison leaves no receipt, and this report is not signed."]
    return [*limits, "This report is not signed. caba verify checks the receipts behind it."]
