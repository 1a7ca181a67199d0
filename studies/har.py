"""Section 6 of the retention paper: a linear head adapts to five groups of people wearing a phone."""

from dataclasses import asdict, replace
from functools import partial

import click
import numpy as np

from studies._sensors.data import Rows, data_option, load
from studies._sensors.stream import (
    Settings,
    Stream,
    gated,
    plain,
    repaired,
    summarise,
    train,
    unrestricted,
)
from studies._study import BLUE, ORANGE, Table, averaged, seeds_option, study

STRICTER_BUDGET = 0.02


def _replay_anchors(update):
    """The paper's baseline trains on the anchors. It has no gate for them to be held out from."""
    return train(update, Rows.join([update.new.train, update.old.anchors]))


METHODS = {
    "finetune": (plain, unrestricted),
    "replay": (_replay_anchors, unrestricted),
    "caba": (plain, gated),
    "frozen": (lambda update: update.current, lambda update, _: (update.current, 0.0)),
    "caba-0.02": (plain, partial(gated, budget=STRICTER_BUDGET)),
    "caba-repair": (repaired, gated),
}
PAPER = {
    "finetune": {"accuracy": 93.04, "forgetting": 1.01},
    "replay": {"accuracy": 93.17, "forgetting": 0.85},
    "caba": {"accuracy": 88.48, "forgetting": 0.0},
    "frozen": {"accuracy": 84.42, "forgetting": 0.0},
    "caba-0.02": {"accuracy": 86.17, "forgetting": 0.02},
}


def run(data, seeds: range, settings: Settings, *, development: bool = False) -> dict:
    """Each method's means over seeds, with the seeds' own figures in `by_seed`."""
    records = {name: [] for name in METHODS}
    for seed in seeds:
        stream = Stream(data, seed, settings)
        for name, (propose, commit) in METHODS.items():
            records[name].append(summarise(stream.run(propose, commit)))
    shared = {"seeds": seeds, "development": development, **asdict(settings)}
    return {name: {**averaged(own), "by_seed": own, "settings": shared} for name, own in records.items()}


def _paper(name, record):
    return {} if record["settings"]["development"] else PAPER.get(name, {})


def _spread(record, field):
    values = [own[field] for own in record["by_seed"]]
    return f"{record[field]:.2f}" + (f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else "")


def tables(result):
    settings, rows = result["caba"]["settings"], []
    for name, record in result.items():
        paper = {field: f"{value:.2f}" for field, value in _paper(name, record).items()}
        figures = [(_spread(record, field), paper.get(field)) for field in ("accuracy", "forgetting")]
        others = (f"{record[field]:.2f}" for field in ("log_loss", "step", "unseen_over_budget"))
        rows.append([name, *figures[0], *figures[1], *others])
    yield Table(
        f"Mean ± standard deviation over {len(settings['seeds'])} seeds, in points; anchors split by "
        f"{settings['split']}.",
        [
            "Method",
            "Accuracy",
            "Paper",
            "Forgetting",
            "Paper",
            "Log loss",
            "Step",
            f"Unseen over {settings['budget']:g}, %",
        ],
        rows,
    )


def draw(result, figure):
    titles = {
        "accuracy": "Final accuracy, %",
        "forgetting": "Forgetting, points",
        "unseen_over_budget": f"Unseen old inputs over {result['caba']['settings']['budget']:g}, %",
    }
    for axes, (field, title) in zip(figure.subplots(1, 3, sharey=True), titles.items(), strict=True):
        for place, (name, record) in enumerate(result.items()):
            values = [own[field] for own in record["by_seed"]]
            axes.plot(values, [place] * len(values), ".", color=BLUE, alpha=0.25, label="a seed")
            axes.plot(
                record[field], place, "|", color=BLUE, markersize=16, markeredgewidth=2, label="our mean"
            )
            if field in _paper(name, record):
                axes.plot(_paper(name, record)[field], place + 0.3, "^", color=ORANGE, label="the paper")
        axes.set(
            title=title, yticks=range(len(result)), yticklabels=list(result), ylim=(len(result) - 0.5, -0.5)
        )
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles[:3], labels[:3], loc="outside lower center", ncols=3)


@study("har", tables=tables, draw=draw)
@data_option
@seeds_option(3)
@click.option(
    "--split",
    type=click.Choice(["row", "block"]),
    default=Settings.split,
    help="Hold out single windows, as the paper does, or blocks that share no sample with a training row.",
)
@click.option("--development", is_flag=True, help="Score held-out training subjects, and no test subject.")
def main(data, seeds, split, development):
    """Reproduce the retention paper's study on UCI-HAR, and add repair."""
    return run(
        load(data, development=development), seeds, replace(Settings(), split=split), development=development
    )


if __name__ == "__main__":
    main()
