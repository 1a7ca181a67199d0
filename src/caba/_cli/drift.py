"""`caba drift`."""

from typing import Any

import click

from caba._cli.output import print_json, progress_bar
from caba._cli.retention_options import MODELS_HELP, with_models_and
from caba._cli.retention_view import drift_facts, print_facts, print_worst
from caba._retention.rules import Rule


@click.command("drift", epilog=MODELS_HELP)
@with_models_and()
def command(as_json: bool, **arguments: Any) -> None:
    """Measure how far a candidate has drifted. No verdict."""
    with progress_bar() as progress:
        from caba._workflow.drift import drift

        result = drift(**arguments, progress=progress)
    if as_json:
        print_json(vars(result))
        return
    rule = Rule.of(*(arguments[name] for name in ("contract", "divergence", "violations", "quantile")))
    print_facts(drift_facts(result, rule))
    print_worst(result, "Worst anchors")
