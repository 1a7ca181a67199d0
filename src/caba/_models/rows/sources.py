"""A loaded model with its files, and writing models of one row an anchor."""

import os
import shutil
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caba._errors import InputError, some, unreadable
from caba._files.folders import Scratch
from caba._files.manifest import files_beside, manifest
from caba._models.kind import ModelFiles
from caba._models.rows.blends import RECIPE, Blend, read_recipe
from caba._models.update import Identity, Settings, Stored

if TYPE_CHECKING:
    from caba._models.rows.kind import RowKind


class Source:
    """A model from memory, which is copied, or from a path.

    Attributes:
        model: The model, as `RowKind.unpack` gives it.
        path: The file or folder that it was read from.

    Raises:
        InputError: It cannot be read.
    """

    def __init__(self, kind: "RowKind", given: Any, role: str, settings: Settings) -> None:
        self.kind, self.name, self.path = kind, role, None
        if not isinstance(given, str | os.PathLike):
            self.model = _copied(kind, given)
            return
        self.name, self.path = given.name if isinstance(given, Stored) else str(given), inside(Path(given))
        try:
            self.files  # noqa: B018 - Hash what is about to be read, before anyone can replace it.
            self.model = read_model(kind, self.path, settings)
        except OSError as error:
            raise unreadable(self.name, error) from error
        except InputError as error:
            raise InputError(str(error).replace(str(self.path), self.name)) from error
        except Exception as error:
            raise InputError(
                f"{self.name}: cannot be loaded ({type(error).__name__}: {error!s:.300}). Save it again, "
                "with the libraries that are installed here."
            ) from error

    @cached_property
    def files(self) -> ModelFiles:
        """Its files, under the names that a gate would give them."""
        scratch, path = Scratch(), self.path
        if path is None:
            write_model(self.kind, self.model, scratch.path, None)
        elif path.is_dir():
            for name in model_names(path):
                (scratch.path / name).symlink_to((path / name).absolute())
        else:
            path.stat()
            (scratch.path / f"model{path.suffix.lower()}").symlink_to(path.absolute())
        files = manifest(scratch.path, files_beside(scratch.path))
        return ModelFiles(self.kind.name, self.name, scratch.path, files, keeps_alive=scratch)

    def identity(self) -> Identity:
        return Identity(self.name, self.files.files)

    def copy_to(self, folder: Path) -> None:
        """Write the very files that were read.

        Raises:
            InputError: They have changed since.
        """
        for name in self.files.files:
            shutil.copyfile(self.files.folder / name, folder / name)
        if manifest(folder, self.files.files) != self.files.files:
            raise InputError(f"{self.name} changed while caba was using it. Try again once it is written.")


def model_names(folder: Path) -> list[str]:
    """The files that could be a model's: not a receipt, a model card or a hidden one."""
    names = (path.name for path in folder.iterdir() if path.is_file())
    return sorted(n for n in names if n != "receipt.json" and not n.startswith(".") and not n.endswith(".md"))


def inside(path: Path) -> Path:
    """A folder that holds one file stands for that file."""
    return path / names[0] if path.is_dir() and len(names := model_names(path)) == 1 else path


def read_model(kind: "RowKind", path: Path, settings: Settings) -> Any:
    """Read what `write_model` wrote, or a user's own file.

    Raises:
        InputError: It cannot be read.
    """
    if not (path / RECIPE).is_file():
        return kind.unpack(kind.read_with(inside(path), settings))
    sort, recipe = read_recipe(path)
    parts = []
    for prefix in (f"{n}." for n in range(len(recipe["columns"]))):
        if not (names := [name for name in model_names(path) if name.startswith(prefix)]):
            raise InputError(
                f"{path}: no file of {some(model_names(path))} starts with {prefix!r}. Copy the whole folder."
            )
        with tempfile.TemporaryDirectory() as own:
            for name in names:
                Path(own, name.removeprefix(prefix)).symlink_to((path / name).absolute())
            parts.append(read_model(kind, Path(own), settings))
    return sort(kind, parts, **{name: value for name, value in recipe.items() if name != "kind"})


def write_model(kind: "RowKind", model: Any, folder: Path, like: Path | None) -> None:
    """Write a model, or a blend's parts and recipe, if possible in the format of the file `like`."""
    model = kind.pack(model)
    if not isinstance(model, Blend):
        kind.save_like(model, folder, like)
        return
    (folder / RECIPE).write_text(model.recipe(), encoding="utf-8")
    for n, part in enumerate(model.parts):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            write_model(kind, part, Path(own), like)
            for file in list(Path(own).iterdir()):
                file.rename(folder / f"{n}.{file.name}")


def _copied(kind: "RowKind", model: Any) -> Any:
    """The caller may go on training theirs."""
    if isinstance(model, Blend):
        return replace(model, parts=[_copied(kind, part) for part in model.parts])
    return kind.unpack(kind.copy(model))
