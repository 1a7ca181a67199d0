"""The arguments that `drift` and `gate` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from caba._cli.output import json_option

MODELS_HELP = """CURRENT and CANDIDATE are two linear heads (.npz or .safetensors), or two causal language
models: a hub name, a transformers folder or a PEFT adapter folder."""

_INPUTS = [
    click.argument("current"),
    click.argument("candidate"),
    click.option(
        "--anchors",
        required=True,
        metavar="FILE",
        help="Held-out inputs. Text: JSON Lines. Features: .npy, .npz, CSV, TSV or Parquet.",
    ),
]
_SERVING = [
    click.option("--temperature", default=1.0, help="The temperature that you serve at."),
    click.option(
        "--chat-template",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Your server's Jinja chat template.",
    ),
    click.option("--tokenizer", metavar="NAME", help="A folder or hub name, for models saved without one."),
    click.option(
        "--max-new-tokens", default=64, help="The longest reply written for a prompt that has none."
    ),
    click.option("--device", metavar="NAME", help="cpu, cuda or cuda:N.  [default: cuda if there is one]"),
    json_option,
]


def with_models_and(*own: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The shared arguments, with a command's own options where help should list them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed([*_INPUTS, *own, *_SERVING]):
            command = option(command)
        return command

    return decorate
