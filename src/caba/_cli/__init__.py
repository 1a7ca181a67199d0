"""The command line: a thin layer over the Python verbs.

Each command is a module with a `command`. It imports its verb when it runs, so that help loads nothing
heavy.
"""

import atexit
import gc as collector
import importlib
import io
import re
import sys
from difflib import get_close_matches

import click

from caba._cli.output import fail
from caba._errors import CabaError, unusable

_SURROGATE = re.compile("[\ud800-\udfff]")
_SECTIONS = {
    "Start here": ["demo", "completion"],
    "Retention: how far an update drifts": ["drift", "gate", "bounds", "verify"],
    "Repair: keep the skill, lose the drift": ["repair", "calibrate"],
    "Utility: whether it is better, and no worse elsewhere": ["compare", "plan"],
    "A store: say what is protected": ["init", "anchors", "tasks"],
    "A store: decide an update with both keys": ["propose", "admit", "withdraw", "export"],
    "A store: read, check and undo": [
        "status",
        "log",
        "show",
        "report",
        "opportunities",
        "rollback",
        "override",
        "gc",
    ],
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:  # noqa: ARG002
        return [name for names in _SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"caba._cli.{cmd_name}").command
        if ctx.resilient_parsing:
            from caba._cli.completion import offer_paths

            offer_paths(command)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        close = get_close_matches(args[0].lower(), self.list_commands(ctx), 1)
        if close and close != args[:1] and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = [(name, self.get_command(ctx, name)) for name in names]
            with formatter.section(title):
                formatter.write_dl([(f"{name:13}", c.get_short_help_str(80)) for name, c in commands if c])

    def invoke(self, ctx: click.Context) -> object:
        # Read before parsing, so that a usage error is JSON too.
        as_json = "--json" in ctx.args
        try:
            if garbled := next((word for word in ctx.args if _SURROGATE.search(word)), None):
                raise CabaError(f"{garbled!r} is not UTF-8, so no receipt could name it. Rename it.")
            return super().invoke(ctx)
        except CabaError as error:
            fail(error, as_json=as_json)
        except MemoryError:
            fail(
                CabaError("There is not enough memory. Use fewer anchors, or a larger machine."),
                as_json=as_json,
            )
        except BrokenPipeError:
            raise
        except OSError as error:
            fail(unusable(error), as_json=as_json)
        except click.UsageError as error:
            if not as_json:
                raise
            fail(CabaError(error.format_message()), as_json=True)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="caba")
def main() -> None:
    """Decide how much of a model update may ship.

    Exit status: 0 accept or done, 2 bad usage or input, 3 reject, 4 defer, 5 verification failed.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing torch and transformers makes a million objects, and sweeping them costs over a second.
    collector.set_threshold(50_000)
    atexit.register(collector.freeze)
