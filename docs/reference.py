"""Write commands.md and api.md from the code. `make reference` runs this."""

import inspect
import re
from collections import Counter
from dataclasses import fields, is_dataclass
from functools import cached_property
from pathlib import Path

import click

import caba
from caba._cli import main
from caba._workflow.store.outcome import Outcome

NOTICE = "<!-- Written from the code by `make reference`. -->"
STATUSES = {
    "0": "Accept, staged or done",
    "1": "A crash: please report it",
    "2": "Bad usage or input; there is no verdict",
    "3": "Reject",
    "4": "Defer: too little evidence either way",
    "5": "Verification failed",
    "130": "Interrupted",
}


def prose(text):
    """One line that Markdown shows as it is."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"[*<$]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts)


def table(headings, rows):
    lines = [headings, *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    first, *rest = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def leaves(context):
    """The context of each command that runs, in the order of help."""
    group = context.command
    for name in group.list_commands(context):
        own = click.Context(group.get_command(context, name), context, name)
        yield from leaves(own) if isinstance(own.command, click.Group) else [own]


def options(context):
    records = (p.get_help_record(context) for p in context.command.params if isinstance(p, click.Option))
    return [(f"`{flags}`", prose(meaning)) for flags, meaning in filter(None, records)]


def commands():
    contexts = list(leaves(click.Context(main, info_name="caba", **main.context_settings)))
    uses = Counter(option for context in contexts for option in options(context))
    # A flag's usual meaning is given once, and any other in place.
    usual = {option[0]: option for option, count in reversed(uses.most_common()) if count > 1}
    shared = list(usual.values())
    yield f"{NOTICE}\n# Commands"
    yield (
        "`caba COMMAND --help` prints the same. Each command takes `--json`, and then prints one object,\n"
        'or `{"error": ...}`; ∞ and NaN are `"Infinity"` and `"NaN"`. Progress goes to standard error.'
    )
    yield "## Exit status"
    yield table(["Status", "Meaning"], STATUSES.items())
    yield "## Shared options"
    yield table(["Option", "Meaning"], sorted(shared))
    for context in contexts:
        command, own = context.command, options(context)
        usage = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
        yield f"## {context.command_path.removeprefix('caba ')}"
        yield f"`{' '.join([context.command_path, *usage])}`: {prose(command.help.partition(chr(8))[0])}"
        if rows := [option for option in own if option not in shared]:
            yield table(["Option", "Meaning"], rows)
        flags = [re.search(r"--[\w-]+", option[0])[0] for option in own if option in shared]
        if names := [f"`{flag}`" for flag in flags if flag != "--json"]:
            yield f"Shared: {', '.join(names)}."


def signature(name, function):
    """Without annotations, which help() and editors show."""
    parts = []
    for own in inspect.signature(function).parameters.values():
        default = getattr(own.default, "__name__", None) if inspect.isfunction(own.default) else None
        if own.kind is own.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if own.name != "self" and not own.name.startswith("_"):
            parts.append(f"{own.name}={default}" if default else str(own.replace(annotation=own.empty)))
    return f"`{name}({', '.join(parts)})`"


def summary(thing):
    return prose((inspect.getdoc(thing) or "").partition("\n\n")[0])


def members(sort):
    """The names that a result can be asked for."""
    own = [field.name for field in fields(sort)] if is_dataclass(sort) else []
    for name, value in vars(sort).items():
        if isinstance(value, property | cached_property) or inspect.isfunction(value):
            own.append(name + "()" * inspect.isfunction(value))
    return ", ".join(f"`{name}`" for name in own if not name.startswith("_"))


def methods(sort):
    found = ((name, getattr(sort, name)) for name in vars(sort) if not name.startswith("_"))
    return [(signature(name, f), summary(f)) for name, f in found if inspect.isroutine(f) and f.__doc__]


def api():
    things = {name: getattr(caba, name) for name in caba.__all__}
    errors = {name: t for name, t in things.items() if inspect.isclass(t) and issubclass(t, Exception)}
    results = {Outcome}
    yield f"{NOTICE}\n# Python API"
    yield (
        "These are all the names in `caba`; [two integrations](integrations.md) have modules of their own.\n"
        "`help(caba.gate)` and the like describe each argument. Arguments have the meaning of\n"
        "[the commands' options](commands.md), and `**options` are the shared ones."
    )
    yield "## Functions"
    for name, function in things.items():
        if inspect.isfunction(function):
            returned = function.__annotations__["return"]
            results |= {returned} if is_dataclass(returned) else set()
            gives = f" → `{returned.__name__}`" if returned in results else ""
            yield f"### {name}\n\n{signature(name, function)}{gives}\n\n{summary(function)}"
    yield "## Classes"
    for name, sort in things.items():
        if inspect.isclass(sort) and name not in errors and sort not in results:
            yield f"### {name}\n\n{signature(name, sort)}\n\n{summary(sort)}"
            # The rest of a kind's methods serve caba's own kinds.
            if sort is caba.RowKind:
                yield "Its members are listed under [adding a kind](models.md#adding-a-kind)."
            elif rows := methods(sort):
                yield table(["Method", "Job"], rows)
    yield "## Results"
    rows = sorted((f"`{sort.__name__}`", summary(sort), members(sort)) for sort in results)
    yield table(["Type", "Meaning", "Members"], rows)
    yield "## Errors"
    yield table(["Type", "Meaning"], [(f"`{name}`", summary(sort)) for name, sort in errors.items()])


def pages():
    return {f"{write.__name__}.md": "\n\n".join(write()) + "\n" for write in (commands, api)}


if __name__ == "__main__":
    for name, text in pages().items():
        (Path(__file__).parent / name).write_text(text, encoding="utf-8")
