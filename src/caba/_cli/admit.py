"""`caba admit`."""

import click

from caba._cli.store_options import open_store, writing
from caba._cli.store_view import finish


@click.command("admit")
@click.argument("results", nargs=-1, required=True)
@click.option("--attempt", type=int, metavar="N", help="The attempt evaluated. Refuse if another is open.")
@writing
def command(
    results: tuple[str, ...], attempt: int | None, root: str | None, key: str | None, as_json: bool
) -> None:
    """Judge the staged model, and ship it if both keys pass.

    RESULTS are those of the staged model and of each version that the request names, in any format that
    caba compare reads. Say whose each is: as staged=FILE v0=FILE; by naming the files so, as in staged.csv
    and v0.csv; or with a model column. An attempt is judged once. Exits 0, 3 or 4.
    """
    finish(open_store(root, key).admit(*results, attempt=attempt), as_json=as_json)
