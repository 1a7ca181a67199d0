"""The options that every command of a store takes."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from caba._cli.output import json_option
from caba._cli.retention_options import setting_options

if TYPE_CHECKING:
    from caba._workflow.store.api import Store

_Command = TypeVar("_Command", bound=Callable[..., Any])

store_option = click.option(
    "--store",
    "root",
    metavar="DIR",
    envvar="CABA_STORE",
    help="The folder of caba.toml.  [default: here or above]",
)
key_option = click.option(
    "--key",
    metavar="FILE",
    envvar="CABA_KEY_FILE",
    help="The signing key (PEM).  [default: $CABA_SIGNING_KEY, or your own]",
)
(device_option,) = setting_options(gating=False, among={"device"})
trust_option = click.option(
    "--trust-pickle",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, given: context.meta.update(trust_pickle=given),
    help="Load pickles, which run whatever code is in them.",
)


def trusts_pickles() -> bool:
    """Whether this command was given `trust_option`."""
    return bool(click.get_current_context().meta.get("trust_pickle"))


def reason_option(*, required: bool) -> Callable[[_Command], _Command]:
    """`--reason`."""
    return click.option("--reason", metavar="TEXT", required=required, help="Why, for the record.")


def reading(command: _Command) -> _Command:
    """Add `root` and `as_json`."""
    return store_option(json_option(command))


def writing(command: _Command) -> _Command:
    """Add `key` too."""
    return key_option(reading(command))


def open_store(root: str | Path | None, key: str | None = None) -> "Store":
    """The store that the options name."""
    from caba._workflow.store.api import Store

    return Store(root, key=key, trust_pickle=trusts_pickles())
