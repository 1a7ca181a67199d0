"""Anchors that are images. Files are read at once, so that a digest covers the pixels."""

import io
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.input_files import read_inputs
from caba._anchors.inputs import UNNAMED, InputAnchors, objects
from caba._errors import InputError, import_extra, some
from caba._files.limits import MOST_TEXT_BYTES, require_size

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_COLUMNS = ("image", "images", "img", "file_name", "file", "path")


def read_images(source: Any) -> InputAnchors:
    """Read a folder of images, or any inputs that hold images, their bytes or their paths.

    In a folder, an image's id is its path there, and its label the name of the subfolder that it lies in.

    Raises:
        InputError: They are not images.
    """
    if isinstance(source, InputAnchors) and source.columns.keys() == {UNNAMED}:
        return source
    on_disk = isinstance(source, str | os.PathLike)
    if on_disk and Path(source).is_dir():
        anchors, home = _listed(Path(source)), Path(source)
    else:
        anchors, home = read_inputs(_portable(source)), Path(source).parent if on_disk else Path()
    columns = {name.casefold(): values for name, values in anchors.columns.items()}
    names = [name for name in _COLUMNS if name in columns][:1] or [*columns]
    if len(names) > 1:
        raise InputError(
            f"{anchors.source}: cannot tell which of {some(columns, 5)} holds the images. Name it 'image'."
        )
    values = columns[names[0]]
    if values.dtype == object:
        cells = [
            cell.get("bytes") or cell.get("path") if isinstance(cell, Mapping) else cell for cell in values
        ]
        values = objects(_encoded(cells, home, anchors))
    elif len(values):
        values = _channels_last(values, anchors.source)
    return replace(anchors, columns={UNNAMED: values})


def _listed(folder: Path) -> InputAnchors:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    paths = sorted(path for path in found if not any(part.startswith((".", "__")) for part in path.parts))
    ids = [path.as_posix() for path in paths]
    return InputAnchors(
        str(folder), {UNNAMED: objects(ids)}, ids, None, [p.parent.name or None for p in paths]
    )


def _portable(source: Any) -> Any:
    """Objects in memory as values that anchors can hold: paths as text, and images as PNG."""
    if isinstance(source, Mapping):
        return {name: _cell(values) for name, values in source.items()}
    return _cell(source) if isinstance(source, list | tuple) else source


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        arrays = {each.shape for each in value if isinstance(each, np.ndarray)}
        if len(arrays) > 1:
            pillow = import_extra("PIL.Image", extra="llm", purpose="An image")
            value = [pillow.fromarray(_channels_last(each[None], "anchors")[0].squeeze()) for each in value]
        return [_portable(each) if isinstance(each, Mapping) else _cell(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "getexif"):
        content = io.BytesIO()
        value.convert("RGB").save(content, "PNG", compress_level=1, exif=value.getexif())
        return content.getvalue()
    return value


def _encoded(cells: list[Any], home: Path, anchors: InputAnchors) -> list[bytes]:
    pillow, images, total = import_extra("PIL.Image", extra="llm", purpose="An image"), [], 0
    for n, cell in enumerate(cells):
        try:
            total += (home / cell).stat().st_size if isinstance(cell, str) else len(cell)
            require_size(anchors.source, total, MOST_TEXT_BYTES)
            images.append((home / cell).read_bytes() if isinstance(cell, str) else bytes(cell))
            pillow.open(io.BytesIO(images[-1]))
        except (OSError, TypeError, ValueError, pillow.DecompressionBombError) as error:
            cause = f"{home / cell}: {error.strerror}" if getattr(error, "strerror", None) else "not an image"  # type: ignore[union-attr]
            raise InputError(
                f"{anchors.source}: anchor {anchors.id(n)!r} cannot be read ({cause}). Mend or remove it."
            ) from error
    return images


def _channels_last(values: NDArray[Any], source: str) -> NDArray[Any]:
    shape = values.shape[1:]
    if values.dtype == np.uint8 and len(shape) == 3 and shape[2] > 4 >= shape[0]:
        return np.ascontiguousarray(values.transpose(0, 2, 3, 1))
    if values.dtype != np.uint8 or not (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))):
        raise InputError(
            f"{source}: found {values.dtype} values of shape {values.shape}. Give images before any "
            "processing, since the processor is part of the model: uint8, as images × height × width × "
            "colours."
        )
    return values
