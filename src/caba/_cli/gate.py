"""`caba gate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caba._cli.output import EXIT_STATUS, console, print_json, print_verdict, printable, progress_bar, table
from caba._cli.retention_options import MODELS_HELP, with_models_and
from caba._cli.retention_view import drift_facts, print_facts, print_worst
from caba._retention.rules import Rule

if TYPE_CHECKING:
    from caba._workflow.gate import GateResult


def _tag_budgets(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, float]:
    budgets: dict[str, float] = {}
    for pair in given:
        tag, _, budget = pair.rpartition("=")
        if not tag or tag in budgets:
            raise click.BadParameter(f"{pair!r}: give each tag once, as in safety=0.01.")
        budgets[tag] = click.FLOAT(budget)
    return budgets


@click.command("gate", epilog=MODELS_HELP)
@with_models_and(
    click.option(
        "--out",
        required=True,
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="A new folder for the model and receipt.json.",
    ),
    click.option(
        "--budget", default=0.05, help="The most KL, in nats, at any scored position; see --contract."
    ),
    click.option(
        "--tag-budget",
        "tag_budgets",
        multiple=True,
        callback=_tag_budgets,
        metavar="TAG=X",
        help="Judge this tag's anchors apart, with their own budget. Repeat for more.",
    ),
    click.option("--grid", default=0.05, help="The spacing of the steps that are tried."),
    click.option("--continuous", is_flag=True, help="Find the step to a millionth, on a monotone path."),
    click.option("--min-step", default=0.0, help="Reject sooner than keep a smaller step."),
    click.option("--trace", is_flag=True, help="Measure every step in full. Slower; the same answer."),
    click.option("--key", metavar="FILE", help="Sign the receipt with this Ed25519 private key (PEM)."),
    click.option(
        "--allow-empty-anchors", is_flag=True, help="Pass an update unchecked if there are no anchors."
    ),
    gating=True,
)
def command(as_json: bool, **arguments: Any) -> None:
    """Write the largest part of an update that fits the drift budget.

    This is one update's retention key only: it does not show that the update helps. Exits 0 on an accept
    and 3 on a rejection, which writes a receipt and no model.
    """
    with progress_bar() as progress:
        from caba._workflow.gate import gate

        result = gate(**arguments, progress=progress)
    out, record = arguments["out"], result.receipt["predicate"]
    if as_json:
        fields = {name: value for name, value in vars(result).items() if not name.startswith("_")}
        written = {"model": str(out) if result.step else None, "receipt": str(out / "receipt.json")}
        print_json(fields | written | {"path": result.path, "limits": record["limits"]})
    else:
        _show(result, out, record)
    raise SystemExit(EXIT_STATUS[result.verdict])


def _show(result: "GateResult", out: Path, record: dict[str, Any]) -> None:
    print_verdict(result.verdict, result.reason)
    console().print()
    contract = record["contract"]
    rule = Rule(result.contract, result.divergence, contract["violations"], contract["quantile"])
    bound = "" if result.candidate_kl_exact else "at least "
    hint = "" if result.candidate_kl_exact else " (caba drift measures it in full)"
    whole = (
        {"Whole candidate": f"{bound}{result.candidate_kl:.4g}{rule.unit}{hint}"}
        if 0 < result.step < 1
        else {}
    )
    measured = drift_facts(result.drift, rule)
    if not result.step:
        measured = {
            "Whole candidate": f"worst {rule.label} {measured.pop(f'Worst {rule.label}')}",
            **measured,
        }
    if own := [each for each in record["budgets"] if each["tag"] is not None]:
        measured["By tag"] = ", ".join(f"{b['tag']} {float(b['score']):.3g} of {b['budget']:g}" for b in own)
    allowance = f"less {result.allowance:.2g} for rounding ({record['arithmetic']['allowance_is']})"
    facts = [
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in result.path_facts.items()
    ]
    print_facts(
        {
            **({"Entry kept": result.entry} if result.entry else {"Step kept": f"{result.step:g}"}),
            "Path": ", ".join([result.path, *facts]).replace("_", " "),
            "Budget": f"{result.budget:g}{rule.budget_unit}, {allowance}",
            **measured,
            **whole,
        }
    )
    print_worst(
        result.drift,
        f"Worst anchors at step {result.step:g}" if result.step else "Worst anchors of the whole candidate",
    )
    if result.trace:
        worst, figure = (
            f"Worst {rule.label}",
            ["Contract's figure"] * (rule.name != "worst-position" or bool(own)),
        )
        curve = table("Step", worst, "Anchor", *figure, "Fits", numeric=("Step", worst, *figure))
        for point in result.trace:
            score = [printable(f"{point.tag} " * bool(point.tag) + f"{point.score:.4g}")] * len(figure)
            fits = "yes" if point.fits else "no"
            curve.add_row(f"{point.step:g}", f"{point.kl:.4g}", printable(point.anchor), *score, fits)
        console().print()
        console().print(curve)
    receipt = f"{'a signed' if record['signer'] else 'a'} receipt"
    wrote = (
        f"Wrote the model and {receipt} to {out}" if result.step else f"Wrote {receipt} and no model to {out}"
    )
    console().print(f"\n{printable(wrote)} (decided in {result.seconds:.2g} s).")
    console().print(" ".join(record["limits"] if result.step else record["limits"][:1]), style="dim")
