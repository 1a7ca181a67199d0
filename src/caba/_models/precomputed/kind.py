"""Precomputed outputs as a kind. A model is a table, and an anchor's input is its id."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.input_files import columns_of, described
from caba._anchors.inputs import UNNAMED, InputAnchors, objects
from caba._anchors.matrix import DAMAGE
from caba._anchors.names import DESCRIPTIONS
from caba._errors import InputError
from caba._models.kind import ModelFiles
from caba._models.precomputed.table import VALUE_NAMES, OutputTable, output_table
from caba._models.rows.blends import Blend
from caba._models.rows.kind import RowKind
from caba._models.rows.reading import log
from caba._models.rows.sources import Source
from caba._models.update import Settings, Update

_SUFFIXES = (".npy", ".csv", ".tsv", ".parquet", ".xlsx", ".jsonl", ".ndjson")


class Precomputed(RowKind):
    """caba cannot ship a model between two that it never sees: by default it is the candidate or nothing."""

    name = "precomputed"
    description = (
        "probabilities or log-probabilities from any system, one row an anchor: an array, a data frame, "
        ".npy, .npz, CSV, Parquet or JSON Lines"
    )
    default_path = "whole"
    libraries = ("numpy",)
    batch_size = 1 << 20

    def recognises(self, model: Any) -> bool:
        if not isinstance(model, Path):
            named = isinstance(model, Mapping) and any(name in model for name in VALUE_NAMES)
            return named or isinstance(model, OutputTable) or hasattr(model, "__array__")
        if model.suffix.lower() == ".npz" and zipfile.is_zipfile(model):
            # A damaged one is left to the reader of linear heads to name.
            with suppress(*DAMAGE), zipfile.ZipFile(model) as archive:
                return any(Path(name).stem.lower() in VALUE_NAMES for name in archive.namelist())
        return model.suffix.lower() in _SUFFIXES and not model.is_dir()

    def read(self, path: Path) -> OutputTable:
        return output_table(*columns_of(path))

    def copy(self, model: Any) -> OutputTable:
        return model if isinstance(model, OutputTable) else output_table(columns_of(model)[0], "The outputs")

    def save(self, model: OutputTable, folder: Path) -> None:
        named: dict[str, Any] = {"id": model.ids, "classes": model.classes_}
        np.savez(
            folder / "model.npz", logits=model.logits, **{k: v for k, v in named.items() if v is not None}
        )

    def logits(self, model: OutputTable, inputs: Any) -> NDArray[np.float64]:
        return model.rows(inputs)

    def classes(self, model: OutputTable) -> Any:
        return model.classes

    def pack(self, model: Any) -> Any:
        if not isinstance(model, Blend):
            return model
        others = set(model.parts[1].ids)
        ids = [name for name in model.parts[0].ids if name in others]
        return OutputTable(log(model.predict_proba(ids)), ids, model.classes)

    def read_anchors(self, source: Any) -> InputAnchors:
        """Only the ids, labels and tags of any file of anchors, which may be one of the tables itself."""
        if isinstance(source, InputAnchors):
            return source
        columns, name = columns_of(source)
        count = next((len(values) for key, values in columns.items() if key.lower() != "classes"), 0)
        kept = {key: values for key, values in columns.items() if key.lower() in DESCRIPTIONS}
        anchors = described(kept | {UNNAMED: np.arange(count)}, name)
        return replace(anchors, columns={UNNAMED: objects(anchors.ids)})

    def open(self, current: Any, candidate: Any, anchors: InputAnchors, settings: Settings) -> Update:
        from caba._models.rows.update import open_rows

        old, new = Source(self, current, "current", settings), Source(self, candidate, "candidate", settings)
        for source in (old, new):
            if source.model.ids is None:
                if len(source.model.logits) != len(anchors):
                    raise InputError(
                        f"{source.name} has {len(source.model.logits):,} rows and {anchors.source} "
                        f"{len(anchors):,}. Give one row an anchor in their order, or give each an 'id'."
                    )
                source.model = replace(source.model, ids=anchors.columns[UNNAMED].tolist())
        return open_rows(old, new, anchors, settings)

    def files(self, model: Any, settings: Settings) -> ModelFiles:
        source = Source(self, model, "model", settings)
        if source.model.ids is None:
            raise InputError(f"{source.name}: a store's anchors change, so give each row of outputs an 'id'.")
        return source.files
