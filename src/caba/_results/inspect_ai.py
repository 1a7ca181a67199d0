"""Inspect's logs: `.json`, or `.eval`, a ZIP with an entry for each sample and epoch."""

import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from caba._errors import InputError, some
from caba._files.limits import MOST_ROWS, MOST_TEXT_BYTES, require_size, too_many
from caba._results.results import Results, Selection, digest, expecting, from_records, parse_json

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
# The summaries would be quicker, but they cut inputs and metadata short.
_SAMPLE = re.compile(r"samples/.*_epoch_\d+(/sample)?\.json", re.DOTALL)


def read_archive(path: Path, selection: Selection) -> Results:
    """Read an `.eval` log.

    Raises:
        InputError: It is damaged, unfinished or unscored.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            # A retried sample's entry appears twice, and its name gives the last.
            names = dict.fromkeys(archive.namelist())

            def entry(name: str) -> Any:
                require_size(f"{path}: {name}", archive.getinfo(name).file_size, MOST_TEXT_BYTES)
                return parse_json(archive.read(name), f"{path}: {name}")

            def samples() -> Iterator[Mapping[str, Any]]:
                for name in filter(_SAMPLE.fullmatch, names):
                    metadata = name.removesuffix("sample.json") + "metadata.json"
                    yield entry(name) | ({"metadata": entry(metadata)} if metadata in names else {})

            header = entry("header.json") if "header.json" in names else {"status": "started"}
            return read_log(path, header, samples(), selection)
    except (OSError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error, ZstdError) as error:
        raise InputError(f"{path}: not a readable Inspect log ({error}). Was the file cut short?") from error


def read_log(
    path: Path, header: Mapping[str, Any], samples: Iterable[Mapping[str, Any]], selection: Selection
) -> Results:
    """Read a log's samples. Each scorer is a metric, and epochs are repeats.

    Raises:
        InputError: The run did not finish, or lacks samples or scores.
    """
    with expecting(path, "Inspect"):
        if header["status"] != "success":
            raise InputError(
                f"{path}: the run's status is {header['status']!r}, so its samples may be a biased part. "
                "Finish it with inspect eval-retry."
            )
        run = header["eval"]
        records = {
            (str(sample["id"]), str(sample["epoch"])): {
                "task": run["task"],
                "item": str(sample["id"]),
                "repeat": str(sample["epoch"]),
                "content": digest(_prompt(sample["input"]), sample.get("choices"), sample.get("target")),
                "scores": _scores(sample),
                **selection.groups(sample.get("metadata")),
            }
            for sample in samples
        }
        ids = run.get("dataset", {}).get("sample_ids") or dict.fromkeys(item for item, _ in records)
        epochs = range(1, (run.get("config", {}).get("epochs") or 1) + 1)
        if len(ids) * epochs.stop > MOST_ROWS:
            raise too_many(path, MOST_ROWS)
        absent = [f"{item} epoch {n}" for item in ids for n in epochs if (str(item), str(n)) not in records]
    if records and absent:
        raise InputError(
            f"{path} lacks {len(absent):,} of the samples it set out to run: {some(absent)}. Run them."
        )
    return from_records(path, "Inspect", records.values(), selection)


def _prompt(given: str | list[Mapping[str, Any]]) -> object:
    # Messages carry ids that differ in every run.
    return given if isinstance(given, str) else [(message["role"], message["content"]) for message in given]


def _scores(sample: Mapping[str, Any]) -> dict[str, object]:
    if sample.get("error") or sample.get("invalidation"):
        return {}
    values: dict[str, object] = {}
    for scorer, score in (sample.get("scores") or {}).items():
        value = score.get("value")
        values |= (
            {f"{scorer},{k}": v for k, v in value.items()} if isinstance(value, dict) else {scorer: value}
        )
    return {
        name: _GRADES.get(value, value) if isinstance(value, str) else value for name, value in values.items()
    }
