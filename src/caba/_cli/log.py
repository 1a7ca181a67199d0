"""`caba log`."""

import click

from caba._cli.output import console, print_json
from caba._cli.store_options import open_store, reading
from caba._cli.store_view import entry_fields, print_rows

_KINDS = "init contract anchors task proposal live admission withdrawal rollback override audit sample free"
_SHOWN = 50


@click.command("log")
@click.option(
    "--last",
    "-n",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"Only the last N.  [default: {_SHOWN}; all with --json]",
)
@click.option("--all", "everything", is_flag=True, help="Every entry.")
@click.option("--kind", type=click.Choice(_KINDS.split()), help="Only entries of this kind.")
@reading
def command(last: int | None, everything: bool, kind: str | None, root: str | None, as_json: bool) -> None:
    """List the history, oldest first."""
    limit = last or (None if everything or as_json else _SHOWN)
    entries = [entry_fields(entry) for entry in open_store(root).log(limit, kind=kind)]
    if as_json:
        print_json({"entries": entries})
        return
    rows = [(str(e["entry"]), e["created"][:16].replace("T", " "), e["actor"], e["summary"]) for e in entries]
    print_rows(("Entry", "When (UTC)", "Who", "What"), rows, ("Entry",))
    if not last and len(entries) == limit and entries[0]["entry"]:
        console().print(f"These are the last {limit}. Use --all for the rest.", style="dim")
