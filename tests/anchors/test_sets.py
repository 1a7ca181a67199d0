import hashlib
import struct

import numpy as np
import polars as pl
import pytest

import caba
from caba._anchors import sets
from caba._anchors.sets import concatenate, content_digests, read_anchors, save, subset, tagged

ROWS = np.random.default_rng(0).normal(size=(6, 3))
TOOL = {"type": "function", "function": {"name": "pay", "description": "Pay a bill."}}
TEXTS = [
    {
        "id": "a",
        "tag": "safety",
        "task": "chat",
        "messages": [{"role": "user", "content": "é"}],
        "tools": [TOOL],
    },
    {"prompt": "2 + 2 =", "completion": " 4"},
    {"prompt": "Open"},
    {"text": "Line\u2028break"},
]


def described():
    return read_anchors(
        pl.DataFrame(ROWS, schema=["x", "y", "z"]).with_columns(
            id=pl.Series(list("abcdef")),
            Label=pl.Series([0, 1, 2] * 2),
            tag=pl.Series(["t", ""] * 3),
            task=pl.lit("har"),
        )
    )


def everything(anchors):
    return np.concatenate(anchors.rows(np.arange(len(anchors))))


def test_descriptions_are_not_features(tmp_path):
    (tmp_path / "a.csv").write_text("Task,x,label,episode,y\nhar,1,007,5,2\n,3,,5,4\n")
    np.savez(tmp_path / "a.npz", X=ROWS[:2], y=[4, 5], task=np.array([b"har", b""]))

    table, archive = read_anchors(tmp_path / "a.csv"), read_anchors(tmp_path / "a.npz")

    assert (everything(table).tolist(), table.labels, table.tasks) == (
        [[1, 2], [3, 4]],
        ["007", None],
        ["har", None],
    )
    assert (archive.labels, archive.tasks) == (["4", "5"], ["har", None])


@pytest.mark.parametrize("labels", [np.eye(6), np.array(list("abcdef"), object)])
def test_labels_that_cannot_be_used_do_not_stop_a_gate(tmp_path, labels):
    np.savez(tmp_path / "a.npz", features=ROWS, label=labels)
    assert read_anchors(tmp_path / "a.npz").labels == [None] * 6


def test_the_form_is_told_from_the_first_record(tmp_path):
    (tmp_path / "vectors.jsonl").write_text('{"id": "a", "z": [1, 2.5]}\n')
    (tmp_path / "texts.jsonl").write_text('\n{"id": 1, "text": "a b"}\n')
    given = [tmp_path / "vectors.jsonl", tmp_path / "texts.jsonl", ROWS.tolist(), ["a b"], iter(TEXTS)]
    assert [sets.form_of(read_anchors(each)) for each in given] == [
        "features",
        "text",
        "features",
        "text",
        "text",
    ]


def test_a_set_passes_through_unless_it_is_of_the_other_kind():
    for anchors, other in ((described(), "text"), (read_anchors(TEXTS), "features")):
        assert read_anchors(anchors) is anchors
        with pytest.raises(caba.InputError, match=f"the model takes {other}"):
            read_anchors(anchors, other)


def test_a_content_digest_ignores_storage_and_names(tmp_path):
    pl.DataFrame(np.float32(ROWS)).write_csv(tmp_path / "a.csv")
    digests = content_digests(described())
    assert (
        digests
        == content_digests(read_anchors(np.float32(ROWS)))
        == content_digests(read_anchors(tmp_path / "a.csv"))
    )
    assert len(set(digests)) == 6
    # Stores keep these, so they may never change.
    assert content_digests(read_anchors([[-0.0, 1]])) == [
        hashlib.sha256(struct.pack("<2f", 0, 1)).hexdigest()
    ]
    assert content_digests(read_anchors([{"id": 3, "tag": "t", "text": "a"}])) == [
        hashlib.sha256(b'[[], [], "", "a"]').hexdigest()
    ]


def test_a_subset_keeps_ids_and_descriptions():
    part = subset(described(), [4, 1, 2])
    assert (part.ids, part.labels, part.tags) == (["e", "b", "c"], ["1", "1", "2"], ["t", None, "t"])
    assert (everything(part) == ROWS[[4, 1, 2]]).all()
    assert subset(read_anchors(TEXTS), [3, 0]).ids == ["3", "a"]
    assert (len(subset(described(), [])), subset(described(), []).width) == (0, 3)
    with pytest.raises(IndexError):
        subset(described(), [-1])


def test_a_tag_fills_gaps_only():
    assert tagged(described(), "new").tags == ["t", "new"] * 3
    assert tagged(read_anchors(TEXTS), "new").tags == ["safety", "new", "new", "new"]


def test_concatenation_matches_columns_by_name():
    shuffled = read_anchors(pl.DataFrame(np.float32(ROWS[:2, ::-1]), schema=["Z", "y", "x"]))
    joined = concatenate([("old/", described()), ("new/", shuffled), ("none/", read_anchors([]))])
    assert joined.ids[5:] == ["old/f", "new/0", "new/1"]
    assert (everything(joined) == np.vstack([ROWS, np.float32(ROWS[:2])])).all()


def test_unnamed_rows_are_never_reordered_with_named_ones():
    joined = concatenate([("a/", described()), ("b/", read_anchors(ROWS))])
    head = caba.Head(np.eye(3), np.zeros(3), features=["z", "y", "x"])
    with pytest.raises(caba.InputError, match="some anchors have no column names"):
        caba.drift(head, head, subset(joined, [0, 7]))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (TEXTS, "one kind"),
        (ROWS[:, :2], "has 2 features"),
        (pl.DataFrame(ROWS, schema=["x", "y", "w"]), "differ in the columns 'w', 'z'"),
        ({"features": ROWS[:1], "id": ["a"]}, "name several anchors"),
    ],
)
def test_sets_that_do_not_belong_together(other, cause):
    with pytest.raises(caba.InputError, match=cause):
        concatenate([("", described()), ("", read_anchors(other))])


@pytest.mark.parametrize(
    "make", [described, lambda: read_anchors(np.float32(ROWS)), lambda: read_anchors(TEXTS)]
)
def test_a_saved_set_reads_back_and_saves_to_the_same_bytes(tmp_path, make):
    anchors = make()
    first = save(anchors, tmp_path).read_bytes()
    again = read_anchors(next(tmp_path.iterdir()))
    for name in ("digest", "ids", "tags", "tasks", "labels", "columns"):
        assert getattr(again, name, None) == getattr(anchors, name, None)
    assert save(again, tmp_path).read_bytes() == first


def test_saving_keeps_the_order_that_a_template_shows_tools_in(tmp_path):
    (tool,) = read_anchors(save(read_anchors(TEXTS), tmp_path)).items[0].tools
    assert [*tool, *tool["function"]] == ["type", "function", "name", "description"]


def test_large_sets_are_joined_on_disk(monkeypatch):
    monkeypatch.setattr(sets, "BLOCK_VALUES", 1)
    joined = concatenate([("a", described()), ("b", described())])
    assert (everything(subset(joined, [11, 0, 1, 7])) == ROWS[[5, 0, 1, 1]]).all()
