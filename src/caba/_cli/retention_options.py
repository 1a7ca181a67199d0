"""The arguments that `drift` and `gate` share."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from caba._cli.output import json_option
from caba._models.settings import options
from caba._retention.rules import CONTRACTS, DIVERGENCES

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

MODELS_HELP = """CURRENT and CANDIDATE are two models of one kind: linear heads (.npz or .safetensors);
scikit-learn, XGBoost or LightGBM models; tables of probabilities; torch models and policies; or language
models, as a hub name, a transformers folder or a PEFT adapter folder."""


def _one_or_list(given: tuple[str, ...]) -> str | list[str]:
    return given[0] if len(given) == 1 else list(given)


candidate_argument = click.argument(
    "candidate", nargs=-1, required=True, callback=lambda _, __, given: _one_or_list(given)
)
_INPUTS = [
    click.argument("current"),
    candidate_argument,
    click.option(
        "--anchors",
        required=True,
        metavar="FILE",
        help="Held-out inputs. JSON Lines, CSV, TSV, Parquet, .npy or .npz.",
    ),
]
_CONTRACT = [
    click.option(
        "--contract",
        type=click.Choice(list(CONTRACTS), case_sensitive=False),
        metavar="NAME",
        help=f"The figure that the budget bounds: {', '.join(CONTRACTS)}.  [default: worst-position]",
    ),
    click.option("--violations", type=int, metavar="N", help="Let this many anchors be over budget."),
    click.option(
        "--quantile", type=float, metavar="Q", help="Hold only this share of anchors to the budget."
    ),
    click.option(
        "--divergence",
        type=click.Choice(list(DIVERGENCES), case_sensitive=False),
        metavar="NAME",
        help=f"{', '.join(DIVERGENCES)}.  [default: forward-kl; euclidean for executed actions]",
    ),
    click.option("--temperature", default=1.0, help="The temperature that you serve at."),
]


def setting_options(*, gating: bool, among: Collection[str] | None = None) -> list[Callable[..., Any]]:
    """The flags of `Settings`: all, or those named."""
    return [
        click.option(
            f"--{own.name.replace('_', '-')}",
            default=own.default,
            type=click.Path(path_type=Path) if how.type is Path else how.type,
            is_flag=how.type is bool,
            metavar=how.metavar,
            help=how.help,
        )
        for own, how in options()
        if (gating or not how.gate_only) and (among is None or own.name in among)
    ]


def all_of(*options: Decorator) -> Decorator:
    """Several options as one decorator, in the order that help should list them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


model_options = all_of(*setting_options(gating=False))
"""The settings that some kinds of model need to be run."""


def with_models_and(*own: Decorator, gating: bool = False) -> Decorator:
    """The shared arguments, with a command's own options where help should list them."""
    return all_of(*_INPUTS, *own, *_CONTRACT, *setting_options(gating=gating), json_option)
