"""A prompt, from its file or from a dict. This module needs no torch."""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from caba._anchors.texts import TextAnchor
from caba._errors import InputError, some
from caba._files.folders import Scratch
from caba._files.limits import require_size
from caba._files.manifest import json_digest, manifest
from caba._models.blame import blaming
from caba._models.kind import ModelFiles
from caba._models.language.kind import LanguageModels
from caba._models.update import Identity, Settings, Stored

KIND, FILE = "prompt", "prompt.json"
MOST_BYTES = 8 << 20
_KEYS = ("model", "system", "tools", "model_digest")
_FIX = "A prompt has 'model', a hub name or a folder, and may have 'system' and 'tools'."


@dataclass(frozen=True)
class Prompt:
    """What a server puts before every request, and the model that reads it.

    Attributes:
        fields: The content of its file.
        model: Where the model is now.
    """

    fields: Mapping[str, Any]
    model: Any
    files: ModelFiles

    def identity(self) -> Identity:
        return Identity(self.files.name, self.files.files)

    def shown(self, anchor: TextAnchor) -> TextAnchor:
        """The anchor as this prompt's server would show it: with its system message and its tools.

        Raises:
            InputError: The anchor is text alone.
        """
        if not (anchor.messages or anchor.prompt):
            raise InputError(f"{anchor.place}: a system prompt needs a request. Give 'messages' or 'prompt'.")
        plain = (("user", anchor.prompt), ("assistant", anchor.completion))
        messages = anchor.messages or [{"role": role, "content": text} for role, text in plain if text]
        if (system := self.fields.get("system")) is not None:
            rest = messages[messages[0]["role"] in ("system", "developer") :]
            if not rest:
                raise InputError(f"{anchor.place}: there is no request to answer. Add a user's message.")
            messages = [{"role": "system", "content": system}] * bool(system) + rest
        return replace(
            anchor, messages=messages, tools=self.fields.get("tools", anchor.tools), prompt="", completion=""
        )


def read_prompt(given: Any, role: str, settings: Settings) -> Prompt:
    """Read a prompt and find its model's files, whose digest becomes part of it.

    Raises:
        InputError: It is malformed, or its model is missing or is not the one that it was shipped with.
    """
    if isinstance(given, Mapping):
        name, home, fields = role, Path(), dict(given)
    else:
        file = Path(given, FILE) if Path(given).is_dir() else Path(given)
        name, home, fields = given.name if isinstance(given, Stored) else str(given), file.parent, parse(file)
    fields = _checked(fields, name)
    model = given.base if isinstance(given, Stored) else None
    if model is None:
        model = home / named if (home / (named := os.fspath(fields["model"]))).is_dir() else named
    base = LanguageModels().files(model, settings)
    digest = json_digest([base.files, base.base and base.base.files])
    if fields.get("model_digest", digest) != digest:
        raise InputError(
            f"{name}: {base.name} has changed since this prompt shipped. Restore the model or, to mean the "
            "model as it is now, copy the file without its 'model_digest'."
        )
    # A store's copy stays byte for byte as it was, wherever its model lies now.
    address = fields["model"] if isinstance(given, Stored) else base.address
    fields = {key: fields[key] for key in _KEYS if key in fields} | {"model": address, "model_digest": digest}
    scratch = Scratch()
    with blaming(name, "Give text, and tools as JSON data."):
        content = json.dumps(fields, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"
    (scratch.path / FILE).write_bytes(content)
    files = ModelFiles(
        KIND,
        name,
        scratch.path,
        manifest(scratch.path, [FILE]),
        None,
        base,
        base.representation,
        keeps_alive=scratch,
    )
    return Prompt(json.loads(content), model, files)


def parse(file: Path) -> Any:
    """A JSON or TOML file's content.

    Raises:
        InputError: It cannot be read.
    """
    with blaming(str(file), "Check the path, and that it is JSON or TOML."):
        require_size(file, file.stat().st_size, MOST_BYTES)
        content = file.read_bytes()
        return (
            tomllib.loads(content.decode("utf-8-sig"))
            if file.suffix.lower() == ".toml"
            else json.loads(content)
        )


def _checked(given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{name}: it holds a {type(given).__name__}. {_FIX}")
    fields = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
    tools = fields.get("tools", [])
    faults = {
        f"{some(unknown := [key for key in fields if key not in _KEYS])} is unknown": unknown,
        "a key appears twice": len({str(key).strip().lower() for key in given}) < len(given),
        "it names no model": not isinstance(fields.get("model"), str | os.PathLike) or not fields["model"],
        "'system' is not text": not isinstance(fields.get("system", ""), str),
        "'tools' is not a list of objects": not isinstance(tools, list)
        or not all(isinstance(tool, dict) for tool in tools),
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise InputError(f"{name}: {fault}. {_FIX}")
    return fields
