"""A repair's output folder: the model and `repair.json`, whole or not at all.

A folder is replaced only if it is empty, or holds an untouched earlier repair of the same two models.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from caba._errors import InputError, some
from caba._files.folders import NEW_FOLDER, entries_to_replace, written
from caba._files.manifest import files_beside, manifest

RECORD_NAME = "repair.json"


def resume_file(out: Path) -> Path:
    """Where a repair that will write this folder keeps its progress: beside it."""
    return out.resolve().with_name(f"{out.resolve().name}.caba-resume")


def require_replaceable(out: Path, models: Iterable[Any]) -> None:
    """Check the folder before any work.

    Raises:
        InputError: Writing there would lose something.
    """
    paths = [Path(model).resolve() for model in models if isinstance(model, str | os.PathLike)]
    if any(path.is_relative_to(out.resolve()) for path in paths):
        raise InputError(f"{out}: it holds one of the two models. {NEW_FOLDER}")
    _earlier_inputs(out)


def write_repair(out: Path, save: Callable[[Path], object], record: Mapping[str, Any]) -> None:
    """Write the model, and the record with the model's digests.

    Raises:
        InputError: The folder holds something else, or cannot be written.
    """
    with written(out) as folder:
        save(folder)
        content = to_json({**record, "files": _model_files(folder)}, indent=2, inf_nan_mode="strings")
        (folder / RECORD_NAME).write_bytes(content)
        require_same_models(out, record["inputs"])


def require_same_models(out: Path, inputs: Mapping[str, str]) -> None:
    """Refuse to replace the repair of other models, by the digests in `inputs`.

    Raises:
        InputError: The folder holds one.
    """
    earlier = _earlier_inputs(out)
    if earlier and any(earlier.get(role) != inputs[role] for role in ("current", "candidate")):
        raise InputError(f"{out}: it holds an earlier repair of other models. {NEW_FOLDER}")


def _earlier_inputs(out: Path) -> dict[str, str] | None:
    if not (entries := entries_to_replace(out)):
        return None
    try:
        record = json.loads((out / RECORD_NAME).read_bytes())
        if record["files"] == _model_files(out):
            return dict(record["inputs"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{out}: it holds {some(entries)}, which is not an untouched repair. {NEW_FOLDER}")


def _model_files(folder: Path) -> dict[str, str]:
    return manifest(folder, files_beside(folder, RECORD_NAME))
