"""`python -m caba` is the `caba` command, and can be started by torchrun too."""

from caba._cli import main
from caba._cli.launched import run_launched

run_launched(lambda: main(prog_name="caba"))
