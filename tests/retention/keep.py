"""Write the kept receipts of today's format: python -m tests.retention.keep

Later releases must verify them as they are, so run this only for a format that has not been released.
"""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import caba

KEPT = Path(__file__).parent / "kept_receipts"

if __name__ == "__main__":
    current, candidate = caba.Head([[1.0], [0.0]], [0.0, 0.0]), caba.Head([[2.0], [0.0]], [0.0, 0.0])
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        caba.Store.init(current, key="key.pem")  # It makes the key.
        shutil.copy("key.pub", KEPT / "signer.pub")
        for verdict, budget in (("accept", 0.05), ("reject", 0.0)):
            shutil.rmtree(out := KEPT / f"v1-{verdict}", ignore_errors=True)
            caba.gate(current, candidate, [[0.5], [1.0]], budget=budget, out=out, key="key.pem")
