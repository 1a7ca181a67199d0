"""A damaged file is read, or refused with a message: never a traceback. CABA_FUZZ=5000 tries more."""

import io
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import caba
from caba._anchors import sets
from caba._anchors.texts import read_texts
from tests.files.mutations import damaged
from tests.store import world
from tests.store.world import head

ROUNDS = int(os.environ.get("CABA_FUZZ", "40"))
TOOL = {"name": "add", "parameters": {"type": "object"}}
CALL = {"function": {"name": "add", "arguments": '{"a": 1}'}}
TEXTS = [
    {"id": "007", "tag": "t", "tools": [TOOL], "messages": [{"role": "user", "content": [{"text": "1 + 1?"}]}, {"role": "assistant", "tool_calls": [CALL]}]},  # noqa: E501
    {"system": "Add.", "tools": json.dumps([TOOL]), "conversations": [{"from": "human", "value": "2 + 2?"}, {"from": "function_call", "value": json.dumps(CALL["function"])}]},  # noqa: E501
    {"prompt": "3 + 3 =", "completion": "6"},
    {"text": "Plain."},
]  # fmt: skip
FEATURES = world.frame(
    world.rows("old", 4, 1).round(2), id=["007", "b", "c", "d"], tag=list("xyxy"), label=[0, 1, 2, 0]
)
RAW = pl.DataFrame({"id": ["1", "2", "3"], "age": [31, None, 5], "city": ["Paris, TX", "Köln", "a\nb"]})
RESULTS = world.scores(3, batch=1, a=0.5, b=1).with_columns(cluster=pl.col("item"), metric=pl.lit("m"))
OUTPUTS = pl.DataFrame({"id": ["a", "b"], "cat": [0.25, 0.5], "dog": [0.75, 0.5]})
PROMPTFOO_ROW = {"promptIdx": 0, "testIdx": 0, "provider": {"id": "p"}, "success": True, "namedScores": {"n": 1}, "testCase": {"vars": {"q": "1"}, "metadata": {"task": "t"}}}  # fmt: skip # noqa: E501
TOOLS = {
    "inspect.json": {
        "status": "success",
        "eval": {"task": "t", "dataset": {"sample_ids": [1]}, "config": {"epochs": 1}},
        "samples": [{"id": 1, "epoch": 1, "input": [{"role": "user", "content": "q"}], "scores": {"s": {"value": "C"}}}],  # noqa: E501
    },
    "promptfoo.json": {"results": {"results": [PROMPTFOO_ROW]}},
    "lerobot.json": {"per_task": [{"task_group": "g", "task_id": 0, "metrics": {"successes": [True, False]}}]},  # noqa: E501
    "episodes.json": {"per_episode": [{"episode_ix": 0, "seed": 1, "success": True}]},
    "samples_t_2025-01-01T00-00-00.jsonl": {"doc_id": 0, "doc": {}, "resps": [], "filter": "none", "metrics": ["acc"], "doc_hash": "h", "acc": 1},  # noqa: E501
}  # fmt: skip


def written(frame, name):
    suffix, out = Path(name).suffix, io.BytesIO()
    if suffix == ".tsv":
        frame.write_csv(out, separator=";", decimal_comma=True, include_bom=True, line_terminator="\r\n")
    else:
        getattr(frame, "write_" + {".jsonl": "ndjson", ".xlsx": "excel"}.get(suffix, suffix[1:]))(out)
    return out.getvalue()


def arrays(save, *positional, **named):
    save(out := io.BytesIO(), *positional, **named)
    return out.getvalue()


def as_features(path):
    caba.drift(head(), head(drift=1), path)


def as_text(path):
    anchors = read_texts(path)
    assert read_texts(sets.save(anchors, Path())).digest == anchors.digest


def as_inputs(path):
    anchors = sets.read_anchors(path, "inputs")
    assert sets.content_digests(sets.read_saved(sets.save(anchors, Path()))) == sets.content_digests(anchors)


def as_results(path):
    caba.compare(path, path)


def as_batch(path):
    shutil.rmtree("parts", ignore_errors=True)
    caba.split(path, count=1, out="parts")
    caba.overlap(path, next(Path("parts").glob("anchors*")))


def as_model(path):
    caba.drift(path, path, np.ones((1, 8)))


def tables(frame, *suffixes):
    return {f"t.{suffix}": lambda suffix=suffix: written(frame, f"t.{suffix}") for suffix in suffixes}


def documents(**named):
    def lines(value):
        return "".join(f"{json.dumps(each)}\n" for each in (value if isinstance(value, list) else [value]))

    return {
        name: lambda name=name, value=value: (lines if name.endswith("l") else json.dumps)(value).encode()
        for name, value in named.items()
    }


ARRAYS = {
    "t.npy": lambda: arrays(np.save, world.rows("old", 4, 1)),
    "t.npz": lambda: arrays(
        np.savez_compressed, features=world.rows("old", 4, 1), id=list("abcd"), label=range(4)
    ),
}
TEXT_FILES = documents(**{"t.jsonl": TEXTS, "t.json": TEXTS})
SAMPLES = {
    as_features: tables(FEATURES, "csv", "tsv", "jsonl", "xlsx") | ARRAYS,
    as_text: TEXT_FILES,
    as_inputs: tables(RAW, "csv", "jsonl") | ARRAYS,
    as_results: tables(RESULTS, "csv", "jsonl", "json") | documents(**TOOLS),
    as_batch: tables(FEATURES, "csv") | TEXT_FILES | ARRAYS,
    as_model: {"t.npz": lambda: arrays(np.savez, weight=head().weight, bias=head().bias)},
    caba.load: tables(OUTPUTS, "csv"),
}


def fuzz(read, path, content):
    path.write_bytes(content)
    read(path)
    refused = 0
    for seed in range(ROUNDS):
        path.write_bytes(bad := damaged(path.name, content, random.Random(seed)))
        try:
            read(path)
        except caba.CabaError:
            refused += 1
        except BaseException as error:
            error.add_note(f"Seed {seed}: {bad[:600]!r}")
            raise
    assert refused


@pytest.mark.parametrize(
    ("read", "name"),
    [(read, name) for read, files in SAMPLES.items() for name in files],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_readers(read, name):
    fuzz(read, Path(name), SAMPLES[read][name]())


def test_a_contract():
    caba.Store.init(head())
    settings = [line.removeprefix("# ") for line in Path("caba.toml").read_text().splitlines()]
    left_out = ("database", "artifacts", "chat_template", "tokenizer", "violations", "quantile", "[storage]")
    kept = [line for line in settings if (" = " in line or line[:1] == "[") and not line.startswith(left_out)]
    store = caba.Store()
    fuzz(lambda _: store.status(), Path("caba.toml"), "\n".join(kept).encode())


def test_a_receipt():
    caba.gate(head(), head(drift=0.4), FEATURES, out="out", grid=0.25)
    fuzz(caba.verify, path := Path("out/receipt.json"), path.read_bytes())
