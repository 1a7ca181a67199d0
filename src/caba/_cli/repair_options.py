"""The arguments that `repair` and `propose --repair` share."""

import click

from caba._cli.retention_options import Decorator, all_of


def repair_options(*, required: bool) -> Decorator:
    """The data, the seed and the time limit."""
    return all_of(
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
