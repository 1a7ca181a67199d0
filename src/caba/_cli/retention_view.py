"""Drift, for a person to read."""

from typing import TYPE_CHECKING

from caba._cli.output import console, printable, table

if TYPE_CHECKING:
    from caba._workflow.findings import Drift

_CONTEXT_WIDTH = 26


def print_facts(facts: dict[str, str]) -> None:
    """Print labelled lines."""
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in facts.items():
        grid.add_row(label, printable(value))
    console().print(grid)


def drift_facts(drift: "Drift") -> dict[str, str]:
    """The lines that summarise a measurement."""
    quantiles = ", ".join(f"{name} {value:.3g}" for name, value in drift.quantiles.items())
    scored = f"{drift.anchors:,} anchors"
    if drift.positions != drift.anchors:
        scored = f"{drift.positions:,} positions in {scored}"
    return {
        "Worst KL": f"{drift.worst_kl:.4g} nats"
        + (f", at anchor {drift.worst_anchor}" if drift.worst else ""),
        "Mean KL": f"{drift.mean_kl:.3g} ({quantiles})",
        "Top choice": f"changed at {drift.flips:,} of {scored}",
    }


def _ending(text: str) -> str:
    return repr(text if len(text) <= _CONTEXT_WIDTH else "…" + text[1 - _CONTEXT_WIDTH :])


def print_worst(drift: "Drift", title: str) -> None:
    """Print the worst anchors, each with the choice whose probability moved most."""
    if not drift.worst_kl:
        return
    text = drift.worst[0].context is not None
    rows = table(
        "Anchor", "KL", *(("After the text", "Token") if text else ("Class",)), "Probability", numeric=("KL",)
    )
    for anchor in drift.worst:
        choice = (_ending(anchor.context or ""), repr(anchor.choice)) if text else (anchor.choice,)
        name = f"{anchor.id} ({anchor.tag})" if anchor.tag else anchor.id
        rows.add_row(
            *map(printable, (name, f"{anchor.kl:.3g}", *choice, f"{anchor.before:.1%} → {anchor.after:.1%}"))
        )
    console().print(f"\n{title}", style="bold")
    console().print(rows)
