"""Drift, for a person to read."""

from dataclasses import replace
from typing import TYPE_CHECKING

from caba._cli.output import console, printable, table
from caba._retention.rules import Rule

if TYPE_CHECKING:
    from caba._workflow.findings import Drift

_CONTEXT_WIDTH = 26
_TAGS_SHOWN = 8


def print_facts(facts: dict[str, str]) -> None:
    """Print labelled lines."""
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in facts.items():
        grid.add_row(printable(label), printable(value))
    console().print(grid)


def drift_facts(drift: "Drift", rule: Rule | None = None) -> dict[str, str]:
    """The lines that summarise a measurement and, given its contract, the figures of that."""
    words = Rule(divergence=drift.divergence)
    quantiles = ", ".join(f"{name} {value:.3g}" for name, value in drift.quantiles.items())
    scored = f"{drift.anchors:,} anchors"
    if drift.positions != drift.anchors:
        scored = f"{drift.positions:,} positions in {scored}"
    facts = {
        f"Worst {words.label}": f"{drift.worst_kl:.4g}{words.unit}"
        + (f", at anchor {drift.worst_anchor}" if drift.worst else ""),
        f"Mean {words.label}": f"{drift.mean_kl:.3g} ({quantiles})",
    }
    if drift.output == "categorical":
        mended = "" if drift.fixed is None else f": {drift.fixed:,} fixed, {drift.broken:,} broken"
        facts["Top choice"] = f"changed at {drift.flips:,} of {scored}{mended}"
    else:
        facts["Scored"] = scored
    if rule and rule.name != words.name:
        rule = replace(rule, divergence=drift.divergence)
        facts["Contract"] = f"{rule.name}: the {rule.figure} is {drift.score:.4g}{rule.budget_unit}"
    if rule and drift.tag_scores:
        worst = sorted(drift.tag_scores.items(), key=lambda item: -item[1])
        rest = f" and {len(worst) - _TAGS_SHOWN:,} more" * (len(worst) > _TAGS_SHOWN)
        facts["By tag"] = ", ".join(f"{tag} {score:.3g}" for tag, score in worst[:_TAGS_SHOWN]) + rest
    return facts


def _ending(text: str) -> str:
    return repr(text if len(text) <= _CONTEXT_WIDTH else "…" + text[1 - _CONTEXT_WIDTH :])


def print_worst(drift: "Drift", title: str) -> None:
    """Print the worst anchors, each with the choice whose probability moved most."""
    if not drift.worst_kl:
        return
    text = drift.worst[0].context is not None
    label, likelihoods = Rule(divergence=drift.divergence).label, drift.output == "categorical"
    moved = (
        ("Class", "Probability")
        if likelihoods
        else ("Action", "Mean" if drift.output == "gaussian" else "Value")
    )
    label = label[0].upper() + label[1:]
    rows = table(
        "Anchor", label, *(("After the text", "Token", "Probability") if text else moved), numeric=(label,)
    )
    shape = ".1%" if likelihoods else ".4g"
    for anchor in drift.worst:
        choice = (_ending(anchor.context or ""), repr(anchor.choice)) if text else (anchor.choice,)
        name = f"{anchor.id} ({anchor.tag})" if anchor.tag else anchor.id
        change = f"{anchor.before:{shape}} → {anchor.after:{shape}}"
        rows.add_row(*map(printable, (name, f"{anchor.kl:.3g}", *choice, change)))
    console().print(f"\n{title}", style="bold")
    console().print(rows)
