"""`caba gc`."""

import click

from caba._cli.output import console, print_json
from caba._cli.store_options import open_store, writing


@click.command("gc")
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    metavar="N",
    help="Also free the past: candidates, removed anchors, scores, and all but the last N versions.",
)
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@writing
def command(keep: int | None, dry_run: bool, root: str | None, key: str | None, as_json: bool) -> None:
    """Free the files that nothing refers to.

    What serves, is staged or is a reference always stays, and so does every entry. A version freed by --keep
    can no longer be exported or rolled back to.
    """
    from rich.filesize import decimal

    freed = open_store(root, key).gc(keep=keep, dry_run=dry_run)
    if as_json:
        print_json(freed)
        return
    files = f"{freed['files']:,} file{'s' * (freed['files'] != 1)}"
    console().print(f"{'Would free' if dry_run else 'Freed'} {files}, {decimal(freed['bytes'])}.")
