"""Telling a Stable-Baselines3 model, with no torch. The work is in `agents.py`."""

import os
import zipfile
from pathlib import Path
from typing import Any

from caba._models.modules.kind import Deferred, libraries


class Agents(Deferred):
    """A model and, if it was trained behind one, its `VecNormalize`."""

    name = "stable-baselines3"
    description = (
        "Stable-Baselines3 models: a .zip file, a folder with that and its VecNormalize, or either in memory"
    )
    audits = ("actions",)
    worker, extra = "caba._models.policies.agents:AgentKind", "sb3"

    def recognises(self, model: Any) -> bool:
        if isinstance(model, tuple) and len(model) == 2:
            return self.recognises(Path(model[0]) if isinstance(model[0], str | os.PathLike) else model[0])
        if isinstance(model, Path):
            return bool(archives(model)) and not (model / "config.json").exists()
        return "stable_baselines3" in libraries(model) and hasattr(model, "learn")


def archives(path: Path) -> list[Path]:
    """The Stable-Baselines3 files that a path is, or holds. As in `load`, it may lack its suffix."""
    if path.is_dir():
        return [file for file in sorted(path.glob("*.zip")) if _is_archive(file)]
    return [
        file for file in (path, Path(f"{path}.zip")) if file.suffix.lower() == ".zip" and _is_archive(file)
    ][:1]


def _is_archive(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return {"data", "policy.pth"} <= set(archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False
