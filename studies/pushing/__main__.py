"""The pushing study's command, tables and figure."""

from dataclasses import replace

import click
import numpy as np

from studies._study import GREY, Table, error_bars, seeds_option, study, with_interval
from studies.pushing.admission import METHODS, run
from studies.pushing.world import Settings

_UNTESTED = ("proxy-only", "replay", "finetune")
# From the paper's sections 3 and D, for seeds 100 to 131.
PAPER_ADMISSIONS = {
    "hoeffding": {"200": 0, "2000": 0, "20000": 0},
    "bernstein": {"200": 0, "2000": 0, "20000": 195},
    "clopper-pearson": {"200": 0, "2000": 81, "20000": 229},
}
PAPER_SUCCESS = {"hoeffding": {"2000": 31.4}, "clopper-pearson": {"2000": 59.6}, "no-proxy": {"2000": 59.8}}


def _records(result, mode):
    """Each method's records. One that runs no episodes is the same at every budget, and appears once."""
    for method in METHODS:
        for budget, record in list(result[mode][method].items())[: 1 if method in _UNTESTED else None]:
            yield method, budget, record


def _audit_cells(method, budget, record):
    return [
        method,
        "any" if method in _UNTESTED else f"{int(budget):,}",
        record["admissions"]["count"],
        with_interval(record["admissions"], scale=100),
        with_interval(record["missed"], scale=100),
        f"{record['retention_violations']['count']}, {record['gain_violations']['count']}",
        with_interval(record["episodes"], digits=0),
    ]


def _paper(result, figures, method, budget):
    same_seeds = list(result["settings"]["seeds"]) == list(Settings.seeds)
    return figures.get(method, {}).get(budget) if same_seeds else None


def tables(result):
    header = ["Method", "Budget", "Admitted", "Coverage %", "Missed %", "Violations: old, new", "Episodes"]
    sample = next(_records(result, "common"))[2]
    yield Table(
        f"Common stream: {sample['rounds']} rounds, of which {sample['opportunities']['count']} are "
        "opportunities. Brackets are 95% intervals over seeds; episodes are per round.",
        [*header, "Paper admitted"],
        [
            [*_audit_cells(method, budget, record), _paper(result, PAPER_ADMISSIONS, method, budget)]
            for method, budget, record in _records(result, "common")
        ],
    )
    yield Table(
        f"Closed loop. Both tables together rest on {result['decisions']:,} decisions.",
        [*header, "Forgetting", "Final success %", "Paper success %"],
        [
            [
                *_audit_cells(method, budget, record),
                with_interval(record["forgetting"]),
                with_interval(record["final_success"]),
                _paper(result, PAPER_SUCCESS, method, budget),
            ]
            for method, budget, record in _records(result, "closed-loop")
        ],
    )


def draw(result, figure):
    rules = ("hoeffding", "bernstein", "clopper-pearson", "gaffke", "live")
    budgets = list(result["common"]["gaffke"])
    common, closed = figure.subplots(1, 2, sharey=True)
    panels = (
        (common, "common", "admissions", 100, "Common stream: rounds admitted, %"),
        (closed, "closed-loop", "final_success", 1, "Closed loop: final success, %"),
    )
    for axes, mode, field, scale, title in panels:
        for n, rule in enumerate(rules):
            heights, errors = error_bars(
                [record[field] for record in result[mode][rule].values()], scale=scale
            )
            bars = axes.bar(
                np.arange(len(budgets)) + 0.17 * (n - 2), heights, 0.16, yerr=errors,
                label=rule if axes is common else None, error_kw={"linewidth": 0.8},
            )  # fmt: skip
            axes.bar_label(bars, fmt="%.0f", fontsize=7, padding=1)
        axes.set_xticks(range(len(budgets)), [f"{int(budget):,}" for budget in budgets])
        axes.set(title=title, xlabel="Budget, episodes a round", ylim=(0, 108))
    replay = result["closed-loop"]["replay"][budgets[0]]["final_success"]["value"]
    closed.axhline(replay, color=GREY, linestyle=":", linewidth=1, zorder=0, label="replay, ungated")
    figure.legend(loc="outside lower center", ncols=6)


@study("pushing", tables=tables, draw=draw)
@seeds_option(len(Settings.seeds), first=Settings.seeds.start)
@click.option(
    "--budget",
    "budgets",
    type=click.IntRange(2 * Settings.tasks, 10**7),
    multiple=True,
    default=Settings.budgets,
    help="Episodes a round. Repeat it for several.",
)
def main(seeds, budgets):
    """Reproduce the pushing diagnostic of Ma and Wu's admission audit."""
    return run(replace(Settings(), seeds=seeds, budgets=tuple(sorted(set(budgets)))))


if __name__ == "__main__":
    main()
