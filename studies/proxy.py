"""Ma and Wu's proxy stress test: how much of a search's winning score is real?

A search picks the push that a learnt linear model scores best, in a world that may be curved. Its score is
too high for two reasons: the model is wrong, and the best of many noisy scores was kept.
"""

from dataclasses import asdict, dataclass, replace
from itertools import product

import click
import numpy as np

from studies._study import BLUE, ORANGE, Table, error_bars, estimate, seeds_option, study, with_interval

SEARCHES, FEEDBACKS = ("random", "adaptive"), ("reused", "fresh")
FIGURES = ("winning_score", "proxy_success", "true_success", "model_gap", "selection_gap")
# From the paper's appendix C, after 256 adaptive queries: the model gap and the selection gap.
PAPER = {
    (0.0, "reused"): (0.15, None),
    (0.0, "fresh"): (0.32, None),
    (0.35, "reused"): (40.8, 11.5),
    (0.35, "fresh"): (41.9, 19.3),
}


@dataclass(frozen=True)
class Settings:
    """Every setting of the study. Those after `probes` are our choices, which the paper does not give."""

    seeds: range = range(100, 132)
    curvatures: tuple[float, ...] = (0.0, 0.35)
    queries: tuple[int, ...] = (4, 16, 64, 256)
    pushes: tuple[float, float] = (0.2, 1.6)
    target: float = 0.65
    target_spread: float = 0.08
    tolerance: float = 0.06
    probes: int = 32
    probe_range: tuple[float, float] = (0.2, 0.6)
    probe_noise: float = 0.01
    targets_per_query: int = 32
    opening_queries: int = 4
    search_step: float = 0.1


def success(displacement: float, settings: Settings) -> float:
    """The exact share of targets within tolerance of a displacement."""
    miss, spread = abs(displacement - settings.target), settings.target_spread
    overlap = min(miss + settings.tolerance, spread) - max(miss - settings.tolerance, -spread)
    return max(overlap, 0.0) / (2 * spread)


def fit_proxy(seed: int, curvature: float, settings: Settings) -> float:
    """The slope of the least-squares line through the origin."""
    random = np.random.default_rng([seed, 0])
    pushes = random.uniform(*settings.probe_range, settings.probes)
    moves = pushes - curvature * pushes**2 + random.normal(0, settings.probe_noise, settings.probes)
    return float(pushes @ moves / (pushes @ pushes))


def search(
    seed: int, slope: float, method: str, feedback: str, settings: Settings
) -> list[tuple[float, float]]:
    """The best push and its score after each query. A smaller budget is a prefix of a larger one."""
    random, count = np.random.default_rng([seed, 1]), max(settings.queries)
    uniform, steps = random.uniform(*settings.pushes, count), random.normal(0, settings.search_step, count)
    targets = settings.target + settings.target_spread * random.uniform(
        -1, 1, (count, settings.targets_per_query)
    )
    (low, high), best, history = settings.pushes, (0.0, -1.0), []
    for query in range(count):
        climbing = method == "adaptive" and query >= settings.opening_queries and best[1] > 0
        push = min(max(best[0] + steps[query], low), high) if climbing else uniform[query]
        misses = np.abs(slope * push - targets[query if feedback == "fresh" else 0])
        score = np.count_nonzero(misses <= settings.tolerance) / len(misses)
        best = (push, score) if score > best[1] else best
        history.append(best)
    return history


def gaps(push: float, score: float, slope: float, curvature: float, settings: Settings) -> list[float]:
    """A winner's `FIGURES`, in points."""
    proxy, true = success(slope * push, settings), success(push - curvature * push**2, settings)
    return [100 * share for share in (score, proxy, true, proxy - true, score - proxy)]


def run(settings: Settings) -> dict:
    """One cell for each curvature, search, feedback and number of queries."""
    cells = []
    for curvature, method, feedback in product(settings.curvatures, SEARCHES, FEEDBACKS):
        slopes = {seed: fit_proxy(seed, curvature, settings) for seed in settings.seeds}
        runs = [(search(seed, slope, method, feedback, settings), slope) for seed, slope in slopes.items()]
        for queries in settings.queries:
            by_seed = np.array(
                [gaps(*found[queries - 1], slope, curvature, settings) for found, slope in runs]
            )
            factors = {"curvature": curvature, "search": method, "feedback": feedback, "queries": queries}
            cells.append(factors | dict(zip(FIGURES, map(estimate, by_seed.T), strict=True)))
    searches = len(cells) * len(settings.seeds)
    return {"cells": cells, "searches": searches, "settings": asdict(settings)}


def _cells(result, **factors):
    return [cell for cell in result["cells"] if factors.items() <= cell.items()]


def tables(result):
    most = max(result["settings"]["queries"])
    yield Table(
        f"All {result['searches']:,} searches, in points. Brackets are 95% intervals over seeds.",
        [
            "Curvature",
            "Search",
            "Feedback",
            "Queries",
            "Score",
            "Proxy",
            "True",
            "Model gap",
            "Selection gap",
        ],
        [
            [
                *(cell[name] for name in ("curvature", "search", "feedback", "queries")),
                *(f"{cell[name]['value']:.1f}" for name in FIGURES[:3]),
                *(with_interval(cell[name]) for name in FIGURES[3:]),
            ]
            for cell in result["cells"]
        ],
        labels=3,
    )
    rows = []
    for cell in _cells(result, search="adaptive", queries=most):
        key = cell["curvature"], cell["feedback"]
        model, selection = PAPER.get(key, (None, None)) if most == 256 else (None, None)
        rows.append(
            [*key, with_interval(cell["model_gap"]), model, with_interval(cell["selection_gap"]), selection]
        )
    header = ["Curvature", "Feedback", "Model gap", "Paper", "Selection gap", "Paper"]
    yield Table(f"After {most} adaptive queries, beside the paper.", header, rows, labels=2)


def draw(result, figure):
    queries, curvatures = result["settings"]["queries"], result["settings"]["curvatures"]
    panels = {
        "model_gap": "Model gap: proxy − truth",
        "selection_gap": "Selection gap: winning score − proxy",
    }
    for axes, (name, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for (curvature, colour), feedback in product(
            zip(curvatures, (BLUE, ORANGE), strict=False), FEEDBACKS
        ):
            cells = _cells(result, curvature=curvature, search="adaptive", feedback=feedback)
            values, errors = error_bars([cell[name] for cell in cells])
            label = f"curvature {curvature:g}, {feedback}" if name == "model_gap" else None
            style = "o-" if feedback == "reused" else "s--"
            axes.errorbar(queries, values, errors, fmt=style, color=colour, markersize=4, label=label)
        axes.set(title=f"{title}, points", xlabel="Adaptive queries", xscale="log")
        axes.set_xticks(queries, map(str, queries))
        axes.minorticks_off()
    figure.legend(loc="outside lower center", ncols=4)


@study("proxy", tables=tables, draw=draw)
@seeds_option(len(Settings.seeds), first=Settings.seeds.start)
@click.option("--wide-probes", is_flag=True, help="Fit the proxy on the whole range of pushes.")
def main(seeds, wide_probes):
    """Reproduce the proxy stress test of Ma and Wu's admission audit."""
    probe_range = Settings.pushes if wide_probes else Settings.probe_range
    return run(replace(Settings(), seeds=seeds, probe_range=probe_range))


if __name__ == "__main__":
    main()
