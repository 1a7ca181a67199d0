"""Gates crossed with ways to train a candidate: first on identical candidates, then end to end."""

import time
import tracemalloc
from collections import defaultdict
from dataclasses import asdict
from functools import cache, partial

import numpy as np

import caba
from studies._sensors.data import data_option, load
from studies._sensors.stream import (
    Settings,
    Stream,
    Update,
    gated,
    kl_penalised,
    plain,
    repaired,
    replay,
    summarise,
    unrestricted,
)
from studies._study import COLOURS, GREY, Table, averaged, over_seeds, seeds_option, study

CANDIDATES = {"plain": plain, "replay": replay, "kl-penalised": kl_penalised, "repaired": repaired}
# The three in the style of STABLE bound an average over the anchors.
GATES = {
    "unrestricted": None,
    "exact-match": {"contract": "exact-match", "budget": 0.01},
    "bits": {"contract": "bits", "budget": 0.05},
    "mean-kl": {"contract": "mean", "budget": 0.05},
    "mean-kl-0.001": {"contract": "mean", "budget": 0.001},
    "worst-anchor": {"budget": Settings.budget},
}


def commit(gate: str, update: Update, candidate: caba.Head) -> tuple[caba.Head, float]:
    if GATES[gate] is None:
        return unrestricted(update, candidate)
    anchors = {"features": update.old.anchors.features, "label": update.old.anchors.labels}
    return gated(update, candidate, anchors, **GATES[gate])


def _timed(work):
    start = time.process_time()
    return work(), 1000 * (time.process_time() - start)


def _peak_megabytes(work) -> float:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def identical(stream: Stream) -> tuple[dict, dict]:
    """Every gate's measures on each candidate, and each candidate's worst KL at every step.

    The current head follows plain, ungated fine-tuning, so no gate's decision alters a later candidate.
    """
    measures, traces = defaultdict(list), defaultdict(list)
    for update in (decision.update for decision in stream.run(plain, unrestricted)):
        anchors = update.old.anchors.features
        for name, propose in CANDIDATES.items():
            candidate, training = _timed(partial(propose, update))
            trace = caba.gate(update.current, candidate, anchors, trace=True).trace
            traces[name].append(sorted((point.step, point.kl) for point in trace))
            for gate in GATES:
                decide = partial(commit, gate, update, candidate)
                megabytes, (shipped, gating) = _peak_megabytes(decide), _timed(decide)
                costs = {"candidate_ms": training, "gate_ms": gating, "gate_mb": megabytes}
                measures[name, gate].append(
                    update.measure(*shipped) | costs | {"anchor_mb": anchors.nbytes / 1e6}
                )
    return {key: averaged(own) for key, own in measures.items()}, traces


def end_to_end(stream: Stream) -> dict:
    """Each pair of candidate and gate as its own stream."""
    summaries = {}
    for name, propose in CANDIDATES.items():
        # Gates that have agreed so far share a candidate.
        train = cache(lambda index, current, propose=propose: propose(Update(stream, index, current)))
        for gate in GATES:
            decisions = stream.run(lambda at, train=train: train(at.index, at.current), partial(commit, gate))
            summaries[name, gate] = summarise(decisions)
    return summaries


def run(data, seeds: range, settings: Settings) -> dict:
    """`result[design][candidate][gate]` holds the estimates over seeds."""
    by_seed, traces = {"identical": [], "end-to-end": []}, defaultdict(list)
    for seed in seeds:
        stream = Stream(data, seed, settings)
        measures, curves = identical(stream)
        by_seed["identical"].append(measures)
        by_seed["end-to-end"].append(end_to_end(stream))
        for name, own in curves.items():
            traces[name] += own
    result = {
        design: {
            name: {gate: over_seeds([r[name, gate] for r in own]) for gate in GATES} for name in CANDIDATES
        }
        for design, own in by_seed.items()
    }
    medians = {name: np.median(own, axis=0).tolist() for name, own in traces.items()}
    return {**result, "traces": medians, "settings": {"seeds": seeds, "gates": GATES, **asdict(settings)}}


_COLUMNS = {
    "identical": {
        "step": ("Step", ".2f"),
        "worst_kl": ("Worst KL", ".3f"),
        "mean_kl": ("Mean KL", ".4f"),
        "unseen_over_budget": ("Unseen over, %", ".1f"),
        "new_gain": ("New group", None),
        "old_gain": ("Old groups", "+z.2f"),
        "gate_ms": ("Gate ms", ".1f"),
        "gate_mb": ("Gate MB", ".1f"),
    },
    "end-to-end": {
        "step": ("Step", ".2f"),
        "rejected": ("Rejected, %", ".0f"),
        "worst_kl": ("Worst KL", ".3f"),
        "mean_kl": ("Mean KL", ".4f"),
        "reference_drift": ("Reference drift", ".2f"),
        "unseen_over_budget": ("Unseen over, %", ".1f"),
        "forgetting": ("Forgetting", ".2f"),
        "accuracy": ("Final accuracy", None),
    },
}


def tables(result):
    titles = {
        "identical": "Identical candidates. Means over updates and seeds; changes of accuracy are in points.",
        "end-to-end": "End-to-end streams. Brackets are 95% intervals over seeds.",
    }
    for design, title in titles.items():
        rows = [
            ([name, gate], record) for name, own in result[design].items() for gate, record in own.items()
        ]
        yield Table.of_estimates(title, ["Candidate", "Gate"], _COLUMNS[design], rows)
    costs = {"candidate_ms": ("Training ms", ".0f"), "anchor_mb": ("Anchors MB", ".2f")}
    rows = [([name], own["unrestricted"]) for name, own in result["identical"].items()]
    yield Table.of_estimates(
        "CPU time to make a candidate, and the anchors' size.", ["Candidate"], costs, rows
    )


def draw(result, figure):
    curves, outcomes = figure.subplots(1, 2)
    markers = dict(zip(GATES, "x^vsDo", strict=True))
    for (name, trace), colour in zip(result["traces"].items(), COLOURS, strict=False):
        curves.plot(*zip(*trace, strict=True), color=colour, label=name)
        for gate, record in result["end-to-end"][name].items():
            point = record["worst_kl"]["value"], record["accuracy"]["value"]
            outcomes.plot(*point, markers[gate], color=colour, markersize=5)
    for gate, marker in markers.items():
        outcomes.plot([], [], marker, color=GREY, markersize=5, label=gate)
    budget = result["settings"]["budget"]
    curves.axhline(budget, color=GREY, linestyle=":", linewidth=1)
    outcomes.axvline(budget, color=GREY, linestyle=":", linewidth=1)
    curves.set(title="Identical candidates: median worst KL, nats", xlabel="Step", yscale="log")
    outcomes.set(title="End to end: final accuracy, %", xlabel="Worst KL of an update, nats", xscale="log")
    curves.legend(loc="lower right")
    outcomes.legend(loc="lower right")


@study("gates", tables=tables, draw=draw)
@data_option
@seeds_option(10)
def main(data, seeds):
    """Compare unrestricted, STABLE-style and worst-anchor gates on UCI-HAR."""
    return run(load(data), seeds, Settings())


if __name__ == "__main__":
    main()
