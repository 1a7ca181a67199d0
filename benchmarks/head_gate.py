"""The gate on linear heads, small and large, beside a plain NumPy loop over the same 20 steps.

python benchmarks/head_gate.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from processes import CABA, timed
from scipy.special import log_softmax

import caba

FEATURES, CLASSES = 561, 6
rng = np.random.default_rng(1)
weight, bias = np.float32(0.05 * rng.normal(size=(CLASSES, FEATURES))), np.zeros(CLASSES, np.float32)
direction = np.float32(rng.normal(size=weight.shape))


def plain_loop(moved, anchors):
    rows = np.float64(anchors)
    before = log_softmax(rows @ np.float64(weight).T, axis=1)

    def worst(step):
        after = log_softmax(rows @ np.float64(weight + step * (moved - weight)).T, axis=1)
        return (np.exp(before) * (before - after)).sum(axis=1).max()

    return max((k / 20 for k in range(1, 21) if worst(k / 20) <= 0.05), default=0)


def median_ms(function, *arguments):
    times = []
    for _ in range(100):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def write_anchors(path, count):
    # In pieces: a child process's peak memory starts from its parent's.
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, FEATURES)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, count, 2000):
            file.write(rng.standard_normal((min(2000, count - start), FEATURES), np.float32).data)


print(f"caba --help: {statistics.median(timed(*CABA, '--help').seconds for _ in range(9)):.2f} s\n")
print("From the command line, with the receipt:\n  anchors  file MB  step  gate s  process s  peak MB")
with tempfile.TemporaryDirectory() as scratch:
    old, new, anchors = (Path(scratch, name) for name in ("old.npz", "new.npz", "anchors.npy"))
    np.savez(old, weight=weight, bias=bias)
    np.savez(new, weight=weight + 0.01 * direction, bias=bias)
    for count in (1280, 100_000, 1_000_000):
        write_anchors(anchors, count)
        run = timed(*CABA, "gate", old, new, "--anchors", anchors, "--out", Path(scratch, "out"), "--json")
        print(
            f"{count:9,}{anchors.stat().st_size / 1e6:9.0f}{run.json['step']:6g}{run.json['seconds']:8.3f}"
            f"{run.seconds:11.2f}{run.megabytes:9.0f}"
        )

print("\nFrom Python, 1,280 anchors, median of 100:\nstep  caba ms  plain loop ms")
anchors = rng.standard_normal((1280, FEATURES), np.float32)
for distance in (0.001, 0.01, 0.05, 1):
    moved = weight + distance * direction
    heads = caba.Head(weight, bias), caba.Head(moved, bias)
    step = caba.gate(*heads, anchors).step
    if step != plain_loop(moved, anchors):
        raise SystemExit("The plain loop keeps another step.")
    print(
        f"{step:4g}{median_ms(caba.gate, *heads, anchors):9.1f}{median_ms(plain_loop, moved, anchors):15.1f}"
    )
