import json
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import caba
from caba._anchors import batches

ROWS = np.random.default_rng(0).normal(size=(60, 3)).round(4)
SUBJECTS = np.arange(60) % 10
HEAD = caba.Head(np.eye(3), np.zeros(3))


def frame():
    return pl.DataFrame(ROWS, schema=["a", "b", "c"]).with_columns(
        subject=SUBJECTS, note=pl.lit('say "hi";\nthen go'), id=pl.Series([f"{n:03}" for n in range(60)])
    )


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 25)), min_size=2, max_size=30), st.integers())
def test_neither_a_group_nor_a_duplicate_straddles(rows, seed):
    values, groups = np.array(rows).T
    reach = {0}
    for _ in rows:
        reach |= {
            n for n in range(len(rows)) if values[n] in values[[*reach]] or groups[n] in groups[[*reach]]
        }
    if len(reach) == len(rows):
        with pytest.raises(caba.InputError, match="cannot be split"):
            caba.split(values[:, None], field=groups, seed=seed)
        return
    result = caba.split(values[:, None], fraction=0.3, field=groups, seed=seed)
    train, held = result.train_rows, result.anchor_rows
    assert (sorted([*train, *held]), len(train) > 0, len(held) > 0) == (list(range(len(rows))), True, True)
    assert not set(values[train]) & set(values[held])
    assert not set(groups[train]) & set(groups[held])
    assert result.duplicates == len(rows) - len(set(values))


def test_the_seed_and_the_content_decide_and_the_order_does_not():
    def held(rows, seed):
        return sorted(rows[caba.split(rows, count=9, seed=seed).anchor_rows].tolist())

    assert len(held(ROWS, 1)) == 9
    assert held(ROWS, 1) == held(ROWS[::-1], 1) != held(ROWS, 2)


def test_every_row_is_as_likely_to_be_held_out():
    held = np.concatenate([caba.split(ROWS, seed=seed).anchor_rows for seed in range(500)])
    assert (len(held), chisquare(np.bincount(held, minlength=60)).pvalue > 0.01) == (3000, True)


def test_a_table_is_copied_byte_for_byte_and_its_anchors_can_gate(tmp_path):
    head, *rows = (
        part.write_csv(
            separator=";", decimal_comma=True, line_terminator="\r\n", include_header=not part.height
        ).encode()
        for part in [frame().clear(), *frame().iter_slices(1)]
    )
    head = "\ufeffWeek 12\r\n\r\n".encode() + head
    (tmp_path / "week.csv").write_bytes(head + b"".join(rows))

    result = caba.split(tmp_path / "week.csv", tmp_path / "out", fraction=0.2, field="Subject")

    assert list(Counter(SUBJECTS[result.anchor_rows]).values()) == [6, 6]
    assert result.train.read_bytes() == head + b"".join(rows[n] for n in result.train_rows)
    assert result.anchors.read_bytes() == head + b"".join(rows[n] for n in result.anchor_rows)
    moved = caba.Head(2 * np.eye(3), np.zeros(3))
    expected = caba.drift(HEAD, moved, frame().drop("subject", "note")[result.anchor_rows])
    assert caba.drift(HEAD, moved, result.gate_anchors).worst == expected.worst


def test_parquet_keeps_its_types_and_metadata(tmp_path):
    data = frame().with_columns(pl.col("a").cast(pl.Float32), day=pl.date(2020, 1, 2), more=pl.struct("note"))
    data.write_parquet(tmp_path / "a.parquet", metadata={"licence": "CC0"})
    result = caba.split(tmp_path / "a.parquet", tmp_path / "out")
    for path, rows in ((result.train, result.train_rows), (result.anchors, result.anchor_rows)):
        assert (pl.read_parquet(path).equals(data[rows]), pl.read_parquet_schema(path)) == (True, data.schema)
        assert pl.read_parquet_metadata(path)["licence"] == "CC0"


def test_arrays_keep_their_types_and_their_neighbours(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(ROWS.astype(">f2")))
    np.savez(
        tmp_path / "a.npz", X=ROWS, y=np.eye(60, 4), episode=SUBJECTS, classes=np.array(["a", "b"]), rate=50
    )

    single = caba.split(tmp_path / "a.npy", tmp_path / "single")
    several = caba.split(tmp_path / "a.npz", tmp_path / "several", by="episode")

    assert np.load(single.train).tobytes() == ROWS.astype(">f2")[single.train_rows].tobytes()
    with np.load(several.anchors) as archive:
        assert (archive["X"] == ROWS[several.anchor_rows]).all()
        assert (archive["y"] == np.eye(60, 4)[several.anchor_rows]).all()
        assert (len(set(archive["episode"])), archive["classes"].tolist(), archive["rate"]) == (
            1,
            ["a", "b"],
            50,
        )


