"""`caba anchors overlap`."""

import click

from caba._cli.output import EXIT_STATUS, console, print_json, printable, table
from caba._cli.store_options import open_store, reading

_ROWS = 20


@click.command("overlap", short_help="Check that training data holds no anchor.")
@click.argument("training", metavar="FILE")
@click.option("--anchors", metavar="FILE", help="The anchors to look for.  [default: the store's]")
@click.option("--all", "everything", is_flag=True, help="List every anchor that was found.")
@reading
def command(training: str, anchors: str | None, everything: bool, root: str | None, as_json: bool) -> None:
    """Look for anchors in a file of training data, by content.

    Features are found in any format and precision. Text is found by its prompt, whatever the reply, the
    record's layout or the template around it. Exits 0 if there is none, and 3 if there is any.
    """
    from caba._anchors.overlap import overlap

    result = overlap(training, anchors or open_store(root).anchor_set(everything=True))
    if as_json:
        print_json({"overlap": bool(result), "reason": result.reason, **vars(result)})
    else:
        console().print(result.reason)
    if result and not as_json:
        rows = table("Anchor", "Found", "At")
        for match in result.matches[: None if everything else _ROWS]:
            rows.add_row(printable(match.anchor), match.how, printable(match.place))
        console().print()
        console().print(rows)
        if (rest := len(result.matches) - rows.row_count) > 0:
            console().print(f"and {rest:,} more (--all lists them; --json lists every row)")
    raise SystemExit(EXIT_STATUS["reject" if result else "accept"])
