"""`caba verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caba._cli.output import print_json, progress_bar
from caba._cli.retention_view import print_facts
from caba._cli.store_options import device_option, open_store, trust_option, writing

if TYPE_CHECKING:
    from caba._workflow.store.checking import StoreVerification

_SIGNERS = {
    "trusted": "trusted: {}",
    "unchecked": "NOT CHECKED: signed by {}. Give the key that you trust with --trust.",
    "unsigned": "none: anyone could have written this receipt. Sign with caba gate --key.",
}


@click.command("verify")
@click.argument("receipt", required=False)
@click.option(
    "--trust",
    multiple=True,
    metavar="FILE",
    envvar="CABA_TRUST",
    type=click.Path(),
    help="Require a signature by this public key (PEM). Repeatable.",
)
@click.option("--model", metavar="DIR", help="The shipped model's folder, if it is not the receipt's.")
@click.option(
    "--checkpoint", metavar="FILE", help="An entry kept elsewhere, which the history must still hold."
)
@click.option("--save-checkpoint", metavar="FILE", help="Write the last entry here, if all is well.")
@click.option("--recompute", is_flag=True, help="Measure and judge the store's decisions again.")
@click.option(
    "--entry", "entries", type=int, multiple=True, metavar="N", help="Recompute only this one. Repeatable."
)
@device_option
@trust_option
@writing
def command(
    receipt: str | None,
    trust: tuple[str, ...],
    model: str | None,
    entries: tuple[int, ...],
    root: str | None,
    key: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Check a store's history, or one receipt and its model.

    RECEIPT is receipt.json or its folder, as caba gate or caba export wrote it. Exits 5 if anything has
    changed. A removed tail of the history shows only against a --checkpoint.
    """
    if receipt and (Path(receipt, "caba.toml").is_file() or Path(receipt).name in (".caba", "caba.toml")):
        root, receipt = receipt, None
    options["recompute"] = entries or options["recompute"]
    if receipt is not None:
        if any(options.values()):
            raise click.UsageError("Checkpoints and --recompute are for a store. Leave out the receipt.")
        _verify_receipt(receipt, trust, model, as_json)
        return
    if model:
        raise click.UsageError("--model goes with a receipt.")
    with progress_bar() as progress:
        result = open_store(root, key).verify(trust=trust, **options, progress=progress)
    if as_json:
        print_json({"integrity": "intact", **vars(result)})
    else:
        print_facts(_store_facts(result, options["save_checkpoint"]))


def _store_facts(result: "StoreVerification", saved: str | None) -> dict[str, str]:
    checkpoint = "none given, so a removed tail would not show. Keep one with --save-checkpoint."
    if result.checkpoint is not None or saved:
        agrees = [f"agrees at entry {result.checkpoint}"] * (result.checkpoint is not None)
        checkpoint = "; ".join(agrees + [f"saved entry {result.entries - 1} to {saved}"] * bool(saved))
    facts = {
        "Integrity": f"{result.entries:,} entries and {result.files:,} files are intact",
        "Signer": _SIGNERS[result.signer].format(", ".join(result.signers)),
        "Checkpoint": checkpoint,
    }
    if result.recomputed is not None:
        facts["Recomputed"] = f"{len(result.recomputed):,} decisions came out the same"
    for why in dict.fromkeys(result.not_recomputed.values()):
        numbers = [str(number) for number, own in result.not_recomputed.items() if own == why]
        facts["Not recomputed"] = f"{facts.get('Not recomputed', '')}Entry {', '.join(numbers)}: {why}. "
    return facts


def _verify_receipt(receipt: str, trust: tuple[str, ...], model: str | None, as_json: bool) -> None:
    from caba._workflow.verify import verify

    result = verify(receipt, trust=trust, model=model)
    if as_json:
        print_json({"integrity": "intact", **vars(result)})
        return
    files = f", and so {'is its file' if result.files == 1 else f'are its {result.files} files'}" * bool(
        result.files
    )
    step = "" if result.step is None else f", step {result.step:g}"
    print_facts(
        {
            "Integrity": f"the receipt is intact{files}",
            "Signer": _SIGNERS[result.signer].format(result.public_key),
            "Decision": f"{result.verdict}{step}, on {result.receipt['predicate']['created'][:10]}",
        }
    )
