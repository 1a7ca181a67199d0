"""Timing a whole process, and printing the figures as Markdown."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

CABA = [sys.executable, "-m", "caba"]


@dataclass
class Timed:
    """A finished process: what it printed, its wall time and its peak resident memory."""

    text: str
    seconds: float
    megabytes: float

    @property
    def json(self):
        return json.loads(self.text)


def timed(*command, quiet=False):
    errors = subprocess.DEVNULL if quiet else None
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True
    ) as process:
        text = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in {0, 3}:
        raise SystemExit(f"Failed: {command}")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return Timed(text, time.perf_counter() - start, kilobytes * 1024 / 1e6)


def heading(*columns):
    print()
    line(*columns)
    print("|---" * len(columns) + "|")


def line(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
