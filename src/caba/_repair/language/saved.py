"""A repair's progress on disk, so that the same command can go on after an interruption."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from safetensors.torch import save_file
from torch import Tensor

from caba._errors import InputError
from caba._files.folders import sync


@dataclass(frozen=True)
class Saved:
    """A file that counts only for the repair whose models, data and settings have the digest `key`."""

    path: Path | None
    key: str

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What was last written; nothing if the file is missing, damaged or from another repair."""
        if self.path is None:
            return {}, {}
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                if facts := (file.metadata() or {}).get(self.key):
                    return json.loads(facts), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError):
            pass
        return {}, {}

    def write(self, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Replace the file, whole or not at all.

        Raises:
            InputError: It cannot be written.
        """
        if self.path is None:
            return
        draft = self.path.with_name(f"{self.path.name}-draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            apart = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
            save_file(apart, draft, {self.key: json.dumps(facts)})
            sync(draft)
            draft.replace(self.path)
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{self.path}: cannot be written ({error}). Check the permissions and the free space."
            ) from error
        finally:
            draft.unlink(missing_ok=True)
