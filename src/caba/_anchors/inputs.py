"""Anchors that are a model's raw inputs: arrays, text, a table's rows or encoded files."""

import base64
import hashlib
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.names import require_distinct
from caba._errors import InputError, some
from caba._files.limits import MOST_ROWS, too_many
from caba._retention.scores import Indices

UNNAMED = ""
"""The one column of inputs that came as a bare array or list."""
SUFFIX = ".inputs"
_DESCRIBED = ("own_ids", "own_tags", "own_labels", "own_tasks")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?")
Texts = Sequence[str | None] | None


@dataclass(eq=False)
class InputAnchors:
    """Named columns whose first axis is the anchors.

    Attributes:
        source: The file's name, for messages.
        columns: Arrays of numbers or times, of any shape; or of objects, which are JSON values or bytes.

    Raises:
        InputError: The columns differ in length, or ids repeat.
    """

    source: str
    columns: Mapping[str, NDArray[Any]]
    own_ids: Sequence[str] | None = None
    own_tags: Texts = None
    own_labels: Texts = None
    own_tasks: Texts = None

    def __post_init__(self) -> None:
        described = {name[4:]: getattr(self, name) for name in _DESCRIBED if getattr(self, name) is not None}
        for name, values in {**self.columns, **described}.items():
            if len(values) != len(self):
                raise InputError(
                    f"{self.source}: {name!r} has {len(values):,} values for {len(self):,} anchors. "
                    "Give one a row."
                )
        if len(self) > MOST_ROWS:
            raise too_many(self.source, MOST_ROWS)
        require_distinct(self.own_ids or [], self.source)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def id(self, anchor: int) -> str:
        """The anchor's id: by default its row number from 0."""
        return str(anchor) if self.own_ids is None else self.own_ids[anchor]

    def tag(self, anchor: int) -> str | None:
        return None if self.own_tags is None else self.own_tags[anchor]

    @cached_property
    def ids(self) -> list[str]:
        return list(self.own_ids or map(str, range(len(self))))

    @property
    def tags(self) -> list[str | None]:
        return list(self.own_tags or [None] * len(self))

    @property
    def labels(self) -> list[str | None]:
        return list(self.own_labels or [None] * len(self))

    @property
    def has_labels(self) -> bool:
        return any(self.own_labels or ())

    @property
    def tasks(self) -> list[str | None]:
        return list(self.own_tasks or [None] * len(self))

    @cached_property
    def text(self) -> NDArray[Any] | None:
        """The inputs, if each is one string."""
        only, *others = [*self.columns.values()] or [np.empty(0)]
        is_text = not others and only.dtype == object and all(isinstance(cell, str) for cell in only)
        return only if is_text else None

    def wordings(self) -> list[str]:
        """Each anchor's text, if any, less its letter case and spacing, which most text models ignore."""
        named = (values for name, values in self.columns.items() if name.lower() == "text")
        cells = next(named, [None] * len(self)) if self.text is None else self.text
        return [" ".join(cell.casefold().split()) if isinstance(cell, str) else "" for cell in cells]

    def inputs(self, anchors: Indices | slice, *, copy: bool = True) -> Any:
        """These anchors: an array if they came as one, else a dict of arrays by column."""
        own: Any = "O" if copy else None
        part = {name: np.require(values[anchors], requirements=own) for name, values in self.columns.items()}
        return part.get(UNNAMED, part)

    def take(self, anchors: Indices) -> "InputAnchors":
        """These anchors in this order, each with the id that it had."""
        described = (self.ids, self.own_tags, self.own_labels, self.own_tasks)
        picked: list[Any] = [values and [values[n] for n in anchors.tolist()] for values in described]
        return InputAnchors(self.source, {n: values[anchors] for n, values in self.columns.items()}, *picked)

    def content_digests(self) -> list[str]:
        """One SHA-256 an anchor, whatever the file's format and column order. Fractions count as float32."""
        rows = zip(
            *(_cells(self.columns[name]) for name in sorted(self.columns, key=str.casefold)), strict=True
        )
        return [hashlib.sha256(b"".join(cells)).hexdigest() for cells in rows]

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the ids, and of each column's name, type and exact values."""
        digest = hashlib.sha256(json.dumps(self.ids).encode())
        for name, values in self.columns.items():
            digest.update(json.dumps([name, values.dtype.str, values.shape]).encode())
            digest.update(_json(values.tolist()) if values.dtype == object else values.tobytes())
        return digest.hexdigest()

    def save(self, folder: Path) -> Path:
        """Write a zip archive of JSON and `.npy` members. Equal sets give equal bytes."""
        head = {name: getattr(self, name) and list(getattr(self, name)) for name in _DESCRIBED}
        objects = {name: v.tolist() if v.dtype == object else None for name, v in self.columns.items()}
        with zipfile.ZipFile(path := folder / f"anchors{SUFFIX}", "w") as archive:
            archive.writestr(member("anchors.json"), _json(head | {"columns": objects}))
            for n, values in enumerate(self.columns.values()):
                if values.dtype != object:
                    with archive.open(member(f"{n}.npy"), "w", force_zip64=True) as stream:
                        np.lib.format.write_array(stream, np.ascontiguousarray(values))
        return path

    @classmethod
    def load(cls, path: Path) -> "InputAnchors":
        """Read what `save` wrote."""
        with zipfile.ZipFile(path) as archive:
            head = json.loads(archive.read("anchors.json"), object_hook=_from_base64)
            columns = {
                name: np.lib.format.read_array(archive.open(f"{n}.npy")) if cells is None else objects(cells)
                for n, (name, cells) in enumerate(head.pop("columns").items())
            }
        return cls(str(path), columns, **head)


