"""What every command prints, and how it exits.

Results go to standard output, and progress and errors to standard error. Users' text is never read as
markup, and its control characters are spelled out.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import click

from caba._errors import CabaError, VerificationError
from caba._errors import printable as printable
from caba._progress import Progress

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

EXIT_STATUS = {"accept": 0, "staged": 0, "reject": 3, "defer": 4}
STATUS_COLOURS = {"pass": "green", "fail": "red", "open": "yellow"}
_VERDICT_COLOURS = {"accept": "green", "staged": "cyan", "reject": "red", "defer": "yellow"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def console(*, stderr: bool = False) -> "Console":
    """A console that treats every string as plain text."""
    from rich.console import Console

    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 120
    return plain


def table(*columns: str, numeric: tuple[str, ...] = ()) -> "Table":
    """An empty table in the house style; `numeric` names the columns to align right."""
    from rich import box
    from rich.table import Table

    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        result.add_column(column, justify="right" if column in numeric else "left", overflow="fold")
    return result


def print_verdict(verdict: str, reason: str) -> None:
    """Print the line that opens every decision."""
    from rich.text import Text

    label = (verdict.upper(), f"bold {_VERDICT_COLOURS[verdict]}")
    console().print(Text.assemble(label, "  ", printable(reason)), soft_wrap=not console().is_terminal)


def print_json(fields: Mapping[str, object]) -> None:
    """Print strict JSON: infinity and NaN become the strings "Infinity" and "NaN"."""
    from pydantic_core import to_json

    click.echo(to_json(fields, inf_nan_mode="strings", ensure_ascii=True))


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show the running stage on a terminal's standard error, and nothing elsewhere."""
    from rich import progress

    errors = console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=errors,
        transient=True,
        refresh_per_second=4,
        disable=not errors.is_terminal,
    ) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


def fail(error: CabaError, *, as_json: bool) -> NoReturn:
    """Report an error and exit with its status."""
    click.echo("Error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
    if as_json:
        click.echo(json.dumps({"error": str(error)}))
    sys.exit(5 if isinstance(error, VerificationError) else 2)
