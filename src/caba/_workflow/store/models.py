"""Putting models into a store, and getting them back."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from caba._errors import InputError, VerificationError, some
from caba._files.manifest import manifest, manifest_digest
from caba._models.stored import ModelFiles, Stored, fetch
from caba._models.update import Settings
from caba._progress import Progress
from caba._receipts.entries import Entry, Proposal
from caba._receipts.parts import HubModel, RetentionTerms, StoredModel, Version
from caba._store.history import History
from caba._store.state import State


def described(files: ModelFiles) -> StoredModel:
    """A model's record."""
    return StoredModel(
        name=files.name,
        kind=files.kind,
        digest=manifest_digest(files.files),
        files=dict(files.files),
        representation=files.representation,
        address=files.address or None,
        hub=HubModel(repo=files.hub[0], commit=files.hub[1]) if files.hub else None,
        base=described(files.base) if files.base else None,
    )


def keep(history: History, files: ModelFiles) -> None:
    """Copy a model and its base into the store. A hub model is kept by its revision and digests alone."""
    if not files.hub:
        for name, digest in files.files.items():
            history.artifacts.put(files.folder / name, digest)
    if files.base:
        keep(history, files.base)


def in_place(files: ModelFiles) -> Stored:
    """The user's model where it lies, so that it is located, and saved from memory, only once."""
    return _handle(described(files), files.folder, in_place(files.base) if files.base else None)


def _handle(model: StoredModel, folder: Path, base: Stored | None, name: str | None = None) -> Stored:
    address = model.address or model.name
    return Stored(
        folder, name or model.name, base, address, model.hub.commit if model.hub else None, model.kind
    )


def model_paths(history: History, model: StoredModel, name: str) -> dict[str, Path]:
    """Where each of a model's files can be read, once its digest is checked.

    Raises:
        VerificationError: A file is missing or has changed.
    """
    if model.hub:
        folder = fetch(model.hub.repo, model.hub.commit)
        found = manifest(folder, [file for file in model.files if (folder / file).is_file()])
        if changed := [file for file, digest in model.files.items() if found.get(file) != digest]:
            raise VerificationError(
                f"{folder}: {some(changed)} is not what {name} pinned. Download it again."
            )
        return {file: folder / file for file in model.files}
    with ThreadPoolExecutor() as pool:
        paths = pool.map(
            lambda file: history.artifacts.local(model.files[file], f"{file} of {name}"), model.files
        )
        return dict(zip(model.files, paths, strict=True))


class Checkout:
    """Folders of links to a store's models, for as long as `folder` lasts."""

    def __init__(self, history: History, folder: Path) -> None:
        self._history, self._folder = history, folder

    def __call__(self, model: StoredModel, name: str) -> Stored:
        folder = self._folder / model.digest
        if not folder.exists():
            paths = model_paths(self._history, model, name)
            folder.mkdir()
            for file, path in paths.items():
                (folder / file).symlink_to(path.absolute())
        return _handle(model, folder, self(model.base, f"the base of {name}") if model.base else None, name)


def settings_for(
    history: History, terms: RetentionTerms, device: str | None, progress: Progress, *, keeping: bool = True
) -> Settings:
    """How the contract has models run, with or without the outputs kept from earlier decisions."""
    local = terms.tokenizer and history.root / terms.tokenizer
    tokenizer: Any = str(local) if local and local.is_dir() else terms.tokenizer
    options: dict[str, Any] = dict(terms.options or {})
    if code := options.get("architecture"):
        if not history.trust_pickle:
            raise InputError(
                f"caba.toml names the architecture {code}, which is code. To run it, give --trust-pickle."
            )
        options["architecture"] = str(history.root / code) if re.search(r"\.py(:|$)", code) else code
    return Settings(
        terms.max_rank,
        device,
        tokenizer,
        terms.chat_template,
        terms.max_new_tokens,
        progress,
        history.cache / "kept" if keeping else None,
        history.key.secret if keeping else b"",
        history.trust_pickle,
        **options,
    )


def named_model(history: History, name: str | int) -> tuple[str, StoredModel, Entry]:
    """A model's plain name, its record, and the entry that vouches for it.

    Raises:
        InputError: The store has no model of that name, or its files have been freed.
    """
    state, name = history.head().state, str(name).lower()
    if name == "staged":
        if state.attempt is None:
            raise InputError("No model is staged. Stage one with caba propose.")
        return name, state.attempt.staged, history.entry(state.attempt.proposal)
    if match := re.fullmatch(r"serving|v?(\d{1,20})", name):
        version, entry = history.version(int(match[1] or state.serving))
        name, model = f"v{version.number}", version.model
    elif match := re.fullmatch(r"(candidate|staged)-(\d{1,20})", name):
        entry = history.entry(int(match[2]))
        found = getattr(entry.change, match[1]) if isinstance(entry.change, Proposal) else None
        if found is None:
            raise InputError(f"Entry {match[2]} has no {match[1]} model. See caba log.")
        model = found
    else:
        raise InputError(
            f"No model is named {name!r}. Use serving, staged, vN, candidate-ENTRY or staged-ENTRY."
        )
    require_held(history, model, name)
    return name, model, entry


def require_held(history: History, model: StoredModel, name: str) -> None:
    """Tell files that were freed on purpose from those that are lost, which reading them reports.

    Raises:
        InputError: They were freed.
    """
    missing = set(history.artifacts.missing(model.artifacts()))
    for entry in history.entries(kind="free") if missing else ():
        if entry.change.kind == "free" and missing.intersection(entry.change.files):
            raise InputError(f"The files of {name} were freed by caba gc, in entry {entry.number}.")


def next_version(state: State, model: StoredModel) -> Version:
    """The version that a gated model becomes."""
    return Version(number=state.latest + 1, parent=state.serving, model=model, lineage=state.current.lineage)
