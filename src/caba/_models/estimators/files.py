"""Estimators' files: skops, the boosters' own formats, and pickles."""

import io
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from caba._anchors.inputs import member
from caba._errors import InputError, import_extra, some
from caba._models.estimators.boosters import BoosterClassifier, is_xgboost, read_lightgbm, read_xgboost

Format = Literal["skops", "pickle", "xgboost", "lightgbm"]
_SUFFIXES: dict[str, Format] = {
    ".skops": "skops",
    ".ubj": "xgboost",
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "pickle"),
}
_FIX = "If you trust whoever made it, give --trust-pickle"

# Parts of ordinary classifiers that skops does not vouch for. They hold data, and call nothing that a file
# names. Like a booster's own file, a tree is not checked for indices out of range.
_KNOWN_TYPES = re.compile(
    r"collections\.OrderedDict|numpy\.dtype"
    r"|xgboost\.(core\.Booster|sklearn\.XGB(RF)?Classifier)|lightgbm\.(basic\.Booster|sklearn\.LGBMClassifier)"
    r"|sklearn\.("
    r"utils\._bunch\.Bunch|tree\._tree\.Tree|ensemble\._hist_gradient_boosting\.predictor\.TreePredictor"
    r"|calibration\._(CalibratedClassifier|SigmoidCalibration|TemperatureScaling)"
    r"|compose\._column_transformer\.make_column_selector"
    r"|feature_selection\.(_univariate_selection\.(chi2|f_classif)|_mutual_info\.mutual_info_classif)"
    r"|metrics\.(_dist_metrics\.[A-Za-z]+Distance(32|64)|_scorer\._PassthroughScorer)"
    r"|model_selection\._split\.[A-Za-z]*(KFold|Split)|neighbors\.(_kd_tree\.KDTree|_ball_tree\.BallTree)"
    r"|neural_network\._stochastic_optimizers\.(Adam|SGD)Optimizer)"
)


def format_of(path: Path) -> Format | None:
    """By its suffix or, since boosters' files go by many, its first bytes."""
    if path.is_dir():
        return None
    if known := _SUFFIXES.get(path.suffix.lower()):
        return known
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
    except OSError:
        return None
    if re.match(rb'\s*\{\s*"learner"|\{L\x00{7}\x07learner', start):
        return "xgboost"
    return "lightgbm" if re.match(rb"tree\r?\nversion=", start) else None


def read(path: Path, *, trusted: bool) -> Any:
    """Load a file. Only if it is `trusted` may it run code.

    Raises:
        InputError: It could run code, or a library is missing.
    """
    found = format_of(path)
    if found in ("xgboost", "lightgbm"):
        return read_xgboost(path) if found == "xgboost" else read_lightgbm(path)
    if found == "pickle":
        if not trusted:
            raise InputError(
                f"{path}: a pickle runs whatever code is in it. {_FIX}; or save it with skops.io.dump."
            )
        return import_extra("joblib", extra="sklearn", purpose=f"{path}").load(path)
    skops, content = import_extra("skops.io", extra="sklearn", purpose=f"{path}"), path.read_bytes()
    types = skops.get_untrusted_types(data=content)
    if not trusted and (foreign := [name for name in types if not _KNOWN_TYPES.fullmatch(name)]):
        raise InputError(f"{path}: loading it would import and run {some(foreign)}. {_FIX}.")
    return skops.loads(content, trusted=types)


def write(model: Any, folder: Path, like: Path | None) -> None:
    """Write a model in the format of the file `like` or, if there is none that holds it, a safe one.

    Raises:
        InputError: It cannot be saved.
    """
    suffix, wanted = (like.suffix.lower(), format_of(like)) if like else ("", None)
    try:
        if isinstance(model, BoosterClassifier) and not is_xgboost(model.booster):
            (folder / "model.txt").write_bytes(model.booster.model_to_string().encode())
        elif isinstance(model, BoosterClassifier) or (
            # XGBoost's files do not record another marker for missing values.
            is_xgboost(model) and wanted in (None, "xgboost") and np.isnan(model.missing)
        ):
            own = model.booster if isinstance(model, BoosterClassifier) else model
            own.save_model(folder / ("model.json" if suffix == ".json" else "model.ubj"))
        elif wanted == "pickle":
            (folder / f"model{suffix}").write_bytes(pickle.dumps(model))
        else:
            (folder / "model.skops").write_bytes(_skops_bytes(model))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"A {type(model).__name__} cannot be saved ({error}). Train it first, and define its own classes "
            "and functions at the top of a module."
        ) from error


def _skops_bytes(model: Any) -> bytes:
    """A skops file that is the same for the same model. skops itself names things by their addresses."""
    for part in _parts(model, set()):
        vars(part).pop("_stop_words_id", None)  # An address, by which a vectoriser skips a check.
        if isinstance(words := vars(part).get("vocabulary_"), dict):
            part.vocabulary_ = {word: int(n) for word, n in words.items()}  # A NumPy integer takes a file.
    skops = import_extra("skops.io", extra="sklearn", purpose="Saving this model")
    numbers: dict[bytes, int] = {}
    names: dict[str, str] = {}

    def renumbered(found: re.Match[bytes]) -> bytes:
        if found[1]:
            return b'"__id__": %d' % numbers.setdefault(found[1], len(numbers) + 1)
        name = found[2].decode()
        return b'"file": "%s"' % names.setdefault(name, f"{len(names)}{Path(name).suffix}").encode()

    content = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(skops.dumps(model))) as source, zipfile.ZipFile(content, "w") as out:
        schema = re.sub(rb'"__id__": (\d+)|"file": "([\w.-]+)"', renumbered, source.read("schema.json"))
        if b'"<lambda>"' in schema:
            raise ValueError("it holds a lambda")
        out.writestr(member("schema.json"), schema, zipfile.ZIP_DEFLATED)
        for old, new in names.items():
            out.writestr(member(new), _unpadded(source.read(old)))
    return content.getvalue()


def _unpadded(content: bytes) -> bytes:
    """An array with zeros between its fields, where a tree's nodes hold whatever was in memory."""
    if not content.startswith(b"\x93NUMPY") or b"'descr': [" not in content[:32]:
        return content
    records, out = np.load(io.BytesIO(content)), io.BytesIO()
    clean = np.zeros(records.shape, records.dtype)
    for name in records.dtype.names:
        clean[name] = records[name]
    np.save(out, clean)
    return out.getvalue()


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """Every estimator in a model."""
    if isinstance(value, list | tuple):
        for each in value:
            yield from _parts(each, seen)
    elif hasattr(value, "get_params") and not isinstance(value, type) and id(value) not in seen:
        seen.add(id(value))
        yield value
        yield from _parts(list(vars(value).values()), seen)
