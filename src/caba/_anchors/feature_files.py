"""Reading feature anchors from arrays, archives and tables."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caba._anchors.features import FeatureAnchors
from caba._anchors.matrix import FileMatrix
from caba._errors import InputError, some

DESCRIPTIONS = ("id", "label", "tag")
"""Names that describe an anchor and are not features."""


def read_features(anchors: Any) -> FeatureAnchors:
    """Read a file, or take an array, a data frame, or a mapping laid out like an `.npz` archive.

    Raises:
        InputError: They cannot be read as a finite matrix.
    """
    if isinstance(anchors, str | os.PathLike):
        return _from_file(Path(anchors))
    if isinstance(anchors, Mapping):
        arrays = {name: _array(values) for name, values in anchors.items()}
        return _with_descriptions(arrays[_matrix_name(list(arrays), "anchors")], arrays, "anchors")
    if hasattr(anchors, "columns"):
        arrays = {str(name): _array(anchors[name]) for name in anchors.columns}
        columns = [name for name in arrays if name.lower() not in DESCRIPTIONS]
        return _with_descriptions(_array([arrays[name] for name in columns]).T, arrays, "anchors", columns)
    matrix = _array(anchors)
    return FeatureAnchors(matrix.reshape(0, 0) if matrix.shape == (0,) else matrix, "anchors")


def _array(values: Any) -> Any:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"anchors: not an array ({error}). Give one row of numbers an anchor.") from error


def _from_file(path: Path) -> FeatureAnchors:
    if path.suffix.lower() not in {".npy", ".npz"}:
        from caba._anchors.feature_tables import read_feature_table  # polars is slow to import.

        return read_feature_table(path)
    try:
        if path.suffix.lower() == ".npy":
            return FeatureAnchors(FileMatrix.from_npy(path.open("rb")), str(path))
        return _from_archive(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path}: not a whole {path.suffix} file of numbers and strings ({error}). Save it again."
        ) from error


def _from_archive(path: Path) -> FeatureAnchors:
    with zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        chosen = members[_matrix_name(list(members), str(path))]
        unpacked = tempfile.TemporaryFile()  # noqa: SIM115 - The matrix closes it.
        try:
            shutil.copyfileobj(archive.open(chosen), unpacked)
        except BaseException:
            unpacked.close()
            raise
        unpacked.seek(0)
        matrix = FileMatrix.from_npy(unpacked)
        arrays = {
            name: np.lib.format.read_array(archive.open(member))
            for name, member in members.items()
            if name.lower() in {"id", "tag"}
        }
    return _with_descriptions(matrix, arrays, str(path))


def _matrix_name(names: Sequence[str], source: str) -> str:
    others = [name for name in names if name.lower() not in DESCRIPTIONS]
    chosen = [name for name in others if name.lower() in {"features", "x"}] or others
    if len(chosen) != 1:
        raise InputError(
            f"{source}: cannot tell which array holds the anchors among [{some(names, 8)}]. Name it 'features'."
        )
    return chosen[0]


def _with_descriptions(
    matrix: Any, arrays: Mapping[str, Any], source: str, columns: Sequence[str] | None = None
) -> FeatureAnchors:
    texts = {
        name.lower(): values.astype(str).ravel().tolist()
        for name, values in arrays.items()
        if name.lower() in {"id", "tag"}
    }
    return FeatureAnchors(matrix, source, ids=texts.get("id"), tags=texts.get("tag"), columns=columns)
