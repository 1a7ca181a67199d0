"""`export`: a model as an ordinary folder, with its receipt."""

import json
import shutil
from pathlib import Path
from typing import Any

from caba._errors import CabaError, InputError, VerificationError, some
from caba._files.folders import replacing
from caba._files.manifest import RECEIPT_NAME, files_beside, manifest
from caba._receipts.entry_checks import open_entry
from caba._receipts.parts import StoredModel
from caba._store.history import History
from caba._workflow.store.models import model_paths, named_model
from caba._workflow.store.notes import note
from caba._workflow.store.request_document import request_document

_FIX = "Choose a new or empty folder."


def export(history: History, out: Path, name: str | int, *, base: bool) -> dict[str, Any]:
    """See `Store.export`."""
    name, model, entry = named_model(history, name)
    if base and model.base:
        name, model = f"the base of {name}", model.base
    _require_replaceable(history, out)
    with replacing(out) as folder:
        paths = _write(history, folder, name, model, entry.number)
        _require_replaceable(history, out)
    if name == "staged" and entry.change.kind == "proposal" and entry.change.request:
        note(history, "exported", entry.change.request)
    return {
        "model": name,
        "path": str(out),
        "digest": model.digest,
        "entry": entry.number,
        "files": sorted(model.files),
        "base": _base_address(model, paths),
    }


def export_requested(history: History, out: Path) -> dict[str, Any]:
    """Write the open attempt's request, and every model that it names, from one reading of the state."""
    state = history.head().state
    if (attempt := state.attempt) is None:
        raise InputError("No model is staged, so nothing is requested. Stage one with caba propose.")
    if out.is_dir() and any(out.iterdir()):
        raise InputError(f"{out}: it is not empty. {_FIX}")
    _require_replaceable(history, out)
    request = request_document(attempt.request)
    with replacing(out) as folder:
        for name in request["models"]:
            model, number = attempt.staged, attempt.proposal
            if name != "staged":
                _, model, entry = named_model(history, name)
                number = entry.number
            (folder / name).mkdir()
            _write(history, folder / name, name, model, number)
        (folder / "request.json").write_text(json.dumps(request, indent=2) + "\n", encoding="utf-8")
        _require_replaceable(history, out)
    note(history, "exported", attempt.request)
    return {"model": "requested", "path": str(out), "request": request}


def _write(history: History, folder: Path, name: str, model: StoredModel, entry: int) -> dict[str, Path]:
    paths = model_paths(history, model, name)
    for file, path in paths.items():
        shutil.copyfile(path, folder / file)
    if manifest(folder, paths) != model.files:
        raise VerificationError(f"The files of {name} changed while they were copied. Run caba verify.")
    (folder / RECEIPT_NAME).write_text(history.row(entry).envelope, encoding="utf-8")
    return paths


def _base_address(model: StoredModel, paths: dict[str, Path]) -> str | None:
    if model.base is None:
        return None
    if "adapter_config.json" not in paths:
        return model.base.address
    return str(json.loads(paths["adapter_config.json"].read_bytes()).get("base_model_name_or_path"))


def _require_replaceable(history: History, out: Path) -> None:
    """Only an untouched export may be replaced, since a store has all that it holds."""
    if out.resolve().is_relative_to(history.folder.resolve()):
        raise InputError(f"{out}: this is inside the store. {_FIX}")
    if not out.is_dir():
        if out.exists():
            raise InputError(f"{out}: this is a file, and export writes a folder. {_FIX}")
        return
    if Path.cwd().is_relative_to(out.resolve()) or out.resolve().is_mount():
        raise InputError(
            f"{out}: the working folder or a mount point cannot be replaced whole. Name a folder in it."
        )
    if not (names := sorted(path.name for path in out.iterdir())):
        return
    try:
        change = open_entry((out / RECEIPT_NAME).read_bytes()).entry.change
    except (OSError, CabaError) as error:
        raise InputError(f"{out}: it holds {some(names)}, which caba export did not write. {_FIX}") from error
    models = [model for model in (change.model, getattr(change, "candidate", None)) if model]
    exported = [each.files for model in models for each in (model, model.base) if each]
    if manifest(out, files_beside(out)) not in exported:
        raise InputError(f"{out}: it has changed since it was exported, and would be lost. {_FIX}")
