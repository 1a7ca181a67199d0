"""`caba override`."""

from typing import Any

import click

from caba._cli.store_options import open_store, reason_option, trust_option, writing
from caba._cli.store_view import print_logged


@click.command("override")
@click.argument("candidate", required=False)
@reason_option(required=True)
@click.option("--who", metavar="NAME", help="Who decided.  [default: $CABA_ACTOR, or your user name]")
@click.option("--entry", type=int, metavar="N", help="Ship the model of this proposal.  [default: the last]")
@trust_option
@writing
def command(root: str | None, key: str | None, as_json: bool, **arguments: Any) -> None:
    """Ship a model despite a key, on the record.

    With no CANDIDATE, ships the step that the last proposal staged or, if the retention key rejected it, the
    whole candidate. It counts as not accepted, and promotes nothing.
    """
    store = open_store(root, key)
    entry = store.override(**arguments)
    print_logged(store, entry, as_json=as_json, more={"waived": getattr(entry.change, "waived", [])})
