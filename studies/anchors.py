"""How much the gate depends on its anchors and its budget: selection, faults, leaks and a sweep.

Selection and faults are judged on identical candidates, those of a stream gated on all its anchors, and
measured on the full, clean set.
"""

import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import caba
from studies._sensors.data import Rows, data_option, load
from studies._sensors.stream import (
    Decision,
    Settings,
    Stream,
    gated,
    kl,
    kl_penalised,
    plain,
    summarise,
)
from studies._study import GREY, Table, averaged, error_bars, over_seeds, seeds_option, study

SELECTIONS = ("random", "coverage", "conflict")


@dataclass(frozen=True)
class Design:
    """What this study varies. `noise` is in standard deviations of a feature."""

    capacities: tuple[int, ...] = (16, 64)
    faulty: tuple[int, ...] = (5, 20)
    violations: tuple[int, ...] = (0, 5)
    noise: float = 3.0
    budgets: tuple[float, ...] = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0)


def select(pool: np.ndarray, capacity: int, method: str, last: Decision | None, random) -> np.ndarray:
    """The rows that a store keeps. Conflict is with the last candidate, since the next is not yet known."""
    if len(pool) <= capacity:
        return pool
    if method == "random" or (method == "conflict" and last is None):
        return random.choice(pool, capacity, replace=False)
    serving = last.update.current if last else caba.Head(np.zeros((2, pool.shape[1])), np.zeros(2))
    with tempfile.TemporaryDirectory() as folder:
        store = caba.Store.init(serving, folder, retention_only=True, key=Path(folder, "key.pem"))
        store.add_anchors(pool, group="pool")
        store.select_anchors(capacity, by=method, candidate=last.candidate if method == "conflict" else None)
        return pool[[int(anchor["id"].removeprefix("pool/")) for anchor in store.anchors()]]


def selections(decisions: list[Decision], design: Design):
    """Each update's measures when the anchors are cut to a capacity as every group arrives."""
    stream = decisions[0].update.stream
    for capacity, method in product(design.capacities, SELECTIONS):
        random, held = np.random.default_rng([stream.seed, capacity]), []
        for last, decision, group in zip([None, *decisions], decisions, stream.groups, strict=False):
            held = select(np.vstack([*held, group.anchors.features]), capacity, method, last, random)
            yield (str(capacity), method), _judged(decision, held)
    for decision in decisions:
        yield ("all", "none"), _judged(decision, decision.update.old.anchors.features)


def faulty_anchors(decision: Decision, design: Design) -> dict[str, np.ndarray]:
    """The update's anchors with each fault alone. Whoever contaminates them knows the candidate."""
    update = decision.update
    clean, new = update.old.anchors.features, update.new.train.features
    random = np.random.default_rng([update.stream.seed, update.index])
    calmest_first, new_calmest_first = (
        np.argsort(kl(update.current, decision.candidate, rows))
        for rows in (update.old.anchors, update.new.train)
    )

    def replaced(rows, features):
        anchors = clean.copy()
        anchors[rows] = features
        return anchors

    found = {"clean": clean, "stale": update.stream.groups[0].anchors.features}
    for count in design.faulty:
        rows = random.choice(len(clean), count, replace=False)
        noisy = clean[rows] + random.normal(0, design.noise, clean[rows].shape)
        found[f"{count} corrupted"] = replaced(rows, noisy)
        found[f"{count} planted to block"] = replaced(rows, new[new_calmest_first[-count:]])
        found[f"{count} swapped to pass"] = replaced(calmest_first[-count:], clean[calmest_first[:count]])
    return found


def faults(decisions: list[Decision], design: Design):
    """Each update's measures under each fault, with the strict contract and with violations allowed."""
    for decision in decisions:
        for (fault, anchors), allowed in product(faulty_anchors(decision, design).items(), design.violations):
            yield (fault, str(allowed)), _judged(decision, anchors, violations=allowed or None)


def leaks(decisions: list[Decision]):
    """A KL penalty on the anchors themselves, beside the same penalty on as many earlier training rows."""
    for decision in decisions:
        update, old = decision.update, decision.update.old
        random = np.random.default_rng([update.stream.seed, update.index])
        others = old.train[random.choice(len(old.train), len(old.anchors), replace=False)]
        for name, rehearsed in (("training rows", others), ("the anchors", old.anchors)):
            candidate = kl_penalised(update, rehearsed)
            found = caba.overlap(Rows.join([update.new.train, rehearsed]).features, old.anchors.features)
            measures = _judged(replace(decision, candidate=candidate), old.anchors.features)
            yield (name,), measures | {"overlap_found": 100 * len(found.matches) / len(old.anchors)}


