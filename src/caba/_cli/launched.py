"""`torchrun -m caba`: the first process runs the command, and the others share its anchors."""

import os
import sys
from collections.abc import Callable

from caba._cli.output import fail
from caba._errors import CabaError

_SHARED = {"drift", "gate", "propose"}


def run_launched(main: Callable[[], object]) -> None:
    """Run the command line once, however many processes were started."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or not {"RANK", "MASTER_ADDR"} <= os.environ.keys():
        main()
        return
    leads, arguments = os.environ["RANK"] == "0", sys.argv[1:]
    if not _SHARED & set(arguments[:1]):
        if leads:
            main()
        return
    from caba._workflow.crew import Crew
    from caba._workflow.shards import Hand

    try:
        crew = Crew()
        if leads:
            with crew.lead():
                main()
        else:
            crew.serve(Hand(crew))
    except CabaError as error:
        fail(error, as_json=leads and "--json" in arguments)
