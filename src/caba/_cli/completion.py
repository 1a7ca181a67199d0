"""`caba completion`."""

import click
from click import shell_completion

from caba._cli.output import json_option, print_json

_NOT_PATHS = ("TEXT", "NAME", "TAG", "N", "X", "URL", "VERSION", "ENTRY")


@click.command("completion", short_help="Print the script that completes caba's commands in a shell.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@json_option
def command(shell: str, as_json: bool) -> None:
    """Print the script that completes commands, options, choices and paths.

    \b
    bash, in ~/.bashrc:  eval "$(caba completion bash)"
    zsh, in ~/.zshrc:    eval "$(caba completion zsh)"
    fish, once:          caba completion fish > ~/.config/fish/completions/caba.fish
    """  # noqa: D301 - Click reads the backspace.
    completer = shell_completion.get_completion_class(shell)
    assert completer  # noqa: S101 - Click has all three.
    script = completer(click.get_current_context().find_root().command, {}, "caba", "_CABA_COMPLETE").source()
    if as_json:
        print_json({"script": script})
    else:
        click.echo(script)


def offer_paths(command: click.Command) -> None:
    """Complete models and results as paths. They are parsed as text, since they may be hub names too."""
    for parameter in command.params:
        if parameter.type is click.STRING and (parameter.metavar or "").strip("[].") not in _NOT_PATHS:
            parameter.type = click.Path(readable=False)
    for each in getattr(command, "commands", {}).values():
        offer_paths(each)
