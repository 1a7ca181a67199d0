"""`caba show`."""

import json
from typing import TYPE_CHECKING

import click

from caba._cli.output import console, print_json
from caba._cli.retention_view import print_facts
from caba._cli.store_options import open_store, reading
from caba._cli.store_view import entry_fields, print_outcome

if TYPE_CHECKING:
    from caba._receipts.entries import Entry

_IDS_SHOWN = 10


@click.command("show")
@click.argument("entry", required=False)
@reading
def command(entry: str | None, root: str | None, as_json: bool) -> None:
    """Show one entry.

    ENTRY is its number, or the version that it made, such as v3; by default the last. With --json, `receipt`
    holds all that was signed.
    """
    from caba._workflow.store.outcome import outcome_of

    store = open_store(root)
    found = store.show(entry)
    change, fields = found.change, entry_fields(found)
    outcome = None
    if change.kind == "proposal" or change.kind == "admission":
        outcome = outcome_of(change, found.number, store.state().serving)
    if as_json:
        print_json(
            ({} if outcome is None else outcome.to_dict())
            | fields
            | {"receipt": json.loads(found.model_dump_json())}
        )
        return
    print_facts(
        {
            f"Entry {found.number}": fields["summary"],
            "Recorded": f"{found.created:%Y-%m-%d %H:%M:%S} UTC, by {found.actor}",
            "Signer": found.signer,
            **_particulars(found),
        }
    )
    if outcome is not None:
        console().print()
        print_outcome(outcome)


def _particulars(entry: "Entry") -> dict[str, str]:
    def listed(ids: list[str]) -> str:
        return ", ".join(ids[:_IDS_SHOWN]) + f" and {len(ids) - _IDS_SHOWN:,} more" * (len(ids) > _IDS_SHOWN)

    change, facts = entry.change, {}
    if change.model:
        facts["Model"] = change.model.digest
    if change.kind == "anchors" and change.ids:
        facts["Anchors"] = listed(change.ids)
    if intent := getattr(change, "intent", None):
        facts |= {"Intends": f"{', '.join(intent.tags)}: {intent.reason}", "Exempt": listed(intent.anchors)}
    return facts
