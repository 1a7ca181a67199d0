"""`caba anchors split`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caba._cli.output import console, print_json, printable
from caba._cli.retention_view import print_facts
from caba._cli.store_options import open_store, writing

if TYPE_CHECKING:
    from caba._anchors.splitting import Split


@click.command("split", short_help="Set anchors aside from a batch, before training on it.")
@click.argument("data", metavar="FILE", type=click.Path(path_type=Path))
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="A new folder for the parts."
)
@click.option("--fraction", type=float, metavar="X", help="The share of rows to hold out.  [default: 0.1]")
@click.option("--count", type=int, metavar="N", help="The number of rows to hold out instead.")
@click.option(
    "--by",
    type=click.Choice(["row", "group", "episode", "block"]),
    help="What stays together.  [default: row]",
)
@click.option("--field", metavar="NAME", help="The column, array or key that holds the group or episode.")
@click.option("--block-size", type=int, metavar="N", help="The consecutive rows in a block.")
@click.option("--gap", default=0, metavar="N", help="Rows beside an anchor to keep out of training too.")
@click.option("--seed", default=0, metavar="N", help="The same seed and content give the same split.")
@click.option(
    "--add", is_flag=True, help="Add the anchors to the store. They protect after this batch's update."
)
@writing
def command(add: bool, root: str | None, key: str | None, as_json: bool, **arguments: Any) -> None:
    """Divide FILE into DIR/train and DIR/anchors, in its own format and with every field as it was.

    Duplicates, and text with the same prompt, always land on one side. This needs no store.
    """
    from caba._anchors.splitting import split

    store = open_store(root, key) if add else None
    result = split(**arguments)
    if store:
        from caba._workflow.store.anchor_sets import serving_kind

        numbers_only = serving_kind(store.state()).takes_features
        store.add_anchors(result.gate_anchors if numbers_only else result.anchors, after_update=True)
    if as_json:
        sizes = {name: len(rows) for name, rows in vars(result).items() if name.endswith("_rows")}
        print_json(vars(result) | sizes | {"added": add})
    else:
        _show(result, added=add)


def _show(result: "Split", *, added: bool) -> None:
    total = len(result.train_rows) + len(result.anchor_rows) + len(result.gap_rows)
    parts = {
        "Train": (result.train, result.train_rows),
        "Anchors": (result.anchors, result.anchor_rows),
        "Gap": (result.gap, result.gap_rows),
    }
    facts = {
        name: f"{path}: {len(rows):,} of {total:,} rows ({len(rows) / total:.1%})"
        for name, (path, rows) in parts.items()
        if path
    }
    if result.gate_anchors != result.anchors:
        facts["For a head"] = f"{result.gate_anchors}: the same anchors, with only their numbers"
    if result.units < total:
        facts["Units"] = f"{result.anchor_units:,} of {result.units:,} held out, each one whole"
    if result.duplicates:
        facts["Duplicates"] = f"{result.duplicates:,}, each on the same side as the row that it repeats"
    print_facts(facts)
    advice = (
        f"Train on {result.train} alone. The anchors are for later updates: this batch's own would move them."
    )
    console().print(f"\n{printable(advice)}")
    if added:
        console().print("The store holds them, and they will protect once that update has shipped.")
