"""`caba init`."""

from typing import Any

import click

from caba._cli.output import console, print_json, printable
from caba._cli.retention_view import print_facts
from caba._cli.store_options import trust_option, trusts_pickles, writing


@click.command("init")
@click.argument("model")
@click.option("--retention-only", is_flag=True, help="Ship on the retention key alone.")
@click.option("--budget", type=float, help="The most KL, in nats, for one update.  [default: 0.05]")
@click.option("--database", metavar="URL", help="A PostgreSQL URL, to share the history.")
@click.option("--artifacts", metavar="URL", help="A folder or fsspec URL for models and anchors.")
@trust_option
@writing
def command(model: str, root: str | None, key: str | None, as_json: bool, **options: Any) -> None:
    """Start a history, with MODEL as version 0.

    Writes a commented contract, caba.toml, and the store, .caba/. Makes you a signing key if you have none.
    """
    from pathlib import Path

    from caba._store.keys import SECRET, key_file
    from caba._workflow.store.api import Store

    store = Store.init(model, root or ".", key=key, trust_pickle=trusts_pickles(), **options)
    made = {
        "contract": str(store.root / "caba.toml"),
        "key": str(key_file(Path(key) if key else None) or f"${SECRET}"),
        "public_key": store.show(0).signer,
    }
    if as_json:
        print_json({"version": 0, "entry": 0, **made})
        return
    console().print(printable(f"{model} now serves as v0.") + "\n")
    print_facts({"Contract": made["contract"], "Signing key": made["key"]})
    console().print("\nNext, protect it with caba anchors add FILE. Then: caba propose CANDIDATE")