@pytest.mark.parametrize("seed", range(4))
def test_one_prompt_stays_on_one_side_in_all_its_forms(tmp_path, seed):
    records = [
        {**record, "meta": {"n": 1.50}}
        for n in range(10)
        for record in (
            {"prompt": f"What is {n} squared?", "completion": "Much"},
            {"messages": [{"role": "user", "content": f"what is {n} squared"}]},
            {"text": f"User: What is {n} squared?\nBot: Little"},
        )
    ]
    lines = [json.dumps(record, separators=(" ,", ":")) + "\n" for record in records]
    (tmp_path / "a.jsonl").write_text("".join(lines))

    result = caba.split(tmp_path / "a.jsonl", tmp_path / "out", fraction=0.3, seed=seed)

    assert list(Counter(result.anchor_rows // 3).values()) == [3, 3, 3]
    assert result.anchors.read_text() == "".join(lines[n] for n in result.anchor_rows)
    assert result.train.read_text() == "".join(lines[n] for n in result.train_rows)


def test_a_nested_key_names_the_group():
    records = [{"text": f"Note {n}", "meta": {"user": n % 4}} for n in range(20)]
    assert len(set(caba.split(records, field="meta.user").anchor_rows % 4)) == 1


def test_a_done_flag_ends_each_episode():
    data = pl.DataFrame(ROWS).with_columns(done=np.arange(60) % 12 == 11)
    result = caba.split(data, fraction=0.2, by="episode")
    assert (result.units, list(Counter(result.anchor_rows // 12).values())) == (5, [12])


def test_a_gap_keeps_overlapping_windows_out_of_training_and_loses_none(tmp_path):
    np.savetxt(tmp_path / "a.csv", ROWS, delimiter=",")
    result = caba.split(tmp_path / "a.csv", tmp_path / "out", count=10, block_size=5, gap=2)
    assert list(Counter(result.anchor_rows // 5).values()) == [5, 5]
    assert np.abs(result.train_rows[:, None] - result.anchor_rows).min() == 3
    parts = [
        line for path in (result.train, result.anchors, result.gap) for line in path.read_text().splitlines()
    ]
    assert sorted(parts) == sorted((tmp_path / "a.csv").read_text().splitlines())


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("a,group\n1,x\n2,\n", ["--by", "group"], "line 3: 'group' is empty"),
        ("a,done\n1,0\n2,3\n", ["--by", "episode"], "true or false"),
        ("a,b\n1,2\n3,4\n", ["--field", "user"], "no field 'user', only ['a', 'b']"),
        ("a,b\n1,2\n3,4\n5,x\n", [], "line 4: column 'b' holds 'x'"),
        ("a,b\n1,2\n1.0,2.0\n", [], "duplicates of one another"),
        ("a,b\n1,2\n3,4\n", ["--count", 2], "leave none"),
        ("a,b\n1,2\n3,4\n", ["--gap", 1], "leaves no row"),
        ("a,b\n1,2\n3,4\n", ["--fraction", "nan"], "between 0 and 1"),
        ("a,b\n1,2\n3,4\n", ["--by", "block"], "needs a block size"),
        ("prompt,score\nHi,1\nBye,2\n", [], "JSON Lines"),
        ('a,note\n1,"x\ry"\n3,z\n', [], "carriage returns"),
    ],
)
def test_bad_input_writes_nothing(cli, tmp_path, content, options, cause):
    (tmp_path / "a.csv").write_bytes(content.encode())
    run = cli("anchors", "split", tmp_path / "a.csv", "--out", tmp_path / "out", *options)
    assert (run.status, cause in run.err, [path.name for path in tmp_path.iterdir()]) == (2, True, ["a.csv"])


def test_nothing_is_replaced_and_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    np.save(tmp_path / "train.npy", ROWS)
    with pytest.raises(caba.InputError, match="replaces nothing"):
        caba.split(tmp_path / "train.npy", tmp_path)

    def write_until_full(stream, *_):
        if stream.name.endswith("anchors.npy"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(batches, "write_npy", write_until_full)
    with pytest.raises(caba.InputError, match="No space left"):
        caba.split(tmp_path / "train.npy", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["train.npy"]


def test_added_anchors_wait_for_their_own_update_every_week(cli, tmp_path):
    store = caba.Store.init(HEAD, tmp_path, key=tmp_path / "key.pem")
    for week in (1, 2):
        np.save(tmp_path / "batch.npy", ROWS + week)
        where = ["--out", tmp_path / f"week{week}", "--store", tmp_path, "--key", tmp_path / "key.pem"]
        run = cli("anchors", "split", tmp_path / "batch.npy", "--add", "--json", *where)
        assert (run.status, run.json["train_rows"], run.json["anchor_rows"]) == (0, 54, 6)
    assert [(group.count, group.reference) for group in store.state().groups.values()] == [(6, None)] * 2
