"""Files past a limit are refused by name, in a process whose memory and processor time are capped."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from tests.files.test_fuzz import TOOLS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

CAPPED = """
import json, resource, sys
from pathlib import Path
import caba
from caba._anchors.sets import read_anchors

resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)
readers = {"results": lambda path: caba.compare(path, path), "contract": lambda path: caba.Store(path.parent)}
found = {}
for path in sorted(file for file in Path("files").rglob("*") if file.is_file()):
    kind, name = path.parts[1], "/".join(path.parts[1:])
    try:
        readers.get(kind, lambda path: read_anchors(path, kind))(path)
    except caba.InputError as error:
        found[name] = str(error)
print(json.dumps(found))
"""


def hollow(size):
    """A file that takes no room on disk."""
    return lambda path: (path.touch(), os.truncate(path, size))


def text(content):
    return lambda path: path.write_text(content)


def nested(depth):
    return '{"task": "a", "item": 1, "score": 1, "x": ' + "[" * depth + "]" * depth + "}"


def archive(member, content, claimed=None):
    def write(path):
        with zipfile.ZipFile(path, "w") as out:
            out.writestr(member, content)
            out.filelist[0].file_size = claimed or len(content)

    return write


def header(*shape):
    np.lib.format.write_array_header_1_0(
        out := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape}
    )
    return out.getvalue()


def stray_cell(path):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["task", "item", "score"])
        sheet.write("XFD1048576", 1)


ENDLESS = TOOLS["inspect.json"] | {"eval": {"task": "t", "config": {"epochs": 10**12}}}
CASES = {
    "text/large.jsonl": (hollow(2 << 30), "the limit is 1 GiB"),
    "text/line.jsonl": (hollow(900 << 20), "longer than 16,000,000 characters"),
    "text/deep.jsonl": (text(nested(10**5)), "limit of 200 levels"),
    "text/deep.json": (text(f"[{nested(10**5)}]"), "limit of 200 levels"),
    "features/large.csv": (hollow(33 << 30), "the limit is 32 GiB"),
    "features/line.csv": (hollow(20 << 30), "longer than 16,000,000 characters"),
    "features/wide.csv": (text("1," * 10**6), "more than 100,000 columns"),
    "features/deep.jsonl": (text(nested(10**5)), "limit of 200 levels"),
    "features/packed.npz": (archive("features.npy", header(1, 1), 40 << 30), "the limit is 32 GiB"),
    "features/claim.npy": (lambda path: path.write_bytes(header(10**6, 10**6)), "ends before its last row"),
    "features/packed.xlsx": (archive("xl/sharedStrings.xml", "x", 2 << 30), "the limit is 1 GiB"),
    "inputs/claim.npz": (archive("x.npy", header(10**6, 10**6)), "not a whole .npz file"),
    "results/large.csv": (hollow(5 << 30), "the limit is 4 GiB"),
    "results/deep.json": (text(f"[{nested(10**5)}]"), "nests too deeply"),
    "results/deep.jsonl": (text(nested(201)), "limit of 200 levels"),
    "results/stray.xlsx": (stray_cell, "reaches to XFD1048576"),
    "results/packed.eval": (archive("header.json", "{}", 2 << 30), "the limit is 1 GiB"),
    "results/epochs.json": (text(json.dumps(ENDLESS)), "more than 10,000,000 rows"),
    "contract/large/caba.toml": (hollow(2 << 30), "the limit is 1 MiB"),
    "contract/deep/caba.toml": (text("a = " + "[" * 10**5), "nests too deeply"),
    "contract/dotted/caba.toml": (text("a." * 10**5 + "a = 1"), "nests too deeply"),
}


def test_each_is_refused_by_name():
    for name, (write, _) in CASES.items():
        (path := Path("files", name)).parent.mkdir(parents=True, exist_ok=True)
        write(path)
    threads = dict.fromkeys(("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    run = subprocess.run(
        [sys.executable, "-c", CAPPED], capture_output=True, text=True, env=os.environ | threads
    )
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert {
        name: found.get(name) for name, (_, cause) in CASES.items() if cause not in found.get(name, "")
    } == {}


def test_a_parquet_file_that_is_cut_short_or_has_too_many_rows(cli, monkeypatch):
    pl.DataFrame({"task": "a", "item": range(5), "score": 1}).write_parquet("r.parquet")
    Path("cut.parquet").write_bytes(Path("r.parquet").read_bytes()[:-20])
    assert "not a readable table" in cli("compare", "cut.parquet", "r.parquet").err
    monkeypatch.setattr("caba._files.limits.MOST_TABLE_ROWS", 4)
    assert "more than 4 rows" in cli("compare", "r.parquet", "r.parquet").err
