"""`caba.split`: set anchors aside from a batch, before anything is trained on it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from caba._anchors import partition
from caba._anchors.batches import Batch, open_batch
from caba._anchors.inputs import InputAnchors
from caba._anchors.prompts import Wording, prompts_of, quotations
from caba._anchors.sets import content_digests, save
from caba._anchors.texts import TextAnchors
from caba._errors import InputError, some
from caba._files.folders import replacing
from caba._retention.scores import Indices

By = Literal["row", "group", "episode", "block"]
_END_FLAGS = ("done", "dones", "terminal", "terminals", "terminated")
_USUAL_FIELDS = {"group": ("group",), "episode": ("episode", "episode_index", "episode_id", *_END_FLAGS)}
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True, eq=False)
class Split:
    """Where each row went. Rows are counted from 0.

    Attributes:
        train_rows: The rows to train on.
        anchor_rows: The rows held out.
        gap_rows: Rows too near an anchor to train on.
        units: How many rows, groups, episodes or blocks there were, with duplicates joining theirs into one.
        anchor_units: How many of those were held out.
        duplicates: How many rows repeat another's features or prompt.
        train: The file of training rows, if files were written.
        anchors: The file of anchors.
        gap: The file of gap rows, if there are any.
        gate_anchors: The file for a linear head: `anchors` or, if the table has other columns, its numbers.
    """

    train_rows: Indices
    anchor_rows: Indices
    gap_rows: Indices
    units: int
    anchor_units: int
    duplicates: int
    train: Path | None = None
    anchors: Path | None = None
    gap: Path | None = None
    gate_anchors: Path | None = None


def split(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    fraction: float | None = None,
    count: int | None = None,
    by: By | None = None,
    field: str | Sequence[Any] | None = None,
    block_size: int | None = None,
    gap: int = 0,
    seed: int = 0,
) -> Split:
    """Divide a batch into training rows and anchors. Duplicates always land on one side.

    Args:
        data: A file of features, raw inputs or text records; or an array, a data frame or a list of records.
        out: For a file, a new folder for `train` and `anchors` in the file's own format.
        fraction: The share of rows to hold out; by default 0.1. Whole units come as near to it as they can.
        count: The number of rows to hold out, in place of `fraction`.
        by: What stays together. By default a "group" if `field` is given, a "block" if `block_size` is, and
            otherwise a "row".
        field: The column, array or key (`outer.inner` if nested) that names each row's group or episode, or
            those names themselves. One called `done` or `terminal` marks each episode's last row.
        block_size: The consecutive rows in a block.
        gap: Keep this many rows on each side of an anchor out of training, where windows overlap.
        seed: The same seed and content give the same split.

    Raises:
        InputError: The data, a setting or the folder cannot be used, or the rows cannot be divided.

    Example:
        >>> import caba
        >>> rows = [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0], [6.0, 7.0]]
        >>> result = caba.split(rows, count=2, field=["ann", "bo", "ann", "bo"])
        >>> result.anchor_rows.tolist() in ([0, 2], [1, 3])
        True
    """
    by = by or ("group" if field is not None else "block" if block_size is not None else "row")
    _check_settings(fraction, count, by, field, block_size, gap)
    if out is not None:
        _require_new(Path(out), data)
    batch = open_batch(data, [field] if isinstance(field, str) else _USUAL_FIELDS.get(by, ()))
    source, size = batch.content.source, len(batch.content)
    if size < 2 or size <= (count or 0):
        raise InputError(
            f"{source}: it has {size:,} rows, which would leave none for training or for anchors."
        )
    digests = content_digests(batch.content)
    repeats = _repeats(batch, digests)
    keys = (
        ()
        if by == "row"
        else [n // block_size for n in range(size)]
        if block_size
        else _keys(batch, by, field)
    )
    units = partition.units_of(size, [*repeats, *partition.links(keys)])
    if not units.any():
        joined = "duplicates of one another" if by == "row" else f"in one {by}, or joined by duplicates"
        raise InputError(
            f"{source}: all its rows are {joined}, so it cannot be split. Use smaller units or more data."
        )
    held = partition.draw(units, digests, count or size * (fraction or 0.1), seed)
    skipped = partition.near(held, gap)
    if (held | skipped).all():
        raise InputError(
            f"{source}: a gap of {gap:,} leaves no row to train on. Use a smaller one, or larger blocks."
        )
    result = Split(
        train_rows=np.flatnonzero(~(held | skipped)),
        anchor_rows=np.flatnonzero(held),
        gap_rows=np.flatnonzero(skipped),
        units=int(units.max()) + 1,
        anchor_units=len(np.unique(units[held])),
        duplicates=size - 1 - int(partition.units_of(size, repeats).max()),
    )
    return result if out is None else _write(result, batch, Path(out), Path(data).suffix)


def _check_settings(
    fraction: float | None, count: int | None, by: str, field: object, block_size: int | None, gap: int
) -> None:
    faults = {
        f"Split by one of {', '.join(get_args(By))}, not {by!r}.": by not in get_args(By),
        "Give a fraction or a count, not both.": fraction is not None and count is not None,
        f"The fraction is {fraction}; give a share between 0 and 1.": fraction is not None
        and not 0 < fraction < 1,
        f"The count is {count}; give a whole number from 1.": count is not None and count < 1,
        f"A field names groups or episodes, and this split is by {by}.": field is not None
        and by not in _USUAL_FIELDS,
        "Splitting by block needs a block size from 1.": by == "block" and (block_size or 0) < 1,
        f"A block size is for blocks, and this split is by {by}.": by != "block" and block_size is not None,
        f"The gap is {gap}; give a number of rows from 0.": gap < 0,
    }
    if any(faults.values()):
        raise InputError(" ".join(fault for fault, applies in faults.items() if applies))


def _require_new(out: Path, data: object) -> None:
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            "Only a file is split into files. Leave out `out`, and use train_rows and anchor_rows."
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out.samefile(Path.cwd())):
        raise InputError(f"{out}: it is in use, and a split replaces nothing. Choose a new folder for --out.")


def _repeats(batch: Batch, digests: list[str]) -> list[partition.Link]:
    if isinstance(batch.content, InputAnchors):
        return partition.links([w or d for w, d in zip(batch.content.wordings(), digests, strict=True)])
    if not isinstance(batch.content, TextAnchors):
        return partition.links(digests)
    wordings = [Wording.of(item) for item in batch.content.items]
    prompts = prompts_of(wordings)
    rows = {prompt: row for row, prompt in enumerate(prompts)}
    quoted = enumerate(quotations(rows, wordings))
    return partition.links(prompts) + [
        (row, rows[p]) for row, found in quoted for p in found - {prompts[row]}
    ]


def _keys(batch: Batch, by: str, field: str | Sequence[Any] | None) -> list[str] | list[int]:
    source, names = batch.content.source, {name.casefold(): name for name in batch.fields}
    name = "field"
    if field is None or isinstance(field, str):
        wanted = [field.casefold()] if field else _USUAL_FIELDS[by]
        if not (name := next((names[each] for each in wanted if each in names), "")):
            raise InputError(
                f"{source}: it has no field {field or by!r}, only [{some(batch.fields, 8)}]. "
                f"Name the one that holds each row's {by} with --field."
            )
        field = batch.values(name)
    values = ["" if value is None or value != value else str(value).strip() for value in field]
    if len(values) != len(batch.content):
        raise InputError(f"{source}: {name!r} has {len(values):,} values for {len(batch.content):,} rows.")
    flags = by == "episode" and name.casefold() in _END_FLAGS
    for row, value in enumerate(values):
        if not value or (flags and value.lower() not in _FLAGS):
            place = f"line {batch.lines[row]}" if batch.lines else f"row {row}"
            needs = "true or false" if flags else f"its {by}"
            raise InputError(
                f"{source}, {place}: {name!r} is {repr(value) if value else 'empty'}. Give it {needs}."
            )
    return list(accumulate((_FLAGS[value.lower()] for value in values[:-1]), initial=0)) if flags else values


def _write(result: Split, batch: Batch, out: Path, suffix: str) -> Split:
    parts = {"train": result.train_rows, "anchors": result.anchor_rows, "gap": result.gap_rows}
    names = {part: part + suffix for part, rows in parts.items() if len(rows)}
    try:
        with replacing(out) as folder:
            for part, name in names.items():
                batch.copy(np.isin(np.arange(len(batch.content)), parts[part]), folder / name)
            usable = batch.features_of(folder / names["anchors"]) if batch.features_of else None
            names["gate_anchors"] = save(usable, folder).name if usable else names["anchors"]
            _require_new(out, batch.content.source)
    except OSError as error:
        raise InputError(
            f"{out}: cannot be written ({error}). Check its permissions and the free space."
        ) from error
    files: dict[str, Any] = {part: out / name for part, name in names.items()}
    return replace(result, **files)
