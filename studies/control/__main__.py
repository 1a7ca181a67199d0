"""The control study's command, tables and figure."""

from studies._study import BLUE, GREEN, GREY, ORANGE, Table, error_bars, seeds_option, study, with_interval
from studies.control.admission import run
from studies.control.poles import Settings

_COLOURS = {"plain": BLUE, "replay": ORANGE, "repaired": GREEN}


def tables(result):
    columns = {
        "step": ("Step", ".2f"),
        "worst_kl": ("Worst KL", ".3f"),
        "actions_changed": ("Actions changed, %", ".1f"),
        "forgetting": ("Forgetting", ".1f"),
        "off_track": ("Off track, %", ".1f"),
        "success": ("Final success, %", None),
    }
    rows = [([arm["candidate"], arm["keys"]], arm) for arm in result["arms"]]
    title = "Action drift of what shipped, and its rollouts. Brackets are 95% intervals over seeds."
    yield Table.of_estimates(title, ["Candidate", "Keys"], columns, rows)
    counts = ("admissions", "opportunities", "missed", "retention_violations", "gain_violations")
    yield Table(
        f"The audit of {result['arms'][0]['audit']['rounds']} updates. Episodes are per update.",
        [
            "Candidate",
            "Keys",
            "Admitted",
            "Valid",
            "Missed",
            "Lost an old task",
            "Gained too little",
            "Episodes",
        ],
        [
            [
                *names,
                *(arm["audit"][name]["count"] for name in counts),
                with_interval(arm["audit"]["episodes"], digits=0),
            ]
            for names, arm in rows
        ],
        labels=2,
    )


def draw(result, figure):
    moved, outcomes = figure.subplots(1, 2, width_ratios=(3, 2))
    for candidate, colour in _COLOURS.items():
        points = [point for arm in result["arms"] if arm["candidate"] == candidate for point in arm["staged"]]
        drifts, changes = ([point[name] for point in points] for name in ("worst_kl", "worst_change"))
        moved.plot(drifts, changes, "o", color=colour, alpha=0.5, markersize=4, label=candidate)
    moved.axvline(result["settings"]["budget"], color=GREY, linestyle=":", linewidth=1)
    moved.set(
        title="Staged models: worst change on an old task, points", xlabel="Worst KL, nats", xscale="log"
    )
    moved.legend(loc="lower center")
    values, errors = error_bars([arm["success"] for arm in result["arms"]])
    names = [f"{arm['candidate']}, {arm['keys']}" for arm in result["arms"]]
    colours = [_COLOURS[arm["candidate"]] for arm in result["arms"]]
    bars = outcomes.barh(names, values, xerr=errors, color=colours, error_kw={"linewidth": 0.8})
    outcomes.bar_label(bars, fmt="%.0f", padding=2)
    outcomes.invert_yaxis()
    outcomes.set(title="Final success, %", xlim=(0, 112))


@study("control", tables=tables, draw=draw)
@seeds_option(16, first=100)
def main(seeds):
    """Admit updates to a cart-pole controller on live Gymnasium episodes, as its physics changes."""
    return run(seeds, Settings())


if __name__ == "__main__":
    main()
