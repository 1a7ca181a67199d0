"""The language-model gate beside a stock loop, in one run.

    python benchmarks/language_gate.py BASE LORA ANCHORS.jsonl --stock stock_gate.py

The stock script takes the same three inputs and --budget, measures all 20 steps with transformers and PEFT,
and prints {"step", "seconds", "trace": {step: [worst KL, anchor]}}. Its curve gives the right answer at
every budget, and its time does not depend on the budget.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from processes import CABA, timed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("base")
parser.add_argument("lora")
parser.add_argument("anchors", type=Path)
parser.add_argument("--stock", required=True)
parser.add_argument("--budgets", type=float, nargs="+", default=[0.05, 0.2, 7, 20])
args = parser.parse_args()


def gate(anchors, budget):
    with tempfile.TemporaryDirectory() as out:
        options = ["--anchors", anchors, "--out", out, "--budget", budget, "--json"]
        return timed(*CABA, "gate", args.base, args.lora, *options)


stock = timed(sys.executable, args.stock, args.base, args.lora, args.anchors)
curve = {float(step): worst for step, worst in stock.json["trace"].items()}
print("run                    step  worst KL  gate s  faster  process s  faster  peak MB")
print(
    f"{'stock loop':38}{stock.json['seconds']:7.1f}{stock.seconds:19.1f}{stock.megabytes:17.0f}", flush=True
)
for budget in args.budgets:
    run = gate(args.anchors, budget)
    step, worst, seconds = (run.json[name] for name in ("step", "worst_kl", "seconds"))
    expected = max((s for s, (kl, _) in curve.items() if kl <= budget), default=0)
    kl, anchor = curve[expected or 1]
    if (step, run.json["worst_anchor"]) != (expected, anchor) or abs(worst - kl) > 1e-3 * kl:
        raise SystemExit(
            f"Budget {budget}: the stock loop keeps {expected}, with {kl} at {anchor}: {run.text}"
        )
    gate_ratio, process_ratio = stock.json["seconds"] / seconds, stock.seconds / run.seconds
    print(
        f"caba, budget {budget:<8g}{step:6g}{worst:10.4f}{seconds:8.1f}{gate_ratio:7.1f}×"
        f"{run.seconds:11.1f}{process_ratio:7.1f}×{run.megabytes:9.0f}",
        flush=True,
    )

rows = [json.loads(line) for line in args.anchors.read_text(encoding="utf-8").splitlines()]
with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as tenfold:
    # Copies go in a different order each time, so that no two batches are alike.
    for copy in range(10):
        tenfold.writelines(
            json.dumps(row | {"id": f"{row['id']}/{copy}"}) + "\n" for row in rows[copy:] + rows[:copy]
        )
    tenfold.flush()
    run = gate(tenfold.name, args.budgets[-1])
step, worst, seconds = (run.json[name] for name in ("step", "worst_kl", "seconds"))
print(f"{'caba, 10× anchors':21}{step:6g}{worst:10.4f}{seconds:8.1f}{run.seconds:19.1f}{run.megabytes:17.0f}")
