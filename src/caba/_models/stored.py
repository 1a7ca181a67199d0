"""A model as files, for whoever keeps it."""

from pathlib import Path
from typing import Any

from caba._models.kind import ModelFiles
from caba._models.kinds import is_list, kind_of
from caba._models.update import Settings, Stored

__all__ = ["ModelFiles", "Stored", "candidate_files", "fetch", "model_files"]


def model_files(model: Any, settings: Settings | None = None) -> ModelFiles:
    """Find, fetch or write the files of a model of any kind.

    Raises:
        InputError: It is not a model that caba reads.
    """
    return kind_of(model).files(model, settings or Settings())


def candidate_files(candidate: Any, settings: Settings) -> ModelFiles:
    """The same for a candidate, which may be a list of them.

    Raises:
        InputError: It is not a model that caba reads.
    """
    if not is_list(candidate):
        return model_files(candidate, settings)
    from caba._models.lists import listed

    return listed(candidate, settings).files


def fetch(repository: str, commit: str) -> Path:
    """The folder of a hub model at a pinned commit.

    Raises:
        InputError: The hub does not supply it.
    """
    from caba._models.language.kind import language_support

    folder: Path = language_support("sources").find_folder(repository, revision=commit)
    return folder
