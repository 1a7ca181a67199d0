"""`caba opportunities`."""

from typing import Any

import click

from caba._cli.output import console, print_json, progress_bar
from caba._cli.store_options import device_option, open_store, trust_option, writing
from caba._cli.store_view import print_notes, print_rows


@click.command("opportunities")
@click.argument("results", nargs=-1)
@click.option("--utility", metavar="FILE", help="Labelled examples, on which caba scores every model.")
@click.option("--last", "-n", type=click.IntRange(min=1), metavar="N", help="Only the last N proposals.")
@device_option
@trust_option
@writing
def command(
    results: tuple[str, ...], root: str | None, key: str | None, as_json: bool, **options: Any
) -> None:
    """Find the valid updates that the gate missed.

    A gate that accepts nothing is never wrong, so count its misses too. The truth is a large set of items
    that no learner saw: --utility examples, or RESULTS named as for caba admit. With neither, this lists the
    models to evaluate.
    """
    with progress_bar() as progress:
        found = open_store(root, key).opportunities(*results, **options, progress=progress)
    rounds, audit = found["rounds"], found["audit"]
    if as_json:
        print_json(found)
    elif not rounds:
        console().print("Nothing has been proposed yet.")
    elif audit is None:
        rows = [(*_round(each), ", ".join(each["models"])) for each in rounds]
        print_rows(("Entry", "Candidate", "Step", "Fate", "Evaluate"), rows, ("Entry", "Step"))
        console().print(
            "\nTo see which were valid, give --utility FILE; or get each model with caba export DIR "
            "--model NAME, and give its results as NAME=FILE."
        )
    else:
        missed, wrong = audit["missed"], audit["violations"]
        console().print(
            f"Missed {missed['count']:,} of {missed['total']:,} opportunities. "
            f"Of {wrong['total']:,} updates shipped, {wrong['count']:,} proved invalid.\n"
        )
        rows = [
            (
                *_round(each),
                ", ".join(each["valid"]) or "none",
                ", ".join(k for k in ("missed", "violation") if each[k]),
            )
            for each in rounds
        ]
        print_rows(("Entry", "Candidate", "Step", "Fate", "Valid", "Finding"), rows, ("Entry", "Step"))
        print_notes(found["notes"])
        print_notes(["The means on these items are taken as the truth, with no allowance for chance."], "dim")


def _round(each: dict[str, Any]) -> tuple[str, ...]:
    return str(each["entry"]), each["candidate"], f"{each['step']:g}", each["fate"]
