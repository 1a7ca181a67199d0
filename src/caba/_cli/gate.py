"""`caba gate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caba._cli.output import EXIT_STATUS, console, print_json, print_verdict, printable, progress_bar, table
from caba._cli.retention_options import MODELS_HELP, with_models_and
from caba._cli.retention_view import drift_facts, print_facts, print_worst

if TYPE_CHECKING:
    from caba._workflow.gate import GateResult


@click.command("gate", epilog=MODELS_HELP)
@with_models_and(
    click.option(
        "--out",
        required=True,
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="A new folder for the model and receipt.json.",
    ),
    click.option("--budget", default=0.05, help="The most KL, in nats, at any scored position."),
    click.option("--grid", default=0.05, help="The spacing of the steps that are tried."),
    click.option("--min-step", default=0.0, help="Reject sooner than keep a smaller step."),
    click.option("--trace", is_flag=True, help="Measure every step in full. Slower; the same answer."),
    click.option("--key", metavar="FILE", help="Sign the receipt with this Ed25519 private key (PEM)."),
    click.option(
        "--max-rank", type=int, help="The largest rank of a shipped adapter.  [default: the inputs' larger]"
    ),
    click.option(
        "--allow-empty-anchors", is_flag=True, help="Pass an update unchecked if there are no anchors."
    ),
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
        print_json(fields | written | {"limits": record["limits"]})
    else:
        _show(result, out, record)
    raise SystemExit(EXIT_STATUS[result.verdict])


def _show(result: "GateResult", out: Path, record: dict[str, Any]) -> None:
    print_verdict(result.verdict, result.reason)
    console().print()
    bound = "" if result.candidate_kl_exact else "at least "
    hint = "" if result.candidate_kl_exact else " (caba drift measures it in full)"
    whole = {"Whole candidate": f"{bound}{result.candidate_kl:.4g} nats{hint}"} if 0 < result.step < 1 else {}
    measured = drift_facts(result.drift)
    if not result.step:
        measured = {"Whole candidate": f"worst KL {measured.pop('Worst KL')}", **measured}
    allowance = f"less {result.allowance:.2g} for rounding ({record['arithmetic']['allowance_is']})"
    print_facts(
        {
            "Step kept": f"{result.step:g}",
            "Budget": f"{result.budget:g} nats, {allowance}",
            **measured,
            **whole,
        }
    )
    print_worst(
        result.drift,
        f"Worst anchors at step {result.step:g}" if result.step else "Worst anchors of the whole candidate",
    )
    if result.trace:
        curve = table("Step", "Worst KL", "Anchor", "Fits", numeric=("Step", "Worst KL"))
        for point in result.trace:
            fits = "yes" if point.kl + result.allowance <= result.budget else "no"
            curve.add_row(f"{point.step:g}", f"{point.kl:.4g}", printable(point.anchor), fits)
        console().print()
        console().print(curve)
    receipt = f"{'a signed' if record['signer'] else 'a'} receipt"
    wrote = (
        f"Wrote the model and {receipt} to {out}" if result.step else f"Wrote {receipt} and no model to {out}"
    )
    console().print(f"\n{printable(wrote)} (decided in {result.seconds:.2g} s).")
    console().print(" ".join(record["limits"] if result.step else record["limits"][:1]), style="dim")
