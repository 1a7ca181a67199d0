"""`caba status`."""

import click

from caba._cli.output import console, print_json
from caba._cli.retention_view import print_facts
from caba._cli.store_options import open_store, reading
from caba._cli.store_view import print_groups, print_notes, print_request, print_tasks
from caba._retention.rules import Rule


@click.command("status")
@reading
def command(root: str | None, as_json: bool) -> None:
    """Show what serves, what protects it, and what is staged."""
    status = open_store(root).status()
    if as_json:
        print_json(status)
        return
    model, account, staged = status["model"], status["account"], status["staged"]
    retention = status["contract"]["retention"]
    rule = Rule.of(*map(retention.get, ("contract", "divergence", "violations", "quantile")))
    attempts = (
        f"{account['attempts']:,} made, {account['unaccepted']:,} not accepted, delta {account['delta']:g}"
    )
    facts = {
        "Serving": f"v{status['version']}, from {model['name']} ({model['kind']} {model['digest'][:12]})",
        "Budget": "{budget:g}{unit} an update, {reference_budget:g} from a reference, on the {figure}".format(
            unit=rule.budget_unit, figure=rule.figure, **retention
        ),
        "Attempts": attempts if status["contract"]["utility"]["required"] else "none needed: retention only",
        "Entries": f"{status['entries']:,}",
    }
    print_facts(facts | ({"Staged": f"{staged['name']}, by entry {staged['entry']}"} if staged else {}))
    for rows, show in ((status["anchors"], print_groups), (status["tasks"], print_tasks)):
        if rows:
            console().print()
            show(rows)
    if staged:
        print_request(staged["request"])
    if status["warnings"]:
        console().print()
        print_notes(status["warnings"])
