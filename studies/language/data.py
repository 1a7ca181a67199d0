"""Conversations that should not change, and tasks made from CLINC150's domains."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import caba

SYSTEM = "You are a helpful assistant."
# A prefix makes a task easy to tell from old inputs, so most have none.
PREFIXES = {"banking": "Route this request: ", "work": "Which team handles this? "}


@dataclass(frozen=True)
class Sizes:
    """How many inputs go to each use. No input has two, but `rehearsed` are among `train`."""

    train: int = 800
    rehearsed: int = 200
    anchors: int = 32
    evidence: int = 120
    test: int = 450
    unseen: int = 32


@dataclass(frozen=True)
class Task:
    """One domain's requests, whose reply is the name of their intent.

    Attributes:
        evidence: Fresh examples for each update.
    """

    name: str
    train: list[dict]
    anchors: list[dict]
    evidence: list[list[dict]]
    test: list[dict]


def conversations(chat: Path, sizes: Sizes) -> tuple[list[dict], list[dict], list[dict]]:
    """The anchors, the rehearsal set, and old inputs that nothing sees before they are measured."""
    anchors, old = _records(chat / "anchors.jsonl"), _records(chat / "rehearsal.jsonl")
    return anchors, old[sizes.unseen :], old[: sizes.unseen]


def tasks(clinc: Path, chat: Path, names: list[str], sizes: Sizes, seed: int) -> list[Task]:
    """Training and evidence from CLINC150's training split, anchors from its validation split."""
    domains, splits = (_read(clinc / f"{name}.json", json.loads) for name in ("domains", "data_full"))
    if unknown := [name for name in names if name not in domains]:
        raise caba.InputError(f"{clinc}: it has no domain {unknown[0]!r}. Choose from: {', '.join(domains)}.")
    rng, found = np.random.default_rng(seed), []

    def records(name, split):
        rows = [row for row in splits[split] if row[1] in domains[name]]
        return [_record(f"{name}-{split}-{n}", name, *rows[n]) for n in rng.permutation(len(rows))]

    for name in names:
        pool, given = records(name, "train"), chat / "task_train.jsonl"
        train = _records(given) if trained_already(chat, name, names) else pool[: sizes.train]
        found.append(
            (name, train, _apart(records(name, "val"), train)[: sizes.anchors], pool, records(name, "test"))
        )
    # The store refuses data that shares a prompt with an anchor or an example, and CLINC150 has near twins.
    old_anchors, *old = conversations(chat, sizes)
    held = [*old_anchors, *(record for _, _, anchors, *_ in found for record in anchors)]
    taught = [record for part in (*old, *(train for _, train, *_ in found)) for record in part]
    made = []
    for name, train, anchors, pool, test in found:
        spare = _apart(pool, [*held, *taught])
        evidence = [spare[n * sizes.evidence :][: sizes.evidence] for n in range(len(names))]
        made.append(Task(name, _apart(train, held), anchors, evidence, test[: sizes.test]))
    return made


def trained_already(chat: Path, name: str, names: list[str]) -> Path | None:
    """The first task's LoRA, if the folder brings one."""
    return chat / f"{name}-lora" if name == names[0] and (chat / f"{name}-lora").is_dir() else None


def _apart(records: list[dict], others: list[dict]) -> list[dict]:
    unnamed = [{"messages": record["messages"]} for record in others]
    shared = set(caba.overlap(records, unnamed).rows)
    return [record for n, record in enumerate(records) if n not in shared]


def _record(name: str, task: str, request: str, intent: str) -> dict:
    turns = {"system": SYSTEM, "user": PREFIXES.get(task, "") + request, "assistant": intent}
    return {"id": name, "task": task, "messages": [{"role": r, "content": text} for r, text in turns.items()]}


def _records(path: Path) -> list[dict]:
    return _read(path, lambda text: [json.loads(line) for line in text.splitlines() if line.strip()])


def _read(path: Path, parse):
    try:
        return parse(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise caba.InputError(f"{path}: cannot be read ({error}). See docs/studies/language.md.") from error
