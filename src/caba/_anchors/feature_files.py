"""Reading feature anchors from arrays, archives and tables."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from caba._anchors.features import FeatureAnchors
from caba._anchors.matrix import DAMAGE, FileMatrix, blocks
from caba._anchors.names import DESCRIPTIONS
from caba._anchors.quantised import CODES, Origins
from caba._errors import InputError, some, unreadable
from caba._files.limits import MOST_FEATURE_BYTES, require_size

ARRAY_SUFFIXES = (".npy", ".npz")
_QUANTISATION = ("scale", "error", "digest")
_LABELS = ("label", "labels", "y")


def read_features(anchors: Any) -> FeatureAnchors:
    """Read a file, or take an array, a data frame, or a mapping laid out like an `.npz` archive.

    Raises:
        InputError: They cannot be read as a finite matrix.
    """
    if type(anchors) is FeatureAnchors:
        return anchors
    if isinstance(anchors, str | os.PathLike):
        return _from_file(Path(anchors))
    if isinstance(anchors, Mapping):
        arrays = {name: _array(values) for name, values in anchors.items()}
        return _with_descriptions(arrays.pop(_matrix_name(list(arrays), "anchors")), arrays, "anchors")
    if hasattr(anchors, "columns"):
        arrays = {str(name): _array(anchors[name]) for name in anchors.columns}
        columns = [name for name in arrays if name.lower() not in DESCRIPTIONS]
        matrix = _array([arrays.pop(name) for name in columns]).T
        return _with_descriptions(matrix, arrays, "anchors", columns)
    matrix = _array(anchors)
    return FeatureAnchors(matrix.reshape(0, 0) if matrix.shape == (0,) else matrix, "anchors")


def _array(values: Any) -> Any:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"anchors: not an array ({error}). Give one row of numbers an anchor.") from error


def _from_file(path: Path) -> FeatureAnchors:
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        from caba._anchors.feature_tables import read_feature_table  # polars is slow to import.

        return read_feature_table(path)
    try:
        require_size(path, path.stat().st_size, MOST_FEATURE_BYTES)
        if path.suffix.lower() == ".npy":
            return FeatureAnchors(FileMatrix.from_npy(path.open("rb")), str(path))
        return _from_archive(path)
    except OSError as error:
        raise unreadable(path, error) from error
    except DAMAGE as error:
        raise InputError(
            f"{path}: not a whole {path.suffix} file of numbers and strings ({error}). Save it again."
        ) from error


def _from_archive(path: Path) -> FeatureAnchors:
    with zipfile.ZipFile(path) as archive:
        require_size(path, sum(member.file_size for member in archive.infolist()), MOST_FEATURE_BYTES)
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        is_quantised = CODES in members
        chosen = members.pop(CODES if is_quantised else _matrix_name(list(members), str(path)))
        unpacked = tempfile.TemporaryFile()  # noqa: SIM115 - The matrix closes it.
        try:
            shutil.copyfileobj(archive.open(chosen), unpacked)
        except BaseException:
            unpacked.close()
            raise
        unpacked.seek(0)
        matrix = FileMatrix.from_npy(unpacked)
        arrays = {}
        for name, member in members.items():
            if name.lower() in {"id", "tag"} or (is_quantised and name in _QUANTISATION):
                arrays[name] = np.lib.format.read_array(archive.open(member))
            elif name.lower() in {*_LABELS, "task", "columns"}:
                # pandas pickles strings. A gate can do without these, and a pickle is never opened.
                with suppress(ValueError):
                    arrays[name] = np.lib.format.read_array(archive.open(member))
    if not is_quantised:
        return _with_descriptions(matrix, arrays, str(path))
    if len(matrix.shape) != 2 or any(
        np.shape(arrays.get(name, ())) != matrix.shape[:1] for name in _QUANTISATION
    ):
        raise ValueError("its quantised features lack a scale, an error or a digest")
    scale, errors, digests = map(arrays.pop, _QUANTISATION)
    if not (errors.astype(float) >= 0).all():
        raise ValueError("an error of quantisation is not a distance")
    rows = (block * scale[start : start + len(block), None] for start, block in blocks(matrix))
    features = FileMatrix.from_blocks(rows, matrix.shape[1], np.dtype("<f4"))
    anchors = _with_descriptions(features, arrays, str(path))
    anchors.origins = Origins(digests.astype("S64"), errors.astype(float))
    return anchors


def _matrix_name(names: Sequence[str], source: str) -> str:
    others = [name for name in names if name.lower() not in DESCRIPTIONS]
    chosen = [name for name in others if name.lower() in {"features", "x"}] or others
    if len(chosen) != 1:
        raise InputError(
            f"{source}: cannot tell which array holds the anchors among [{some(names, 8)}]. "
            "Name it 'features'."
        )
    return chosen[0]


def _with_descriptions(
    matrix: Any, arrays: Mapping[str, Any], source: str, columns: Sequence[str] | None = None
) -> FeatureAnchors:
    named = {name.lower(): values for name, values in arrays.items()}
    texts = {
        name: named[name].astype(str).ravel().tolist() for name in ("id", "tag", "columns") if name in named
    }
    if "columns" in texts and (len(texts["columns"]),) != matrix.shape[1:]:
        raise InputError(f"{source}: 'columns' must name each feature once. Mend or remove that array.")
    return FeatureAnchors(
        matrix,
        source,
        ids=texts.get("id"),
        tags=texts.get("tag"),
        labels=next((named[name] for name in _LABELS if name in named), None),
        tasks=named.get("task"),
        columns=texts.get("columns", columns),
    )
