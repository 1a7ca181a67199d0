"""Wall time of the utility key, from the command line and from Python: the median of five runs.

python benchmarks/utility_speed.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import caba

RANDOM = np.random.default_rng(0)


def seconds(work, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "caba", *map(str, arguments)], capture_output=True, check=False
    )
    if done.returncode not in (0, 3, 4):
        raise RuntimeError(done.stderr.decode())


def scores(size, real):
    if real:
        before = RANDOM.random(size)
        return before, np.clip(before + RANDOM.normal(0, 0.1, size), 0, 1)
    before = RANDOM.random(size) < 0.7
    return before.astype(int), (before ^ (RANDOM.random(size) < 0.05)).astype(int)


def write_results(folder, tasks, pairs, real):
    """Two CSV files whose rows are in different orders."""
    index, paths = np.arange(pairs), [folder / "baseline.csv", folder / "candidate.csv"]
    names = {"task": [f"task-{n}" for n in index % tasks], "item": [f"item-{n}" for n in index]}
    for seed, (path, score) in enumerate(zip(paths, scores(pairs, real), strict=True)):
        pl.DataFrame({**names, "score": score}).sample(fraction=1, shuffle=True, seed=seed).write_csv(path)
    return paths


def recursion(differences, threshold):
    """Gaffke's p-value by the exact recursion, vectorised over each anti-diagonal."""
    a = differences[differences > threshold] - threshold
    b = np.append(threshold - differences[differences < threshold], 1 + threshold)[::-1].copy()
    front = np.zeros(len(a) + 1)
    front[0] = 1
    for diagonal in range(len(a) + len(b) - 1):
        low, high = max(0, diagonal - len(b) + 1), min(len(a), diagonal + 1)
        gains, losses = a[low:high], b[len(b) - 1 - diagonal + low :][: high - low]
        front[low + 1 : high + 1] = (losses * front[low:high] + gains * front[low + 1 : high + 1]) / (
            gains + losses
        )
    return front[-1]


def main():
    print("| Work | Seconds |\n|---|---:|")
    with tempfile.TemporaryDirectory() as folder:
        for tasks, pairs, real in [
            (3, 900, False),
            (100, 10**6, False),
            (1, 10**5, True),
            (100, 10**5, True),
        ]:
            paths = write_results(Path(folder), tasks, pairs, real)
            name = (
                f"{pairs:,} {'real-valued' if real else 'pass/fail'} pairs, {tasks} task{'s' * (tasks > 1)}"
            )
            print(f"| `caba compare`, {name} | {seconds(lambda p=paths: command('compare', *p)):.2f} |")
    print(
        f"| `caba plan`, 10 tasks | {seconds(lambda: command('plan', '--protected', 9, '--gain', 0.2)):.2f} |"
    )

    def ten_tasks():
        return [
            dict(zip("abcdefghij", side, strict=True))
            for side in zip(*(scores(1000, False) for _ in range(10)), strict=True)
        ]

    results = [ten_tasks() for _ in range(200)]
    each = seconds(lambda: [caba.compare(*pair) for pair in results], repeats=1) / len(results)
    print(f"| `caba.compare`, a verdict on 10 arrays of 1,000 pairs | {each:.4f} |")
    live = seconds(lambda: caba.LiveTest(lambda *_: 1, 0, 1, protected=["a"], margin=0).run(budget=100_000))
    print(f"| `caba.LiveTest`, its own work for 100,000 episodes | {live:.2f} |")

    before, after = scores(100_000, True)
    result = caba.compare({"a": before}, {"a": after})
    bound = seconds(lambda: caba.compare({"a": before}, {"a": after})["a"].lower)
    print(f"| `caba.compare`, a verdict and lower bound on 100,000 real-valued pairs | {bound:.3f} |")
    start = time.perf_counter()
    exact = recursion(after - before, result["a"].lower)
    print(f"| The exact recursion, one p-value on the same pairs | {time.perf_counter() - start:.1f} |")
    print(f"\nAt that bound the recursion gives p = {exact:.12f}; the level is {result.levels.accept:.12f}.")


if __name__ == "__main__":
    main()
