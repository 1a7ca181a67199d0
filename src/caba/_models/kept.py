"""Results kept between decisions: a model's outputs, generated replies, and which shortcuts are sound.

They are evidence, so each entry carries an HMAC of its key and content, and one that fails it is treated as
absent. They say as much as the anchors do, so the folder is its owner's alone. It may be deleted at any time.
"""

import hashlib
import hmac
import json
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_TAG_BYTES = 32
_SHARED = "shared"


@dataclass(frozen=True)
class Shelf:
    """The entries of one model, named by its digest, or else those that outlast any one model."""

    root: Path
    secret: bytes
    model: str = _SHARED

    def get(self, *key: object) -> bytes | None:
        """What was put under the key, if it is intact."""
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        tag, content = stored[:_TAG_BYTES], stored[_TAG_BYTES:]
        return content if hmac.compare_digest(tag, self._tag(path, content)) else None

    def put(self, content: bytes, *key: object) -> None:
        """Keep an entry if there is room. Failing to costs only time, at the next decision."""
        path = self._path(key)
        with suppress(OSError):
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                Path(scratch, "entry").write_bytes(self._tag(path, content) + content)
                Path(scratch, "entry").replace(path)

    def _path(self, key: tuple[object, ...]) -> Path:
        return self.root / self.model / hashlib.sha256(json.dumps(key).encode()).hexdigest()

    def _tag(self, path: Path, content: bytes) -> bytes:
        return hmac.digest(self.secret, f"{self.model}/{path.name}".encode() + content, "sha256")


def prune_kept(folder: Path, model_digests: Collection[str]) -> int:
    """Delete the outputs of every model but these. Returns the bytes freed."""
    freed = 0
    for shelf in folder.glob("*"):
        if shelf.is_dir() and shelf.name not in {*model_digests, _SHARED}:
            freed += sum(path.stat().st_size for path in shelf.rglob("*") if path.is_file())
            shutil.rmtree(shelf)
    return freed
