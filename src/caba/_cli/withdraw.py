"""`caba withdraw`."""

import click

from caba._cli.store_options import open_store, reason_option, writing
from caba._cli.store_view import print_logged


@click.command("withdraw")
@reason_option(required=False)
@writing
def command(reason: str | None, root: str | None, key: str | None, as_json: bool) -> None:
    """Give up the staged model. Its attempt stays charged."""
    store = open_store(root, key)
    print_logged(store, store.withdraw(reason=reason), as_json=as_json)
