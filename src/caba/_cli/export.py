"""`caba export`."""

import click

from caba._cli.output import console, print_json, printable
from caba._cli.store_options import open_store, reading


@click.command("export")
@click.argument("out", metavar="DIR")
@click.option("--staged", is_flag=True, help="The staged model, to evaluate.")
@click.option(
    "--requested", is_flag=True, help="DIR/request.json, and DIR/NAME for each model that it names."
)
@click.option(
    "--model", "--version", metavar="NAME", help="A version such as v3, candidate-ENTRY or staged-ENTRY."
)
@click.option("--base", is_flag=True, help="The checkpoint under that model, if it is an adapter.")
@reading
def command(
    out: str, staged: bool, requested: bool, model: str | None, base: bool, root: str | None, as_json: bool
) -> None:
    """Write the serving model, and its receipt, to a folder.

    An earlier export there is replaced in one step. A folder that holds anything else is refused.
    """
    if staged + requested + bool(model) > 1 or (requested and base):
        raise click.UsageError("Give one of --staged, --requested and --model. --base goes with one model.")
    model = "staged" if staged else "requested" if requested else model or "serving"
    written = open_store(root).export(out, model, base=base)
    if as_json:
        print_json(written)
        return
    if request := written.get("request"):
        console().print(printable(f"Wrote {', '.join(request['models'])} and request.json to {out}."))
        return
    name = "the staged model" if written["model"] == "staged" else written["model"]
    adapter = f" It is an adapter on {written['base']}." if written["base"] else ""
    console().print(printable(f"Wrote {name} and its receipt to {out}.{adapter}"))
