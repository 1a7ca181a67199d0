"""Files kept under their SHA-256, in a folder or at any fsspec URL. Nothing is read without being checked."""

import hashlib
import io
import os
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from caba._errors import CabaError, InputError, VerificationError
from caba._files.folders import sync
from caba._files.manifest import file_digest

_CHUNK = 4 << 20


class Artifacts:
    """A store's files. `downloads` is a local folder for copies of remote ones.

    Raises:
        InputError: fsspec cannot open the URL.
    """

    def __init__(self, location: str, downloads: Path) -> None:
        try:
            self._fs, root = fsspec.core.url_to_fs(location, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"The store's artifacts cannot be opened: {error}.") from error
        self._root, self._downloads = f"{root.rstrip('/')}/sha256", downloads
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self.name = self._root if self._is_local else self._fs.unstrip_protocol(self._root)

    def _path(self, digest: str) -> str:
        return f"{self._root}/{digest}"

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except CabaError:
            raise
        except Exception as error:  # Each file system raises its own types.
            raise InputError(
                f"{self.name}: {error}. Check its permissions and free space. The store is unchanged."
            ) from error

    def put(self, file: Path, digest: str | None = None) -> str:
        """Keep a file durably, and return its digest.

        Raises:
            InputError: It cannot be kept, or no longer has the digest given.
        """
        with self._blaming(), file.open("rb") as source:
            return self._put(source, digest or file_digest(file), str(file))

    def put_bytes(self, content: bytes) -> str:
        """Like `put`."""
        with self._blaming():
            return self._put(io.BytesIO(content), hashlib.sha256(content).hexdigest(), "")

    def _put(self, source: BinaryIO, digest: str, name: str) -> str:
        if self._fs.exists(self._path(digest)):
            return digest
        self._fs.makedirs(self._root, exist_ok=True)
        partial = self._path(f"partial-{secrets.token_hex(8)}")
        try:
            with self._fs.open(partial, "wb") as target:
                copied = _copy(source, target)
            if copied != digest:
                raise InputError(f"{name} changed while caba was using it. Try again once it is written.")
            if self._is_local:
                sync(Path(partial))
                os.replace(partial, self._path(digest))  # noqa: PTH105
                sync(Path(self._root))
                sync(Path(self._root).parent)
            else:
                self._fs.mv(partial, self._path(digest))
        except BaseException:
            with suppress(OSError):
                self._fs.rm_file(partial)
            raise
        return digest

    def local(self, digest: str, description: str) -> Path:
        """A local file with this content, to be read and never changed.

        Raises:
            VerificationError: It is missing or has changed.
        """
        path = Path(self._path(digest)) if self._is_local else self._downloads / digest
        with self._blaming():
            if path.is_file() and file_digest(path) == digest:
                return path
            if not self._is_local and self._fs.exists(self._path(digest)):
                self._downloads.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(f"partial-{secrets.token_hex(8)}")
                self._fs.get_file(self._path(digest), str(partial))
                if file_digest(partial) == digest:
                    return partial.replace(path)
                partial.unlink()
            raise VerificationError(f"{self.fault(digest, description)}. Restore it from a backup.")

    def read(self, digest: str, description: str) -> bytes:
        """Like `local`, for a small file."""
        return self.local(digest, description).read_bytes()

    def fault(self, digest: str, description: str) -> str | None:
        """What is wrong with the stored file itself, if anything."""
        with self._blaming():
            try:
                # Through fsspec, opening a small local file costs more than hashing it.
                with (open if self._is_local else self._fs.open)(self._path(digest), "rb") as stream:
                    found = _copy(stream, None)
            except FileNotFoundError:
                return f"{description} is missing ({self.name}/{digest})"
        return None if found == digest else f"{description} has changed ({self.name}/{digest})"

    def faults(self, described: dict[str, str]) -> list[str]:
        """Check many files, in parallel."""
        files = list(described.items())
        shares = [files[start::8] for start in range(8)]
        with ThreadPoolExecutor(len(shares)) as pool:
            found = pool.map(lambda share: [self.fault(*file) for file in share], shares)
            return sorted(fault for share in found for fault in share if fault)

    def missing(self, digests: Iterable[str]) -> list[str]:
        with self._blaming():
            return [digest for digest in digests if not self._fs.exists(self._path(digest))]

    def sizes(self) -> dict[str, int]:
        """The bytes in each file, partly written ones included."""
        with self._blaming():
            files = self._fs.ls(self._root, detail=True)
        return {file["name"].rpartition("/")[2]: file["size"] for file in files if file["type"] == "file"}

    def delete(self, names: Iterable[str]) -> None:
        with self._blaming():
            for name in names:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(self._path(name))
                (self._downloads / name).unlink(missing_ok=True)


def _copy(source: BinaryIO, target: BinaryIO | None) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(_CHUNK):
        digest.update(chunk)
        if target is not None:
            target.write(chunk)
    return digest.hexdigest()
