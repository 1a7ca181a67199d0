"""LeRobot's `eval_info.json`, in its layouts from before and since September 2025."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from caba._results.results import Results, Selection, expecting, from_records

_METRICS = {"success": "successes", "sum_reward": "sum_rewards", "max_reward": "max_rewards"}
_UNPROVED = (
    "LeRobot recorded no seeds, so episodes are paired by position and the pairing is unproved. "
    "Wrong pairs cost power; the mean difference is the same."
)


def read_lerobot(path: Path, document: Mapping[str, Any], selection: Selection) -> Results:
    """Read the episodes. A task is named "group/id", or "lerobot" in the older layout."""
    with expecting(path, "LeRobot"):
        episodes = list(_by_task(document) if "per_task" in document else _by_episode(document))
        records = [
            {
                "task": task,
                "item": item,
                "scores": {m: fields[m] for m in _METRICS if fields.get(m) is not None},
            }
            | selection.groups(fields)
            for task, item, fields in episodes
        ]
    seeded = all(fields.get("seed") is not None for _, _, fields in episodes)
    return from_records(
        path, "LeRobot", records, selection, default="success", notes=[] if seeded else [_UNPROVED]
    )


def _by_task(document: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    for task in document["per_task"]:
        columns = [task["metrics"].get(plural) or [] for plural in _METRICS.values()]
        # A task with no episodes is kept, as one unscored item.
        for position, values in enumerate(list(zip_longest(*columns)) or [(None,) * len(columns)]):
            yield (
                f"{task['task_group']}/{task['task_id']}",
                str(position),
                dict(zip(_METRICS, values, strict=True)),
            )


def _by_episode(document: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    for position, episode in enumerate(document["per_episode"]):
        seed = episode.get("seed")
        yield "lerobot", str(episode.get("episode_ix", position)) if seed is None else f"seed {seed}", episode
