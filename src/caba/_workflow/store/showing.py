"""A store for a person to look at: its report, and its card in a notebook."""

from collections.abc import Callable, Mapping
from typing import Any

from caba._display import card
from caba._report.build import Out, publish
from caba._report.story import Details, Story, store_story
from caba._store.chain import walk
from caba._store.history import History


def report(
    history: History,
    details: Callable[[int], Details | None],
    entry: int | None,
    out: Out,
    options: Mapping[str, Any],
) -> str:
    """See `Store.report`."""
    return publish(story_of(history, details, entry), out, **options)


def story_of(history: History, details: Callable[[int], Details | None], entry: int | None) -> Story:
    """A decision, by default the latest, from a history that is checked from its first entry."""
    entries = [link.entry for link, _, _ in walk(history.ledger.rows(through=history.head().number))]
    return store_story(entries, details, entry)


def status_card(status: Mapping[str, Any]) -> str:
    """What `Store.status` says, in brief."""

    def version(number: int | None) -> str | None:
        return None if number is None else f"v{number}"

    facts = {
        "Entries": status["entries"],
        "Budget": status["contract"]["retention"]["budget"],
        "Staged": status["staged"] and status["staged"]["name"],
    }
    groups = [
        {"Group": group["group"], "Anchors": group["count"], "Reference": version(group["reference"])}
        for group in status["anchors"]
    ]
    tasks = [
        {
            "Task": t["task"],
            "Status": t["status"],
            "Reference": version(t["reference"]),
            "Margin": t["margin"],
        }
        for t in status["tasks"]
    ]
    return card(
        "store", " ".join([f"v{status['version']} serves.", *status["warnings"]]), facts, groups, tasks
    )
