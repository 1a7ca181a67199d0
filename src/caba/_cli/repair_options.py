"""The arguments that `repair` and `propose --repair` share."""

from collections.abc import Callable

import click

from caba._cli.retention_options import setting_options

Command = Callable[..., None]
_FOR_LANGUAGE_MODELS = {"max_rank", "device", "tokenizer", "chat_template", "max_new_tokens"}


def repair_options(*, required: bool) -> Callable[[Command], Command]:
    """The data, the seed and the time limit."""
    return _all_of(
        click.option(
            "--task", required=required, metavar="FILE", help="Inputs that the update is meant to change."
        ),
        click.option(
            "--rehearsal",
            required=required,
            metavar="FILE",
            help="Inputs on which nothing should change. Never anchors.",
        ),
        click.option("--seed", default=0, help="The seed of the repair."),
        click.option(
            "--time-limit",
            type=float,
            metavar="SECONDS",
            help="Then stop training, and keep the best so far.",
        ),
    )


def language_options(command: Command) -> Command:
    """The settings that a language model may need."""
    return _all_of(*setting_options(gating=True, among=_FOR_LANGUAGE_MODELS))(command)


def _all_of(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
