"""`caba bounds`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from caba._cli.output import console, print_json, printable, progress_bar
from caba._cli.retention_options import model_options
from caba._cli.store_options import writing

if TYPE_CHECKING:
    from caba._workflow.bounds.results import Bounds

_TITLES = {
    "share": "Share over budget",
    "anchor-free": "Every input, by weights",
    "coverage": "Every input, by anchors",
    "anchors-needed": "Anchors needed",
    "grid": "Grid resolution",
    "horizon": "Return",
    "history": "Return since v0",
}
_COLOURS = {"proved": "green", "sampled": "cyan", "diagnostic": "yellow", "none": "dim"}
_OF_A_STORE = ("sample", "box", "radius", "coverage", "density", "horizon", "delta", "device")


def _ends(_context: click.Context, _option: click.Parameter, box: tuple[str, str] | None) -> Any:
    return box and tuple([click.FLOAT(number) for number in end.split(",")] for end in box)


@click.command("bounds")
@click.argument("models", nargs=-1, metavar="[CURRENT SHIPPED | VERSION]")
@click.option("--anchors", metavar="FILE", help="The anchors that the gate used.")
@click.option(
    "--fresh-anchors", is_flag=True, help="They were drawn at random, and used in no other decision."
)
@click.option("--sample", metavar="FILE", help="Unused inputs, drawn at random, to count those over budget.")
@click.option(
    "--box",
    nargs=2,
    callback=_ends,
    metavar="LOW HIGH",
    help="Every input lies between these: two numbers, or two lists such as 0,-1 5,1.",
)
@click.option("--radius", type=float, metavar="R", help="Instead, no input has a larger Euclidean norm.")
@click.option("--coverage", type=float, metavar="RHO", help="No input is further than this from an anchor.")
@click.option("--density", default=1.0, help="The anchors' least density, as a share of the uniform one.")
@click.option("--horizon", default=1, help="The decisions in an episode.")
@click.option("--delta", default=0.05, help="The chance that a sampled bound is wrong.")
@click.option("--budget", type=float, help="For a model with no receipt.  [default: 0.05]")
@click.option("--temperature", type=float, help="For a model with no receipt.  [default: 1]")
@model_options
@writing
def command(
    models: tuple[str, ...], root: str | None, key: str | None, as_json: bool, **options: Any
) -> None:
    """Say what holds beyond the anchors, and on what assumptions.

    SHIPPED is a gate's output folder, or any model. With no models, this is about the update that made the
    store's serving version, or VERSION. Exits 0 whatever it finds.
    """
    if len(models) > 2 or (len(models) == 2) != bool(options["anchors"]):
        raise click.UsageError("Give CURRENT SHIPPED --anchors FILE or, in a store, at most a VERSION.")
    with progress_bar() as progress:
        if len(models) == 2:
            from caba._workflow.bounds.verb import bounds

            found = bounds(*models, **options, progress=progress)
        else:
            from caba._workflow.store.api import Store

            _refuse_unless_for_a_store(options)
            store = Store(root, key=key, trust_pickle=options["trust_pickle"])
            found = store.bounds(*models, **{name: options[name] for name in _OF_A_STORE}, progress=progress)
    if as_json:
        named = {bound.name: asdict(bound) for bound in found.bounds}
        print_json({"share": found.share, "uniform_kl": found.uniform_kl, "bounds": named})
    else:
        _show(found)


def _refuse_unless_for_a_store(options: dict[str, Any]) -> None:
    source = click.get_current_context().get_parameter_source
    for name in options.keys() - {*_OF_A_STORE, "trust_pickle"}:
        if source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(
                f"A store knows this from its history: leave out --{name.replace('_', '-')}."
            )


def _show(found: "Bounds") -> None:
    from rich.table import Table
    from rich.text import Text

    assumptions = list(dict.fromkeys(each for bound in found.bounds for each in bound.assumptions))
    grid = Table.grid(padding=(0, 2))
    for style in ("bold", ""):
        grid.add_column(style=style, no_wrap=True)
    grid.add_column(overflow="fold")
    for bound in found.bounds:
        basis = Text("–" if bound.basis == "none" else bound.basis, _COLOURS[bound.basis])
        marks = ", ".join(str(assumptions.index(each) + 1) for each in bound.assumptions)
        words = Text.assemble(
            ("Vacuous. " * bound.vacuous, "red"), printable(bound.statement), (marks and f" [{marks}]", "dim")
        )
        grid.add_row(_TITLES[bound.name], basis, words)
    console().print(grid)
    if assumptions:
        console().print("\nAssumptions, which caba cannot check", style="bold")
    for number, assumption in enumerate(assumptions, 1):
        console().print(f"[{number}] {assumption}")
