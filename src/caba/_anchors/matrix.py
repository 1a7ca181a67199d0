"""A feature matrix that need not fit in memory."""

import io
import math
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from tokenize import TokenError
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from caba._retention.scores import Indices

DAMAGE = (
    ValueError, EOFError, SyntaxError, TokenError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
"""What a damaged `.npy` or `.npz` file raises. Its header is Python, and can claim any size."""

BLOCK_VALUES = 1 << 20


class Matrix(Protocol):
    """As much of a NumPy array as anchors need."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


class FileMatrix:
    """Rows read from an open file when asked for. A memory map would keep all it touched resident."""

    def __init__(
        self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], order: str = "C"
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._stream, self._offset, self._by_column = stream, stream.tell(), order == "F"
        weakref.finalize(self, stream.close)
        if stream.seek(0, io.SEEK_END) < self._offset + math.prod(shape) * dtype.itemsize:
            raise ValueError("it ends before its last row")

    @classmethod
    def from_npy(cls, stream: IO[bytes]) -> "FileMatrix":
        """Take over a stream at the start of an `.npy` file."""
        try:
            layout = np.lib.format
            short = layout.read_magic(stream) == (1, 0)
            header = layout.read_array_header_1_0 if short else layout.read_array_header_2_0
            shape, by_column, dtype = header(stream)
        except BaseException:
            stream.close()
            raise
        return cls(stream, shape, dtype, "F" if by_column else "C")

    @classmethod
    def from_blocks(cls, pieces: Iterable[NDArray[Any]], width: int, dtype: np.dtype[Any]) -> "FileMatrix":
        """Collect consecutive rows in a temporary file."""
        stream, height = tempfile.TemporaryFile(), 0  # noqa: SIM115 - The matrix closes it.
        try:
            for piece in pieces:
                stream.write(np.ascontiguousarray(piece, dtype).data)
                height += len(piece)
        except BaseException:
            stream.close()
            raise
        stream.seek(0)
        return cls(stream, (height, width), dtype)

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        height, width = self.shape
        start, stop, _ = rows.indices(height)
        if self._by_column:
            return np.stack([self._read(column * height + start, stop - start) for column in range(width)]).T
        return self._read(start * width, (stop - start) * width).reshape(stop - start, width)

    def _read(self, first: int, count: int) -> NDArray[Any]:
        self._stream.seek(self._offset + first * self.dtype.itemsize)
        return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)


def blocks(matrix: Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
    """The matrix in bounded pieces, each with the number of its first row."""
    height = max(1, BLOCK_VALUES // max(1, matrix.shape[1]))
    for start in range(0, matrix.shape[0], height):
        yield start, matrix[start : start + height]


def runs(rows: Indices) -> list[slice]:
    """Row numbers as slices of neighbours, in the same order."""
    ends = [*(np.flatnonzero(rows[1:] != rows[:-1] + 1) + 1).tolist(), len(rows)]
    return [slice(rows[start], rows[end - 1] + 1) for start, end in zip([0, *ends], ends, strict=False)]


def write_npy(
    stream: IO[bytes], pieces: Iterable[NDArray[Any]], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> None:
    """Write consecutive rows as one `.npy` file."""
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    for piece in pieces:
        stream.write(np.ascontiguousarray(piece, dtype).tobytes())
