"""A long history's `status` and `verify`, and a language model's `propose`, cold and warm.

python benchmarks/store.py history [--entries 10000]
python benchmarks/store.py language BASE LORA ANCHORS.jsonl [--budget 20] [--later]
"""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from processes import CABA, timed

import caba


def build(root, key, entries):
    """Real decisions of both keys: each is a proposal and an admission, and nine in ten ship a version."""
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(3, 8))
    store = caba.Store.init(caba.Head(weight, np.zeros(3)), root, key=key)
    store.add_anchors(rng.normal(size=(50, 8)))
    store.add_task("old", evidence="benchmark")
    store.add_task("later", pending=True)
    for week in range(entries // 2 - 2):
        request = store.propose(caba.Head(weight + 0.02 * rng.normal(size=(3, 8)), np.zeros(3))).request
        scores = {name: {"old": np.ones(20)} for name in request["models"]}
        store.admit(scores | {"staged": {"old": np.full(20, float(week % 10 > 0))}})


def history(args, scratch):
    root = args.keep or scratch
    options = ["--store", root / "model", "--json"]
    if not (root / "model").exists():
        build(root / "model", root / "key.pem", args.entries)
    for command, runs in ((["status"], 9), (["verify", "--key", root / "key.pem"], 3)):
        times = [timed(*CABA, *command, *options) for _ in range(runs)]
        median = statistics.median(run.seconds for run in times)
        print(f"{command[0]:8}{times[0].json['entries']:,} entries  {median:.2f} s, the median of {runs}")


def language(args, scratch):
    options = ["--store", scratch / "model", "--key", scratch / "key.pem", "--json"]
    timed(*CABA, "init", args.base, "--budget", args.budget, *options)
    timed(*CABA, "anchors", "add", args.anchors, *options)
    if args.later:
        half = shutil.copytree(args.lora, scratch / "half", copy_function=shutil.copyfile)
        config = json.loads((half / "adapter_config.json").read_text())
        (half / "adapter_config.json").write_text(
            json.dumps(config | {"lora_alpha": config["lora_alpha"] / 2})
        )
        timed(*CABA, "override", half, "--reason", "v1 serves, and v0 is the reference", *options)
    # Each proposal only stages, so that both have the same serving model and the same answer.
    cold, warm = (timed(*CABA, "propose", args.lora, "--new-task", "new", *options) for _ in range(2))
    if any(cold.json[name] != warm.json[name] for name in ("step", "worst_anchor")):
        raise SystemExit(f"They disagree:\n{cold.text}\n{warm.text}")
    print("run   step  worst KL  gate s  process s")
    for name, run in (("cold", cold), ("warm", warm)):
        step, worst, seconds = (run.json[name] for name in ("step", "worst_kl", "seconds"))
        print(f"{name}{step:6g}{worst:10.4f}{seconds:8.1f}{run.seconds:11.1f}")
    gate, process = cold.json["seconds"] / warm.json["seconds"], cold.seconds / warm.seconds
    print(f"{'faster':20}{gate:7.2f}×{process:10.2f}×")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parts = parser.add_subparsers(required=True)
long = parts.add_parser("history")
long.add_argument("--entries", type=int, default=10_000)
long.add_argument("--keep", type=Path, metavar="DIR", help="Build the store here, or reuse the one there.")
long.set_defaults(run=history)
model = parts.add_parser("language")
for argument in ("base", "lora", "anchors"):
    model.add_argument(argument)
model.add_argument("--budget", type=float, default=20)
model.add_argument("--later", action="store_true", help="Half of the adapter serves already.")
model.set_defaults(run=language)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    arguments.run(arguments, Path(folder))
