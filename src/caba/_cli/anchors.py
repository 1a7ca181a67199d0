"""`caba anchors`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from caba._cli import anchors_overlap, anchors_split
from caba._cli.output import console, json_option, print_json, printable, progress_bar
from caba._cli.store_options import device_option, open_store, reading, reason_option, trust_option, writing
from caba._cli.store_view import print_groups, print_logged, print_rows

_MARKS = {
    "quarantine": "Set anchors aside: they stay held, and do not protect.",
    "release": "Bring anchors back from quarantine.",
    "pin": "Mark safety anchors, which selection never drops.",
    "unpin": "Let selection drop anchors again.",
}


@click.group("anchors")
def command() -> None:
    """Set aside, add and curate the protected inputs.

    An anchor's id is GROUP/ID. Every change is logged.
    """


def _chosen(function: Callable[..., None]) -> Callable[..., None]:
    tag = click.option("--tag", "tags", metavar="TAG", multiple=True, help="Also every anchor with this tag.")
    names = click.argument("names", metavar="[GROUP[/ID]]...", nargs=-1)
    return names(tag(reason_option(required=False)(writing(function))))


@command.command()
@click.argument("anchors", metavar="FILE")
@click.option("--group", metavar="NAME", help="The new group's name.  [default: the file's]")
@click.option("--tag", metavar="TAG", help="A tag for the anchors that have none.")
@click.option(
    "--after-update",
    is_flag=True,
    help="They were split from the next update's batch: protect once that ships.",
)
@click.option("--pin", is_flag=True, help="Safety anchors, which selection never drops.")
@click.option("--quantise", is_flag=True, help="Hold features at one byte each.")
@click.option(
    "--select", type=click.Choice(["reservoir", "coverage"]), help="How to stay within the capacity."
)
@trust_option
@writing
def add(root: str | None, key: str | None, as_json: bool, **arguments: Any) -> None:
    """Add a group of anchors.

    Drift on them is bounded from the version that serves when they begin to protect.
    """
    store = open_store(root, key)
    _print_edit(store, store.add_anchors(**arguments), as_json)


@command.command()
@click.argument("anchors", metavar="FILE")
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="FILE", help="A new .npz.")
@json_option
def quantise(anchors: str, out: Path, as_json: bool) -> None:
    """Write feature anchors at one byte each. This needs no store."""
    from caba._anchors.quantising import write_quantised

    small = write_quantised(anchors, out)
    if as_json:
        print_json({"anchors": len(small), "eta": small.eta, "out": str(out)})
    else:
        console().print(
            f"Wrote {len(small):,} anchors to {printable(out)}. None moved by more than η = {small.eta:.3g}."
        )


@command.command("list")
@click.option("--all", "everything", is_flag=True, help="List each anchor, not each group.")
@reading
def list_anchors(everything: bool, root: str | None, as_json: bool) -> None:
    """List the anchor groups, with their references."""
    store = open_store(root)
    groups, anchors = store.status()["anchors"], store.anchors() if everything else None
    if as_json:
        print_json({"groups": groups, "anchors": anchors})
    elif anchors:
        rows = [
            (
                anchor["id"],
                anchor["tag"],
                "waits" if anchor["reference"] is None else f"v{anchor['reference']}",
                ", ".join(mark for mark in ("quarantined", "pinned") if anchor[mark]),
            )
            for anchor in anchors
        ]
        print_rows(("Anchor", "Tag", "Reference", "Marks"), rows)
    elif groups:
        print_groups(groups)
    else:
        console().print("There are no anchors. Add some with caba anchors add FILE.")


@command.command()
@click.option("--keep", type=int, metavar="N", help="How many stay.  [default: the capacity in caba.toml]")
@click.option(
    "--by",
    type=click.Choice(["reservoir", "coverage", "conflict"]),
    default="reservoir",
    help="A uniform sample; k-centre; or those that a candidate moves most.",
)
@click.option("--candidate", metavar="MODEL", help="For conflict.  [default: the last one proposed]")
@device_option
@trust_option
@writing
def select(root: str | None, key: str | None, as_json: bool, **arguments: Any) -> None:
    """Keep some of the anchors, and drop the rest. Pinned ones always stay."""
    store = open_store(root, key)
    with progress_bar() as progress:
        entry = store.select_anchors(**arguments, progress=progress)
    _print_edit(store, entry, as_json)


@command.command()
@_chosen
def remove(names: tuple[str, ...], root: str | None, key: str | None, as_json: bool, **options: Any) -> None:
    """Remove anchors. To erase their content too, then run caba gc --keep N."""
    store = open_store(root, key)
    _print_edit(store, store.remove_anchors(names, **options), as_json)


@command.command()
@_chosen
def repin(names: tuple[str, ...], root: str | None, key: str | None, as_json: bool, **options: Any) -> None:
    """Make the serving version the reference of groups or tags."""
    store = open_store(root, key)
    _print_edit(store, store.repin_anchors(names, **options), as_json)


def _add_mark(action: Any, help_text: str) -> None:
    @command.command(action, help=help_text)
    @_chosen
    def mark(
        names: tuple[str, ...], root: str | None, key: str | None, as_json: bool, **options: Any
    ) -> None:
        store = open_store(root, key)
        _print_edit(store, store.mark_anchors(action, names, **options), as_json)


def _print_edit(store: Any, entry: Any, as_json: bool) -> None:
    change = entry.change
    more = {"count": change.count, "groups": list(change.groups), "ids": change.ids, "radius": change.radius}
    print_logged(store, entry, as_json=as_json, more=more)


command.add_command(anchors_split.command, "split")
command.add_command(anchors_overlap.command, "overlap")
for _action, _help in _MARKS.items():
    _add_mark(_action, _help)
