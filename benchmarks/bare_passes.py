"""The gate's floor: both models' logits at every scored position, on caba's fastest path, and nothing else.

python benchmarks/bare_passes.py BASE LORA ANCHORS.jsonl
"""

import json
import sys
import time

import numpy as np

# No public verb stops short of comparing the logits.
from caba._models.kinds import open_update
from caba._models.update import Settings

update = open_update(*sys.argv[1:], Settings(), allow_empty=False)
start = time.perf_counter()
for model in (update.path.current, update.path.candidate):
    for batch in update.layout.batches(np.arange(len(update.anchors))):
        for _ in model.predict(batch):
            pass
print(json.dumps({"seconds": time.perf_counter() - start}))
