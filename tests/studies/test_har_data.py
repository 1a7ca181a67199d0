import io
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from click.testing import CliRunner

import caba
from studies import har
from studies._sensors import data


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def members(arrays):
    """The authors' layout, with what macOS adds to it."""
    found = {}
    for name, values in arrays.items():
        path, text = f"UCI HAR Dataset/{name.split('_')[1]}", io.BytesIO()
        np.savetxt(text, values, "% .8e" if name[0] == "X" else "%d", newline="\r\n")
        found |= {f"{path}/{name}.txt": text.getvalue(), f"__MACOSX/{path}/._{name}.txt": b"\0\5\26\7"}
    return found


@pytest.fixture(scope="module")
def official(members):
    return zipped({"UCI HAR Dataset.names": "", "UCI HAR Dataset.zip": zipped(members)})


@pytest.mark.parametrize("form", ["official", "inner", "folder"])
def test_every_form_gives_the_same_arrays(form, arrays, members, official, tmp_path):
    path = tmp_path / "har.zip"
    path.write_bytes(official if form == "official" else zipped(members))
    if form == "folder":
        with zipfile.ZipFile(path) as archive:
            archive.extractall(path := tmp_path / "unpacked")
    found = data.read(path)
    assert all(np.array_equal(found[name], values) for name, values in arrays.items())


def test_groups_are_scaled_by_training_rows_alone(arrays, toy):
    scaled = (arrays["X_test"] - arrays["X_train"].mean(0)) / arrays["X_train"].std(0)
    assert np.allclose(toy[1][1].features, scaled[np.isin(arrays["subject_test"], [9, 10])])
    assert [len(train) // 48 for train, _ in toy] == [3, 3, 3, 3, 4]


def test_development_scores_no_test_subject_and_no_training_row(toy, toy_file):
    for (whole, _), (train, held) in zip(toy, data.load(toy_file, development=True), strict=True):
        assert len(held) == 48
        assert np.array_equal(np.concatenate([train.features, held.features]), whole.features)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {k: v for k, v in a.items() if k != "y_test"}, "lacks y_test"),
        (lambda a: a | {"y_train": a["y_train"] - 1}, "y_train from 1 to 6"),
        (lambda a: a | {"X_test": a["X_test"] * np.nan}, "X_test must be finite"),
        (lambda a: a | {"X_test": a["X_test"][:, 1:]}, "do not fit together"),
        (lambda a: a | {"y_test": a["y_test"][1:]}, "do not fit together"),
        (lambda a: a | {"subject_test": a["subject_test"] * 0}, "nobody from 1 to 5"),
        (lambda a: a | {"y_test": a["y_test"].astype(object)}, "cannot be read"),
    ],
)
def test_other_data_is_refused_by_name(arrays, tmp_path, change, message):
    np.savez(path := tmp_path / "other.npz", **change(arrays))
    outcome = CliRunner().invoke(har.main, ["--data", str(path)])
    assert outcome.exit_code == 2
    assert str(path) in outcome.stderr
    assert message in outcome.stderr


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file that a server on this machine offers in place of the repository."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(data, "URL", f"http://127.0.0.1:{server.server_port}/har.zip")
    monkeypatch.setattr(data, "DOWNLOADED", tmp_path / "kept" / "har.zip")
    yield tmp_path / "har.zip"
    server.shutdown()
    server.server_close()


def test_the_archive_is_downloaded_once_and_only_whole(served, official, toy):
    with pytest.raises(caba.InputError, match=r"cannot be downloaded.*404.*--data"):
        data.load(None)
    served.write_bytes(official[:-100])
    with pytest.raises(caba.InputError, match="cannot be downloaded"):
        data.load(None)
    assert not list(data.DOWNLOADED.parent.iterdir())
    served.write_bytes(official)
    data.load(None)
    served.unlink()
    assert np.array_equal(data.load(None)[0][0].features, toy[0][0].features)
