"""Every command, from the command line and from Python, at the usual size and at ten times that.

    python benchmarks/everything.py [--language BASE LORA ANCHORS.jsonl]

The usual size is a head of 561 features and 6 classes with 1,280 anchors, and 1,000 items a task. The command
line's time is the whole process. Python's is the first call in a fresh process, with whatever it imports.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import chdir
from multiprocessing import get_context
from pathlib import Path

from processes import CABA, heading, line, timed, write_rows

MODELS, HEADS = "old.npz new.npz --anchors anchors.npy", "'old.npz', 'new.npz'"
STORE = "caba.Store()"
# Later jobs use what earlier ones wrote.
JOBS = {
    "drift": (f"drift {MODELS}", f"caba.drift({HEADS}, 'anchors.npy')"),
    "gate": (f"gate {MODELS} --out out", f"caba.gate({HEADS}, 'anchors.npy', out='out')"),
    "verify, a receipt": ("verify out", "caba.verify('out')"),
    "bounds": (
        "bounds old.npz out --anchors anchors.npy --radius 30",
        "caba.bounds('old.npz', 'out', anchors='anchors.npy', radius=30)",
    ),
    "repair": (
        "repair old.npz new.npz --task task.npy --rehearsal rehearsal.npy --out repaired",
        f"caba.repair({HEADS}, task='task.npy', rehearsal='rehearsal.npy', out='repaired')",
    ),
    "calibrate": (
        "calibrate old.npz new.npz --development rehearsal.npy --task task.npy",
        f"caba.calibrate({HEADS}, 'rehearsal.npy', task='task.npy')",
    ),
    "compare": (
        "compare old.csv new.csv --new-task new",
        "caba.compare('old.csv', 'new.csv', new_task='new')",
    ),
    "plan": (
        "plan --pilot old.csv new.csv --new-task new",
        "caba.plan(pilot=('old.csv', 'new.csv'), new_task='new')",
    ),
    "init": ("init old.npz", "caba.Store.init('old.npz')"),
    "anchors add": ("anchors add anchors.npy", f"{STORE}.add_anchors('anchors.npy')"),
    "tasks add": ("tasks add old", f"{STORE}.add_task('old')"),
    "propose": (
        "propose new.npz --new-task new --items {items}",
        f"{STORE}.propose('new.npz', new_task='new', items={{items}})",
    ),
    "admit": ("admit staged=new.csv v0=old.csv", f"{STORE}.admit('staged=new.csv', 'v0=old.csv')"),
    "status": ("status", f"{STORE}.status()"),
    "log": ("log", f"{STORE}.log()"),
    "export": ("export serving", f"{STORE}.export('serving')"),
    "report": ("report", f"{STORE}.report()"),
    "verify, a store": ("verify --recompute", f"{STORE}.verify(recompute=True)"),
    "rollback": ("rollback 0 --reason timing", f"{STORE}.rollback(0, reason='timing')"),
    "gc": ("gc", f"{STORE}.gc()"),
}
PYTHON = "import time, caba; start = time.perf_counter(); {}; print(time.perf_counter() - start)"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--language", nargs=3, metavar=("BASE", "LORA", "ANCHORS"))
args = parser.parse_args()


def write_inputs(scale):
    import numpy as np

    rng = np.random.default_rng(1)
    weight, bias = np.float32(0.05 * rng.normal(size=(6, 561))), np.zeros(6, np.float32)
    np.savez("old.npz", weight=weight, bias=bias)
    np.savez("new.npz", weight=weight + np.float32(0.01 * rng.normal(size=weight.shape)), bias=bias)
    for name, shift in (("anchors", 0), ("rehearsal", 0), ("task", 0.5)):
        np.save(f"{name}.npy", rng.standard_normal((1280 * scale, 561), np.float32) + np.float32(shift))
    luck = rng.random(1000 * scale)
    for name, rates in (("old", {"old": 0.9, "new": 0.2}), ("new", {"old": 0.9, "new": 0.8})):
        scores = (
            f"{task},{n},{int(own < rate)}\n" for task, rate in rates.items() for n, own in enumerate(luck)
        )
        Path(f"{name}.csv").write_text("task,item,score\n" + "".join(scores))


def write_conversations(scale):
    """Each copy's questions open with its number, so that copies share no more than other anchors do."""
    rows = []
    for copy in range(scale):
        for row in map(json.loads, conversations):
            question = next(message for message in row["messages"] if message["role"] == "user")
            question["content"] = f"{copy}. " * bool(copy) + question["content"]
            rows.append(row | {"id": f"{row['id']}/{copy}"})
    write_rows(Path("chat.jsonl"), rows)


def cells(command, call, scale, scratch):
    with chdir(scratch / f"{scale}-command"):
        whole = timed(*CABA, *(word.format(items=1000 * scale) for word in command))
    with chdir(scratch / f"{scale}-python"):
        inside = timed(sys.executable, "-c", PYTHON.format(call.format(items=1000 * scale)))
    return (
        f"{whole.seconds:.2f}",
        f"{float(inside.text):.2f}",
        f"{max(whole.megabytes, inside.megabytes):.0f}",
    )


jobs = {name: (command.split(), call) for name, (command, call) in JOBS.items()}
if args.language:
    base, lora = (str(Path(name).resolve()) if Path(name).exists() else name for name in args.language[:2])
    conversations = Path(args.language[2]).read_text(encoding="utf-8").splitlines()
    jobs["gate, a language model"] = (
        ["gate", base, lora, "--anchors", "chat.jsonl", "--out", "adapter", "--budget", "100"],
        f"caba.gate({base!r}, {lora!r}, 'chat.jsonl', out='adapter', budget=100)",
    )
with tempfile.TemporaryDirectory() as temporary:
    scratch = Path(temporary)
    os.environ["CABA_KEY_FILE"] = str(scratch / "key.pem")
    for scale in (1, 10):
        for way in ("command", "python"):
            (folder := scratch / f"{scale}-{way}").mkdir()
            with chdir(folder):
                # Elsewhere, since a child's peak memory starts from its parent's.
                (writer := get_context("fork").Process(target=write_inputs, args=[scale])).start()
                writer.join()
                if args.language:
                    write_conversations(scale)
    heading("Job", "Command, s", "Python, s", "Peak MB", "Ten times: command, s", "Python, s", "Peak MB")
    for name in ("--help", "demo"):
        with chdir(scratch):
            run = timed(*CABA, name)
        line(name, f"{run.seconds:.2f}", "", f"{run.megabytes:.0f}", "", "", "")
    for name, job in jobs.items():
        line(name, *cells(*job, 1, scratch), *cells(*job, 10, scratch))
