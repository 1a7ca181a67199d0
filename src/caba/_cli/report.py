"""`caba report`."""

from pathlib import Path
from typing import Any

import click

from caba._cli.output import print_json, printable
from caba._cli.store_options import open_store, reading


@click.command("report", short_help="Write a decision as a page, as Markdown or as JUnit XML.")
@click.argument("subject", metavar="[ENTRY | DIR]", required=False)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where to write.  [default: report.html; for the others, standard output]",
)
@click.option("--markdown", is_flag=True, help="Write Markdown. So does an --out that ends in .md.")
@click.option("--junit", is_flag=True, help="Write JUnit XML. So does an --out that ends in .xml.")
@click.option(
    "--anchor-text/--no-anchor-text",
    default=None,
    help="Show the worst anchors' text and tokens.  [default: in a page, not in Markdown]",
)
@click.option("--blind", is_flag=True, help="Name no anchor at all, for the party that trains.")
@reading
def command(subject: str | None, out: Path | None, root: str | None, as_json: bool, **options: Any) -> None:
    """Report the store's latest decision with its history, in one file that needs no network.

    ENTRY is the number of an earlier decision, from caba log. DIR is the output of caba gate, which needs no
    store. Exits 0 whatever the verdict.
    """
    if out is None and not (options["markdown"] or options["junit"]):
        out = Path("report.html")
    if subject is None or (subject.isdecimal() and len(subject) < 20):
        report = open_store(root).report(out, entry=None if subject is None else int(subject), **options)
    else:
        from caba._workflow.gate_report import gate_statement, result_report

        report = result_report(gate_statement(subject), None, out, **options)
    if as_json:
        print_json({"report": out} if out else {"junit" if options["junit"] else "markdown": report})
    elif out:
        click.echo(f"Wrote {printable(out)}")
    else:
        click.echo(report.encode(), nl=False)
