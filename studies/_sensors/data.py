"""UCI-HAR, from the official archive or an .npz, as the retention paper's groups of subjects."""

import contextlib
import io
import shutil
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import click
import numpy as np

import caba
from studies._study import note

URL = "https://archive.ics.uci.edu/static/public/240/human+activity+recognition+using+smartphones.zip"
DOWNLOADED = Path("build/studies/uci-har.zip")
ACTIVITIES = 6
SUBJECT_RANGES = ((1, 5), (6, 10), (11, 15), (16, 20), (21, 25))
_FIELDS = ("X", "y", "subject")
_NAMES = [f"{field}_{part}" for part in ("train", "test") for field in _FIELDS]
_FIX = f"Give --data the official archive, its unpacked folder, or an .npz with {', '.join(_NAMES)}."

data_option = click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    help=f"UCI-HAR: its .zip, its folder, or an .npz. By default it is downloaded to {DOWNLOADED}.",
)


@dataclass(frozen=True, eq=False)
class Rows:
    """Standardised features, and activities counted from 0."""

    features: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows) -> "Rows":
        return Rows(self.features[rows], self.labels[rows])

    @classmethod
    def join(cls, parts: Iterable["Rows"]) -> "Rows":
        features, labels = zip(*((part.features, part.labels) for part in parts), strict=True)
        return cls(np.concatenate(features), np.concatenate(labels))


def load(path: Path | None, *, development: bool = False) -> list[tuple[Rows, Rows]]:
    """Each group's official training and test rows, standardised by the training statistics.

    For `development`, each group's last training subject stands in for its test subjects.

    Raises:
        InputError: The data cannot be downloaded or read, or is not UCI-HAR.
    """
    path = path or download()
    arrays = read(path)
    mean, deviation = arrays["X_train"].mean(axis=0), arrays["X_train"].std(axis=0)

    def rows(part, first, last):
        features, labels, subjects = (arrays[f"{field}_{part}"] for field in _FIELDS)
        if not (own := (first <= subjects) & (subjects <= last)).any():
            raise caba.InputError(f"{path}: subject_{part} has nobody from {first} to {last}. {_FIX}")
        scaled = (features[own] - mean) / np.where(deviation > 0, deviation, 1)
        return Rows(scaled, labels[own].astype(np.intp) - 1)

    def group(first, last):
        if not development:
            return rows("train", first, last), rows("test", first, last)
        held = int(arrays["subject_train"].max(where=arrays["subject_train"] <= last, initial=first))
        return rows("train", first, held - 1), rows("train", held, held)

    return [group(*subjects) for subjects in SUBJECT_RANGES]


def download() -> Path:
    """The official archive, fetched once. A broken transfer leaves nothing behind."""
    if DOWNLOADED.exists():
        return DOWNLOADED
    note(f"Downloading {URL}")
    partial = DOWNLOADED.with_suffix(".part")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(URL, timeout=60) as response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
        zipfile.ZipFile(partial).close()
        return partial.replace(DOWNLOADED)
    except (OSError, HTTPException, zipfile.BadZipFile) as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise caba.InputError(f"{URL}: cannot be downloaded ({error}). {_FIX}") from error


def read(path: Path) -> dict[str, np.ndarray]:
    """The six arrays, in float32, so that every form of the data gives the same result."""
    try:
        arrays = _from_folder(path) if path.is_dir() else _from_archive(path)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise caba.InputError(f"{path}: cannot be read ({error}). {_FIX}") from error
    if missing := [name for name in _NAMES if name not in arrays]:
        raise caba.InputError(f"{path}: it lacks {', '.join(missing)}. {_FIX}")
    for part in ("train", "test"):
        features, labels, subjects = (arrays[f"{field}_{part}"] for field in _FIELDS)
        aligned = features.ndim == 2 and labels.shape == subjects.shape == features.shape[:1]
        if not aligned or features.shape[1:] != arrays["X_train"].shape[1:]:
            shapes = ", ".join(f"{name} {arrays[name].shape}" for name in _NAMES)
            raise caba.InputError(f"{path}: its shapes do not fit together: {shapes}. {_FIX}")
        if not (np.isfinite(features).all() and np.isin(labels, range(1, ACTIVITIES + 1)).all()):
            raise caba.InputError(f"{path}: X_{part} must be finite, and y_{part} from 1 to {ACTIVITIES}.")
    return arrays


def _from_folder(folder: Path) -> dict[str, np.ndarray]:
    found = {file.stem: file for file in sorted(folder.rglob("*.txt"))}
    return {name: _parse(name, found[name].read_bytes()) for name in _NAMES if name in found}


def _from_archive(file) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        members = {Path(name).name: name for name in archive.namelist() if "__MACOSX" not in name}
        if "UCI HAR Dataset.zip" in members:
            # The repository wraps the authors' archive in another.
            return _from_archive(io.BytesIO(archive.read(members["UCI HAR Dataset.zip"])))
        texts = {name: members[f"{name}.txt"] for name in _NAMES if f"{name}.txt" in members}
        if texts:
            return {name: _parse(name, archive.read(member)) for name, member in texts.items()}
        packed = {name: members[f"{name}.npy"] for name in _NAMES if f"{name}.npy" in members}
        return {
            name: np.load(io.BytesIO(archive.read(member))).astype(np.float32)
            for name, member in packed.items()
        }


def _parse(name: str, content: bytes) -> np.ndarray:
    if not content.strip():
        raise ValueError(f"{name}.txt is empty")
    try:
        return np.loadtxt(io.BytesIO(content), encoding="utf-8-sig").astype(np.float32)
    except ValueError as error:
        raise ValueError(f"{name}.txt: {error}") from error
