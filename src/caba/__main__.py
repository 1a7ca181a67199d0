"""`python -m caba` is the `caba` command."""

from caba._cli import main

main(prog_name="caba")
