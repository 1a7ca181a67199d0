"""`caba verify`."""

import click

from caba._cli.output import json_option, print_json
from caba._cli.retention_view import print_facts

_SIGNERS = {
    "trusted": "trusted: {}",
    "unchecked": "NOT CHECKED: signed by {}. Give the key that you trust with --trust.",
    "unsigned": "none: anyone could have written this receipt. Sign with caba gate --key.",
}


@click.command("verify")
@click.argument("receipt")
@click.option(
    "--trust", multiple=True, metavar="FILE", help="Require a signature by this public key (PEM). Repeatable."
)
@click.option("--model", metavar="DIR", help="The shipped model's folder, if it is not the receipt's.")
@json_option
def command(receipt: str, trust: tuple[str, ...], model: str | None, as_json: bool) -> None:
    """Check a receipt, its signer and the model beside it.

    RECEIPT is receipt.json or its folder. Exits 5 if anything has changed. Nothing is measured again, and the
    receipt of a rejection verifies too.
    """
    from caba._workflow.verify import verify

    result = verify(receipt, trust=trust, model=model)
    if as_json:
        print_json({"integrity": "intact", **vars(result)})
        return
    files = f", and so {'is its file' if result.files == 1 else f'are its {result.files} files'}" * bool(
        result.files
    )
    print_facts(
        {
            "Integrity": f"the receipt is intact{files}",
            "Signer": _SIGNERS[result.signer].format(result.public_key),
            "Decision": f"{result.verdict}, step {result.step:g}, on {result.receipt['predicate']['created'][:10]}",
        }
    )