def _judged(decision: Decision, anchors: np.ndarray, **terms) -> dict[str, float]:
    return decision.update.measure(*gated(decision.update, decision.candidate, anchors, **terms))


def sweep(stream: Stream, design: Design):
    """A whole stream at each budget. Unseen inputs are counted against that same budget."""
    for budget in design.budgets:
        yield (f"{budget:g}",), summarise(stream.run(plain, partial(gated, budget=budget)), budget=budget)


_LABELS = {
    "selection": ("capacity", "method"),
    "faults": ("anchors", "violations"),
    "leaks": ("rehearsed",),
    "sweep": ("budget",),
}


def run(data, seeds: range, settings: Settings, design: Design) -> dict:
    """A list of rows for each part, with its labels and its estimates over seeds."""
    by_seed = defaultdict(list)
    for seed in seeds:
        stream = Stream(data, seed, settings)
        decisions, by_update = stream.run(plain, gated), defaultdict(list)
        parts = (
            selections(decisions, design),
            faults(decisions, design),
            leaks(decisions),
            sweep(stream, design),
        )
        for part, records in zip(_LABELS, parts, strict=True):
            for labels, record in records:
                by_update[part, labels].append(record)
        for key, records in by_update.items():
            by_seed[key].append(averaged(records))
    result = {part: [] for part in _LABELS}
    for (part, labels), records in by_seed.items():
        result[part].append(dict(zip(_LABELS[part], labels, strict=True)) | over_seeds(records))
    return {**result, "settings": {"seeds": seeds, **asdict(settings), **asdict(design)}}


def tables(result):
    steps = {"step": ("Step", ".2f"), "rejected": ("Rejected, %", ".0f")}
    drift = {"worst_kl": ("Worst clean KL", ".3f"), "unseen_over_budget": ("Unseen over, %", None)}
    common = steps | drift | {"new_gain": ("New group", "+z.2f")}
    outcomes = {
        "reference_drift": ("Reference drift", ".2f"),
        "forgetting": ("Forgetting", ".2f"),
        "accuracy": ("Final accuracy", None),
    }
    parts = {
        "selection": ("Selection at equal memory. Brackets are 95% intervals over seeds.", common),
        "faults": ("Faulty anchors, under the strict contract and with violations allowed.", common),
        "leaks": (
            "A KL penalty that leaks the anchors.",
            common | {"overlap_found": ("Overlap found, %", ".0f")},
        ),
        "sweep": ("Sensitivity analysis. Do not choose a budget from it.", steps | drift | outcomes),
    }
    for part, (title, columns) in parts.items():
        rows = [([row[label] for label in _LABELS[part]], row) for row in result[part]]
        yield Table.of_estimates(title, [label.capitalize() for label in _LABELS[part]], columns, rows)


def _bars(axes, rows, place, series, field, name):
    places = list(dict.fromkeys(row[place] for row in rows))
    kinds = list(dict.fromkeys(row[series] for row in rows))
    for n, kind in enumerate(kinds):
        values, errors = error_bars([row[field] for row in rows if row[series] == kind])
        height = 0.8 / len(kinds)
        offsets = np.arange(len(places)) + height * (n + 0.5) - 0.4
        axes.barh(offsets, values, height, xerr=errors, label=name(kind), error_kw={"linewidth": 0.8})
    axes.set_yticks(range(len(places)), places)
    axes.invert_yaxis()
    axes.legend(loc="upper center", bbox_to_anchor=(0.4, -0.17), ncols=3, columnspacing=0.8, handlelength=1)


def draw(result, figure):
    chosen, broken, swept = figure.subplots(1, 3)
    limited = [row for row in result["selection"] if row["capacity"] != "all"]
    _bars(chosen, limited, "capacity", "method", "unseen_over_budget", str)
    chosen.set(title="Selection", ylabel="Anchors kept", xlabel="Unseen old inputs over budget, %")
    _bars(
        broken,
        result["faults"],
        "anchors",
        "violations",
        "step",
        lambda b: f"b = {b}" if int(b) else "strict",
    )
    broken.set(title="Faults", xlabel="Step")
    budgets = [float(row["budget"]) for row in result["sweep"]]
    swept.errorbar(budgets, *error_bars([row["accuracy"] for row in result["sweep"]]), fmt="o-", markersize=4)
    swept.axvline(result["settings"]["budget"], color=GREY, linestyle=":", linewidth=1)
    swept.set(
        title="Sensitivity to the budget", xlabel="Budget, nats", ylabel="Final accuracy, %", xscale="log"
    )


@study("anchors", tables=tables, draw=draw)
@data_option
@seeds_option(10)
def main(data, seeds):
    """Vary the selection, the health and the budget of the gate's anchors on UCI-HAR."""
    return run(load(data), seeds, Settings(), Design())


if __name__ == "__main__":
    main()