def objects(cells: Sequence[Any]) -> NDArray[Any]:
    """A column of objects, in which lists stay whole."""
    return np.fromiter(cells, object, len(cells))


def member(name: str) -> zipfile.ZipInfo:
    """A zip member that is the same on every platform and day."""
    info = zipfile.ZipInfo(name)
    info.create_system = 3
    return info


def joined_inputs(parts: Sequence[tuple[str, InputAnchors]], source: str) -> InputAnchors:
    """One set of several, with each part's prefix put before its ids. Columns are matched by name.

    Raises:
        InputError: The parts differ in their columns or shapes, or ids repeat.
    """
    first = parts[0][1]
    sets = [aligned(part, first) for _, part in parts]
    return InputAnchors(
        source,
        {name: _stacked([part.columns[name] for part in sets]) for name in first.columns},
        [prefix + name for prefix, part in parts for name in part.ids],
        [tag for part in sets for tag in part.tags],
        [label for part in sets for label in part.labels],
        [task for part in sets for task in part.tasks],
    )


def aligned(anchors: InputAnchors, like: InputAnchors, *, extra: bool = False) -> InputAnchors:
    """The anchors under another set's column names and in its order; with `extra`, less their other columns.

    Raises:
        InputError: They have other columns, or other shapes.
    """
    own = {name.casefold(): values for name, values in anchors.columns.items()}
    if len(like.columns) == 1 and (len(own) == 1 or (extra and "text" in own and like.text is not None)):
        own = {name.casefold(): own.get("text", next(iter(own.values()))) for name in like.columns}
    wanted = {name.casefold() for name in like.columns}
    if other := sorted(wanted - own.keys() if extra else wanted ^ own.keys()):
        raise InputError(
            f"{anchors.source} and {like.source} differ in the columns {some(filter(None, other))}. "
            "They need the same."
        )
    columns = {name: own[name.casefold()] for name in like.columns}
    for name, values in columns.items():
        if values.shape[1:] != (shape := like.columns[name].shape[1:]):
            raise InputError(
                f"{anchors.source} has inputs of shape {values.shape[1:]} and {like.source} {shape}. "
                "They need the same."
            )
    return replace(anchors, columns=columns)


def _stacked(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """A column that one file gave as text is text in all: another's values only looked like numbers."""
    if any(part.dtype == object for part in parts):
        parts = [part if part.dtype == object else as_text(part) for part in parts]
    return np.concatenate(parts)


def as_text(values: NDArray[Any]) -> NDArray[Any]:
    """A column of numbers as the text that a table showed, with None where one is missing."""
    return objects([None if v is None or v != v else str(v).removesuffix(".0") for v in values.tolist()])


def _cells(values: NDArray[Any]) -> list[bytes]:
    if values.dtype.kind not in "fiub":
        cells = values.tolist() if values.dtype == object else values.astype(str).tolist()
        digested = [_json(cell, sort_keys=True) + b"\n" for cell in cells]
        # One file gives a code as text and another, which has no types, as a number.
        rows = [n for n, cell in enumerate(cells) if cell is None or _NUMBER.fullmatch(str(cell))]
        for n, number in zip(rows, _cells(np.array([cells[n] for n in rows], np.float64)), strict=True):
            digested[n] = number
        return digested
    with np.errstate(over="ignore"):
        wide, narrow = values.astype("<f8"), values.astype("<f4")
    # Whole numbers, such as account numbers, stay exact. Adding zero turns −0 into 0.
    rounded = np.where(np.isnan(wide), np.nan, np.where(wide == np.rint(wide), wide, narrow) + 0.0)
    return [row.tobytes() for row in rounded.reshape(len(values), values[:1].size)]


def _json(value: object, *, sort_keys: bool = False) -> bytes:
    def encoded(cell: Any) -> object:
        if isinstance(cell, np.generic | np.ndarray):
            return cell.tolist()
        if isinstance(cell, bytes):
            return {"$base64": base64.b64encode(cell).decode()}
        raise InputError(f"An anchor holds a {type(cell).__name__}. Give numbers, text, times or bytes.")

    return json.dumps(value, default=encoded, sort_keys=sort_keys).encode()


def _from_base64(fields: dict[str, Any]) -> object:
    return base64.b64decode(fields["$base64"]) if fields.keys() == {"$base64"} else fields
