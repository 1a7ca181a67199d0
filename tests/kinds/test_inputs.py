"""Raw inputs reach a model as it knows them, whatever file they came in."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import caba
from caba._anchors.input_files import read_inputs
from caba._anchors.sets import content_digests, read_saved, save
from tests.kinds import zoo
from tests.kinds.zoo import by_class, divergences


def written(name, write):
    write(name)
    return name


def polars(frame):
    return pl.DataFrame(frame.to_dict("list"), nan_to_null=True)


FORMS = {
    "polars": polars,
    "records": lambda frame: frame.to_dict("records"),
    "shuffled columns": lambda frame: frame[frame.columns[::-1]].rename(columns=str.upper),
    "csv with an index": lambda frame: written("a.csv", frame.to_csv),
    "european csv": lambda frame: written(
        "a.csv", lambda f: frame.to_csv(f, sep=";", decimal=",", na_rep="NA")
    ),
    "csv with spaces": lambda frame: written(
        "a.csv", lambda f: Path(f).write_text(frame.to_csv(index=False).replace(",", ", "))
    ),
    "json lines": lambda frame: written("a.jsonl", polars(frame).write_ndjson),
    "parquet": lambda frame: written("a.parquet", polars(frame).write_parquet),
    "xlsx": lambda frame: written("a.xlsx", polars(frame).write_excel),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sort", ["frame pipeline", "refitted router", "lightgbm"])
def test_every_form_gives_the_models_own_figure(sort, form):
    models = zoo.pair(sort)
    inputs, frame = models.rows(40, 3)
    own = (getattr(m, "predict_proba", m.predict)(inputs) for m in (models.current, models.candidate))
    expected = divergences(*map(pd.DataFrame, own)).mean()
    assert caba.drift(models.current, models.candidate, FORMS[form](frame)).mean_kl == pytest.approx(expected)


def two_models(steps, draw):
    return [make_pipeline(*steps(), LogisticRegression()).fit(*draw(60, seed)) for seed in (1, 2)]


def same_drift(models, anchors, inputs):
    expected = divergences(*(by_class(model, inputs) for model in models)).mean()
    return caba.drift(*models, anchors).mean_kl == pytest.approx(expected) != 0


def test_lines_of_text_dicts_and_sparse_rows():
    texts = zoo.sentences(20, 3)[0]
    Path("a.txt").write_text("\r\n".join(texts))
    assert same_drift(two_models(lambda: [TfidfVectorizer()], zoo.sentences), "a.txt", texts)

    def records(count, seed):
        frame, labels = zoo.table(count, seed)
        return frame[["a", "town"]].to_dict("records"), labels

    assert same_drift(two_models(lambda: [DictVectorizer()], records), records(20, 3)[0], records(20, 3)[0])
    rows = sparse.csr_array(zoo.points(20, 3)[0])
    assert same_drift(two_models(list, zoo.points), rows, rows)


def test_a_feature_named_like_a_description_is_asked_for_and_a_dropped_column_is_not():
    def draw(count, seed):
        frame, labels = zoo.table(count, seed)
        return frame.rename(columns={"town": "group"}).assign(id=range(count)), labels

    models = two_models(
        lambda: [make_column_transformer((OneHotEncoder(), ["group"]), ("passthrough", [0]))], draw
    )
    frame = draw(20, 3)[0]
    with pytest.raises(caba.InputError, match=r"give the feature as 'input\.group'"):
        caba.drift(*models, frame)
    assert same_drift(models, frame[["a", "group"]].rename(columns={"group": "input.group"}), frame)


@pytest.mark.parametrize("sort", ["frame pipeline", "xgboost", "lightgbm"])
def test_a_number_that_a_spreadsheet_spoilt_is_never_taken_for_a_category(sort):
    models = zoo.pair(sort)
    frame = models.rows(9, 3)[1].astype({"a": str})
    frame.loc[4, "a"] = "#DIV/0!"
    frame.to_csv("a.csv", index=False)
    with pytest.raises(caba.InputError, match=r"#DIV/0!|categorical_feature do not match"):
        caba.drift(models.current, models.candidate, "a.csv")


def test_a_code_with_leading_zeros_stays_text_and_whole_numbers_stay_exact():
    Path("a.csv").write_text("id,zip,account,ok\n007,01234,123456789012,TRUE\n8,99999,123456789013,false\n")
    anchors = read_inputs("a.csv")
    assert anchors.ids == ["007", "8"]
    assert {name: values.tolist() for name, values in anchors.columns.items()} == {
        "zip": ["01234", "99999"],
        "account": [123456789012, 123456789013],
        "ok": [True, False],
    }
    assert len(set(content_digests(read_inputs({"account": anchors.columns["account"]})))) == 2


def test_a_saved_set_reads_back_the_same(tmp_path):
    columns = {
        "id": ["x", "y"],
        "tag": ["t", None],
        "pixels": np.arange(8, dtype=np.uint8).reshape(2, 2, 2),
        "note": ["é\u2028", None],
        "file": [b"\x00\xff", b""],
        "when": np.array(["2026-01-01", "NaT"], "datetime64[s]"),
    }
    anchors = read_inputs(columns)
    again = read_saved(save(anchors, tmp_path))
    assert (again.digest, again.tags, content_digests(again)) == (
        anchors.digest,
        ["t", None],
        content_digests(anchors),
    )
    assert again.inputs(np.array([0]))["file"].tolist() == [b"\x00\xff"]


def test_a_store_knows_an_anchor_in_any_format(cli):
    models = zoo.pair("frame pipeline")
    frame = models.rows(300, 3)[1]
    store = caba.Store.init(models.current)
    store.add_task("old")
    store.add_anchors(frame[:30], group="first")
    frame[20:40][frame.columns[::-1]].to_csv("more.csv", index=False)
    assert store.add_anchors("more.csv").change.count == 10
    with pytest.raises(caba.InputError, match="40 of these items are also anchors"):
        store.propose(models.candidate, utility=frame)
    with pytest.raises(caba.InputError, match="takes the columns 'town'"):
        store.add_anchors(frame[50:].drop(columns="town"))
    assert store.select_anchors(15, by="coverage").change.count == 25
    assert cli("anchors", "overlap", "more.csv", "--json").json["rows_checked"] == 20


@pytest.mark.parametrize("name", ["batch.csv", "batch.jsonl"])
@pytest.mark.parametrize("sort", ["frame pipeline", "refitted router"])
def test_a_batch_of_raw_inputs_is_split_and_checked_for_overlap(sort, name):
    models = zoo.pair(sort)
    frame = models.rows(60, 3)[1]
    frame = pd.concat([frame, frame[:20]])
    frame.to_csv("batch.csv", index=False)
    Path("batch.jsonl").write_text("".join(json.dumps(row) + "\n" for row in polars(frame).to_dicts()))
    parts = caba.split(name, "parts", fraction=0.3)
    assert parts.duplicates == 20
    assert caba.drift(models.current, models.candidate, parts.gate_anchors).anchors == len(parts.anchor_rows)
    assert not caba.overlap(parts.train, parts.anchors)
    assert len(caba.overlap(name, parts.anchors).rows) == len(parts.anchor_rows)
    assert caba.split(frame, fraction=0.3).duplicates == 20


@pytest.mark.parametrize("output", ["default", "pandas", "polars"])
def test_many_anchors_keep_their_order_whatever_the_pipeline_passes_on(output):
    frame, labels = zoo.table(3000, 1)
    frame = frame[["a", "b", "c"]]
    scaler = StandardScaler().set_output(transform=output).fit(frame)
    current, candidate = (
        make_pipeline(scaler, LogisticRegression().fit(scaler.transform(frame[:n]), labels[:n]))
        for n in (30, 300)
    )
    result = caba.gate(current, candidate, frame)
    found = divergences(by_class(current, frame), by_class(result.model, frame))
    assert (result.path, 0 < result.step < 1, result.worst_anchor) == (
        "coefficients",
        True,
        str(found.argmax()),
    )
    assert (result.worst_kl, result.drift.mean_kl) == pytest.approx((found.max(), found.mean()))
