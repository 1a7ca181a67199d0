import tracemalloc

import numpy as np
import polars as pl
import pytest

import caba

IDS = [f"{n:03}" for n in range(40)]


def frame(rows):
    return pl.DataFrame(
        {"id": IDS, **{f"f{n}": column for n, column in enumerate(rows.T)}, "label": 1, "tag": "t"}
    )


def as_excel_saves_it(path, rows):
    text = frame(rows).rename({"id": "ID", "label": "Label"}).write_csv(separator=";", decimal_comma=True)
    path.write_bytes(("\ufeffAnchors, March\n\n" + text + ";;;;;;;;\n").replace("\n", "\r\n").encode())


WRITERS = {
    "a.npz": lambda path, rows: np.savez_compressed(path, X=rows, id=IDS, label=np.zeros(40)),
    "a.csv": lambda path, rows: frame(rows).write_csv(path),
    "a.tsv": lambda path, rows: frame(rows).write_csv(path, separator="\t"),
    "a.parquet": lambda path, rows: frame(rows).write_parquet(path),
    "vectors.parquet": lambda path, rows: pl.DataFrame({"id": IDS, "z": rows.tolist()}).write_parquet(path),
    "excel.csv": as_excel_saves_it,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_anchors(heads, tmp_path, name):
    WRITERS[name](tmp_path / name, heads.rows)
    expected = caba.gate(heads.current, heads.candidate, {"features": heads.rows, "id": IDS})

    result = caba.gate(heads.current, heads.candidate, tmp_path / name)

    assert (result.step, result.worst_kl, result.worst_anchor) == (
        expected.step,
        expected.worst_kl,
        expected.worst_anchor,
    )
    assert result.worst_anchor in IDS
    assert result.receipt["predicate"]["anchors"] == expected.receipt["predicate"]["anchors"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("bare.csv", lambda path, rows: np.savetxt(path, rows, delimiter=",")),
        ("columns.npy", lambda path, rows: np.save(path, np.asfortranarray(rows))),
        ("big-endian.npy", lambda path, rows: np.save(path, rows.astype(">f8"))),
    ],
)
def test_the_default_id_is_the_row_number(heads, tmp_path, name, write):
    write(tmp_path / name, heads.rows)
    assert (
        caba.drift(heads.current, heads.candidate, tmp_path / name).worst
        == caba.drift(heads.current, heads.candidate, heads.rows).worst
    )


def test_named_features_are_matched_by_name(heads):
    current = caba.Head(**heads.old, features=[f"f{n}" for n in range(6)])
    reversed_columns = frame(heads.rows).select(reversed(frame(heads.rows).columns))
    result = caba.drift(current, heads.candidate, reversed_columns)
    assert result.worst_kl == pytest.approx(caba.drift(current, heads.candidate, heads.rows).worst_kl)
    assert result.worst[0].tag == "t"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,a,b\nx,1,2\ny,1,oops\n", r"line 3: column 'b' holds 'oops'"),
        ("id,a,b\nx,1,2\ny,,2\n", r"line 3: column 'a' is empty"),
        ("id,a,b\nx,1,NaN\n", r"line 2: column 'b' holds 'NaN'"),
        ("id,a,b\nx,1,2\nx,1,2\n", "name several anchors: 'x'"),
        ("id,a,b\nx,1,2\n,1,2\n", "line 3: the id is empty"),
        ("id,a,b\nx,1,2\n", "2 features .* the heads take 6"),
        ("id,label\nx,1\n", "no column holds features"),
    ],
)
def test_a_bad_table_names_the_place(heads, tmp_path, text, cause):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(caba.InputError, match=cause):
        caba.drift(heads.current, heads.candidate, tmp_path / "bad.csv")


def test_a_large_file_is_never_held_whole(tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((60_000, 400), np.float32)
    rows[51_234] *= 6
    np.save(tmp_path / "large.npy", rows)
    current, candidate = (
        caba.Head(np.zeros((3, 400)), np.zeros(3)),
        caba.Head(rows[51_234] * [[1e-4], [0], [0]], np.zeros(3)),
    )

    tracemalloc.start()
    result = caba.gate(current, candidate, tmp_path / "large.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    q = result.model.predict_proba(rows[51_234])
    assert (result.worst_anchor, result.worst_kl) == ("51234", pytest.approx(-np.log(3 * q).mean()))
    assert peak < rows.nbytes / 3
