r"""The language-model gate beside its rivals, in one run. It prints Markdown, and fails if answers differ.

    python benchmarks/language_gate.py BASE LORA ANCHORS.jsonl --stock stock_gate.py \
        --llama llama-perplexity --converter to_gguf.py

The stock script takes the same three inputs, measures all 20 steps with transformers and PEFT, and prints
{"step", "seconds", "trace": {step: [worst KL, anchor]}}. Its curve gives the right answer at every budget,
and its time does not depend on the budget. With `--search bisect` it bisects. The converter takes a
checkpoint's folder, the GGUF file to write, and "f32". A part whose program is not given is left out.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from processes import CABA, heading, line, timed, write_rows

HERE, PARTS = Path(__file__).parent, ["gate", "llama", "sharing"]
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("base")
parser.add_argument("lora")
parser.add_argument("anchors", type=Path)
parser.add_argument("--stock")
parser.add_argument("--llama")
parser.add_argument("--converter")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--budgets", type=float, nargs="+", default=[0.05, 0.2, 7, 20])
parser.add_argument("--windows", type=int, default=64, help="Of 512 tokens each, for llama.cpp.")
parser.add_argument("--tools", type=int, default=21, help="In the shared system prompt, of 48 tokens each.")
parser.add_argument("--sharing-budget", type=float, default=100)
parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep llama.cpp's inputs here, or reuse them.")
args = parser.parse_args()
inputs = args.base, args.lora, args.anchors


def gate(anchors, budget):
    with tempfile.TemporaryDirectory() as out:
        options = ["--anchors", anchors, "--out", out, "--budget", budget, "--json"]
        return timed(*CABA, "gate", args.base, args.lora, *options)


def filled_store(folder):
    """A function that proposes the candidate at a budget, and the bytes kept for each scored token."""
    options = ["--store", folder, "--key", folder.with_suffix(".pem"), "--json"]
    timed(*CABA, "init", args.base, *options)
    timed(*CABA, "anchors", "add", args.anchors, *options)

    def propose(budget):
        contract = folder / "caba.toml"
        contract.write_text(re.sub(r"(?m)^budget = \S+", f"budget = {budget}", contract.read_text()))
        # It only stages, so the serving model stays.
        return timed(*CABA, "propose", args.lora, "--new-task", "new", *options)

    positions = propose(1e-3).json["drift"][
        "positions"
    ]  # A rejection keeps the serving model's outputs alone.
    kept = sum(path.stat().st_size for path in folder.rglob("cache/kept/*/*"))
    return propose, kept / positions


def against_stock(scratch):
    stock = timed(sys.executable, args.stock, *inputs)
    bisection = timed(sys.executable, args.stock, *inputs, "--search", "bisect")
    bare = timed(sys.executable, HERE / "bare_passes.py", *inputs)
    curve = {float(step): worst for step, worst in stock.json["trace"].items()}
    heading(
        "Run",
        "Step kept",
        "Gate, s",
        "Faster than the loop",
        "Than bisection",
        "Of the floor",
        "Process, s",
        "Peak MB",
    )
    for name, run in (("Stock loop", stock), ("Its bisection", bisection), ("The floor", bare)):
        line(name, "", f"{run.json['seconds']:.1f}", "", "", "", f"{run.seconds:.1f}", f"{run.megabytes:.0f}")

    def report(name, budget, run):
        step, worst, seconds = (run.json[name] for name in ("step", "worst_kl", "seconds"))
        expected = max((s for s, (kl, _) in curve.items() if kl <= budget), default=0)
        kl, anchor = curve[expected or 1]
        if step != expected or not run.json["worst_anchor"].endswith(anchor) or abs(worst - kl) > 1e-3 * kl:
            raise SystemExit(
                f"Budget {budget}: the stock loop keeps {expected}, {kl} at {anchor}: {run.text}"
            )
        ratios = [f"{rival.json['seconds'] / seconds:.1f}×" for rival in (stock, bisection)]
        floor, process = f"{seconds / bare.json['seconds']:.2f}×", f"{run.seconds:.1f}"
        kept = f"{step:g}" if step else "None"
        line(
            f"{name}, budget {budget:g}",
            kept,
            f"{seconds:.1f}",
            *ratios,
            floor,
            process,
            f"{run.megabytes:.0f}",
        )

    for budget in args.budgets:
        report("Cold", budget, gate(args.anchors, budget))
    propose, kept = filled_store(scratch / "store")
    for budget in args.budgets:
        report("Warm", budget, propose(budget))
    print(f"\nA store keeps {kept:,.0f} bytes for each scored token.")


def against_llama(scratch):
    folder = args.keep or scratch
    if not (folder / "text.txt").exists():
        timed(sys.executable, HERE / "llama_inputs.py", *inputs, args.converter, folder, args.windows)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    logits = scratch / "base.kld"
    options = ["-f", folder / "text.txt", "-c", 512, "-t", cores, "--kl-divergence-base", logits]
    first = timed(args.llama, "-m", folder / "base.gguf", *options, quiet=True)
    second = timed(args.llama, "-m", folder / "merged.gguf", *options, "--kl-divergence", quiet=True)
    own = timed(*CABA, "drift", args.base, folder / "merged", "--anchors", folder / "windows.jsonl", "--json")
    kl, positions = float(re.search(r"Mean +KLD: +(\S+)", second.text)[1]), own.json["positions"]
    if positions != 255 * own.json["anchors"] or abs(own.json["mean_kl"] - kl) > 0.02 * kl:
        raise SystemExit(f"llama.cpp finds a mean KL of {kl}: {own.text}")
    both = first.seconds + second.seconds
    heading(f"{512 * own.json['anchors']:,} tokens", "Mean KL", "Process, s", "Faster", "Peak MB")
    peak = max(first.megabytes, second.megabytes)
    line("llama.cpp, base run and comparison", f"{kl:.4f}", f"{both:.1f}", "", f"{peak:.0f}")
    figures = f"{own.json['mean_kl']:.4f}", f"{own.seconds:.1f}", f"{both / own.seconds:.1f}×"
    line("`caba drift`", *figures, f"{own.megabytes:.0f}")
    print(f"\nllama.cpp keeps {logits.stat().st_size / positions:,.0f} bytes for each scored token.")


def sharing(scratch):
    """Without sharing, each prompt opens with another number, so the lengths are the same."""
    rows = list(map(json.loads, args.anchors.read_text(encoding="utf-8").splitlines()))
    arguments = {"id": {"type": "string"}, "limit": {"type": "integer"}}
    tools = "\n".join(
        json.dumps(
            {"name": f"look_up_{n}", "description": f"Finds a record in table {n}.", "parameters": arguments}
        )
        for n in range(args.tools)
    )
    runs = {}
    for name, numbers in (("Shared", [0] * len(rows)), ("Not shared", range(len(rows)))):
        prompts = [{"role": "system", "content": f"{n:03} You have these tools:\n{tools}"} for n in numbers]
        prompted = [r | {"messages": [p, *r["messages"][1:]]} for r, p in zip(rows, prompts, strict=True)]
        runs[name] = gate(write_rows(scratch / "prompted.jsonl", prompted), args.sharing_budget)
    heading("System prompt", "Step kept", "Gate, s", "Faster", "Peak MB")
    for name, run in runs.items():
        seconds, slowest = run.json["seconds"], runs["Not shared"].json["seconds"]
        line(
            name,
            f"{run.json['step']:g}",
            f"{seconds:.1f}",
            f"{slowest / seconds:.1f}×",
            f"{run.megabytes:.0f}",
        )


parts = {"gate": args.stock and against_stock, "llama": args.llama and against_llama, "sharing": sharing}
for part in filter(None, map(parts.get, args.parts)):
    with tempfile.TemporaryDirectory() as temporary:
        part(Path(temporary))
