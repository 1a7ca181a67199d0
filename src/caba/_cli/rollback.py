"""`caba rollback`."""

import click

from caba._cli.store_options import open_store, reason_option, writing
from caba._cli.store_view import print_logged


@click.command("rollback")
@click.argument("version", required=False)
@reason_option(required=False)
@writing
def command(
    version: str | None, reason: str | None, root: str | None, key: str | None, as_json: bool
) -> None:
    """Serve an earlier version again.

    VERSION is by default the one that the serving version replaced. No error is refunded, and the
    references stay. Deploy it with caba export.
    """
    store = open_store(root, key)
    print_logged(store, store.rollback(version, reason=reason), as_json=as_json)
