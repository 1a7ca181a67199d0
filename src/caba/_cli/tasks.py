"""`caba tasks`."""

from typing import Any

import click

from caba._cli.output import console, print_json
from caba._cli.store_options import open_store, reading, reason_option, writing
from caba._cli.store_view import print_logged, print_tasks
from caba._cli.utility_options import score_range


@click.group("tasks")
def command() -> None:
    """Say which tasks the utility key protects."""


@command.command()
@click.argument("name")
@click.option(
    "--reference", metavar="VERSION", help="The version to compare with.  [default: the serving one]"
)
@click.option(
    "--pending", is_flag=True, help="Only describe it. It is protected once accepted as a new task."
)
@click.option(
    "--evidence",
    type=click.Choice(["fresh", "benchmark", "sampled"]),
    help="Unused items each time; one fixed set; or draws from a fixed set whose scores are random.",
)
@click.option("--items", type=int, metavar="N", help="How many items each request asks for.")
@click.option("--pool", type=int, metavar="N", help="The size of a sampled benchmark.")
@click.option("--margin", type=float, metavar="X", help="The loss allowed, in the score's units.")
@click.option("--min-gain", type=float, metavar="X", help="The gain that it must show as a new task.")
@click.option(
    "--range", "score_range", type=score_range, metavar="LOW:HIGH", help="The scores that are possible."
)
@click.option(
    "--clip", type=float, metavar="X", help="Cap each paired difference, and judge that quantity instead."
)
@click.option("--lower-is-better/--higher-is-better", default=None, help="Which way the score runs.")
@click.option("--metric", metavar="NAME", help="The metric or column to judge.")
@click.option("--cluster", metavar="FIELD", help="Count items that share this field as one pair.")
@click.option("--slice", "slice_by", metavar="FIELD", help="Also protect each value of this field by itself.")
@writing
def add(root: str | None, key: str | None, as_json: bool, **arguments: Any) -> None:
    """Protect a task, or change its settings.

    A setting that you leave out stays as it was, or follows caba.toml.
    """
    store = open_store(root, key)
    print_logged(store, store.add_task(**arguments), as_json=as_json)


@command.command("list")
@reading
def list_tasks(root: str | None, as_json: bool) -> None:
    """List the tasks, with their references."""
    tasks = open_store(root).status()["tasks"]
    if as_json:
        print_json({"tasks": tasks})
    elif tasks:
        print_tasks(tasks)
    else:
        console().print("There are no tasks. Protect one with caba tasks add NAME.")


@command.command()
@click.argument("name")
@reason_option(required=False)
@writing
def retire(name: str, reason: str | None, root: str | None, key: str | None, as_json: bool) -> None:
    """Stop protecting a task."""
    store = open_store(root, key)
    print_logged(store, store.retire_task(name, reason=reason), as_json=as_json)
