"""What every study shares: its command line, tables, JSON and figure.

A study is a function from its options to a result of JSON values. Its tables and its figure are drawn from
that result alone, so `--json` holds all that they show.
"""

import functools
import importlib.util
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

import caba

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = COLOURS = (
    "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#777777",
)  # fmt: skip
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "legend.frameon": False,
    # Text stays text and ids are fixed, so that the same result gives the same small file.
    "svg.fonttype": "none",
    "svg.hashsalt": "caba",
}


@dataclass(frozen=True)
class Table:
    """A table that prints as aligned Markdown. The first `labels` columns are names, and the rest figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    labels: int = 1

    @classmethod
    def of_estimates(cls, title: str, labels: Sequence[str], columns: dict, rows: Iterable) -> "Table":
        """A table of records whose fields are estimates.

        Args:
            title: What it shows.
            labels: The headings of the columns of names.
            columns: For each field, its heading and its format, or None to show it with its interval.
            rows: Each row's names and its record.
        """

        def cell(figure, form):
            return format(figure["value"], form) if form else with_interval(figure, digits=2)

        cells = [
            [*names, *(cell(own[field], form) for field, (_, form) in columns.items())] for names, own in rows
        ]
        return cls(title, [*labels, *(heading for heading, _ in columns.values())], cells, len(labels))

    def __str__(self) -> str:
        cells = [["" if cell is None else str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * (width - 1) + "-:"[n >= self.labels] for n, width in enumerate(widths)])

        def line(row):
            sides = [str.ljust] * self.labels + [str.rjust] * (len(row) - self.labels)
            padded = (side(cell, width) for side, cell, width in zip(sides, row, widths, strict=True))
            return f"| {' | '.join(padded)} |"

        return "\n".join([self.title, "", *map(line, cells)])


def study(name: str, *, tables: Callable[[dict], Iterable[Table]], draw: Callable[[dict, object], None]):
    """Make a command of a function, which may have click options, and add `--json` and `--figure`.

    Args:
        name: The study's name.
        tables: Gives the tables of a result.
        draw: Draws a result on an empty matplotlib figure.
    """

    def decorate(run):
        @click.command(name, context_settings={"show_default": True})
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the tables.")
        @click.option(
            "--figure",
            type=click.Path(dir_okay=False, path_type=Path),
            default=f"build/studies/{name}.svg",
            callback=_checked_figure,
            help="Where to draw the figure: an .svg, .png or .pdf file.",
        )
        @functools.wraps(run)
        def command(as_json, figure, **options):
            start, cpu = time.perf_counter(), time.process_time()
            try:
                result = run(**options)
            except caba.InputError as error:
                raise click.UsageError(str(error)) from error
            note(f"Took {time.perf_counter() - start:.1f} s ({time.process_time() - cpu:.1f} s of CPU).")
            if as_json:
                click.echo(json.dumps(result, indent=2, allow_nan=False, default=_plain))
            else:
                click.echo("\n\n".join(map(str, tables(result))))
            _save_figure(result, draw, figure)

        return command

    return decorate


def seeds_option(default: int, first: int = 0):
    """`--seeds N`, which the study receives as a range."""
    return click.option(
        "--seeds",
        type=click.IntRange(1, 10_000),
        default=default,
        callback=lambda _context, _option, count: range(first, first + count),
        help=f"How many seeds to run, counting from {first}.",
    )


def note(message: str) -> None:
    """Say something on standard error, which keeps it out of the result."""
    click.echo(message, err=True)


def estimate(by_seed: Sequence[float]) -> dict:
    """The mean over seeds, with a 95% percentile bootstrap interval if there are two or more."""
    values = np.asarray(by_seed, np.float64)
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(axis=1)
    interval = np.quantile(means, [0.025, 0.975]).tolist() if len(values) > 1 else None
    return {"value": float(values.mean()), "interval": interval}


def averaged(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each field."""
    return {name: float(np.mean([record[name] for record in records])) for name in records[0]}


def over_seeds(records: Sequence[Mapping[str, float]]) -> dict[str, dict]:
    """One record a seed, as an estimate of each field."""
    return {name: estimate([record[name] for record in records]) for name in records[0]}


def with_interval(figure: dict, *, digits: int = 1, scale: float = 1.0) -> str:
    """An `estimate`, or a rate from `caba.audit`, as text. An interval with no width is left out."""
    if figure["value"] is None:
        return "undefined"
    value, *ends = (f"{scale * each:z.{digits}f}" for each in (figure["value"], *(figure["interval"] or ())))
    return f"{value} [{', '.join(ends)}]" if len(set(ends)) > 1 else value


def error_bars(figures: Sequence[dict], *, scale: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """The values of some estimates, and their intervals as matplotlib's `yerr` takes them."""
    values = np.array([figure["value"] for figure in figures])
    ends = np.array([figure["interval"] or [figure["value"]] * 2 for figure in figures])
    return scale * values, scale * np.abs(ends.T - values)


def _plain(value):
    return list(value) if isinstance(value, range) else value.tolist()


def _checked_figure(_context, _option, path: Path) -> Path:
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise click.BadParameter(f"{path} must end in .svg, .png or .pdf.")
    return path


def _save_figure(result: dict, draw, path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        note("No figure was drawn: pip install matplotlib")
        return
    import matplotlib as mpl
    from matplotlib.figure import Figure

    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(8.5, 3.4), layout="constrained")
        draw(result, figure)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=110, metadata={"Date": None} if path.suffix == ".svg" else None)
        except OSError as error:
            raise click.UsageError(f"{path}: cannot be written ({error}). Give another --figure.") from error
    note(f"Figure: {path}")
