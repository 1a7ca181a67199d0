"""Scores with a known outcome, and the tolerance of a simulated rate."""

import csv
import math


def outcomes(wins=0, ties=0, losses=0):
    """The baseline's and the candidate's pass/fail scores."""
    return [0] * wins + [1] * (ties + losses), [1] * (wins + ties) + [0] * losses


def tasks(**counts):
    """Two results from each task's (wins, ties, losses)."""
    sides = {task: outcomes(*count) for task, count in counts.items()}
    return tuple({task: scores[side] for task, scores in sides.items()} for side in (0, 1))


def rows(results, **columns):
    """Results as table rows; each further column is a function of the item's number."""
    return [
        {"task": task, "item": f"q{n}", "score": score, **{name: of(n) for name, of in columns.items()}}
        for task, scores in results.items()
        for n, score in enumerate(scores)
    ]


def write_csv(path, records):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def at_most(level, trials):
    """The most events that a rate of `level` gives, up to three standard deviations."""
    return level * trials + 3 * math.sqrt(level * (1 - level) * trials)
