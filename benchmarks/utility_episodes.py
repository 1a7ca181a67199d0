"""Episodes that each rule needs for 80% power, at a first attempt with a true gain of 0.2.

    python benchmarks/utility_episodes.py [--trials 200]

`caba.plan` sizes each rule. Each size is then tried: on simulated results through `caba.compare`, and on a
simulated environment through `caba.LiveTest`, whose measured mean is the figure reported.
"""

import argparse
import itertools
import statistics

import numpy as np

import caba

COMPARISONS = (3, 10)
DISAGREEMENTS = (0.0, 0.05, 0.2)
GAIN, MIN_GAIN = 0.2, 0.05


def success(policy, task, chance, disagreement):
    """Only the baseline succeeds on one end of [0, 1), and only the candidate on the other."""
    if policy == "baseline":
        return chance >= 1 - disagreement / 2
    return chance < disagreement / 2 + GAIN * (task == "new")


def power_on_files(rule, pairs, tasks, disagreement, trials):
    random, accepted = np.random.default_rng(0), 0
    for _ in range(trials):
        chances = {task: random.random(pairs) for task in tasks}
        results = [
            {task: success(policy, task, chances[task], disagreement) for task in tasks}
            for policy in ("baseline", "candidate")
        ]
        accepted += bool(caba.compare(*results, new_task="new", min_gain=MIN_GAIN, rule=rule))
    return accepted / trials


def run_live(budget, tasks, disagreement, trials):
    def run(policy, task, seed):
        return success(policy, task, seed / 2**31, disagreement)

    settings = {"protected": tasks[1:], "new_task": "new", "min_gain": MIN_GAIN}
    tests = (caba.LiveTest(run, "baseline", "candidate", seed=seed, **settings) for seed in range(trials))
    results = [test.run(budget=budget) for test in tests]
    return statistics.mean(r.episodes for r in results), statistics.mean(map(bool, results))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200, help="live tests a row; files get five times more")
    trials = parser.parse_args().trials
    print("| Comparisons | Disagreement | `clopper-pearson` | `gaffke` | Live, mean | Live, budget | Floor |")
    print("|---:" * 7 + "|")
    on_files, live = [], []
    for comparisons, disagreement in itertools.product(COMPARISONS, DISAGREEMENTS):
        tasks = ["new", *(f"old{n}" for n in range(comparisons - 1))]
        plan = caba.plan(protected=comparisons - 1, disagreement=disagreement, gain=GAIN, min_gain=MIN_GAIN)
        paper, default, betting = (plan.rules[name] for name in ("clopper-pearson", "gaffke", "betting"))
        cells = []
        for cost in (paper, default):
            power = power_on_files(cost.rule, cost.pairs, tasks, disagreement, 5 * trials)
            cells.append(f"{cost.episodes:,} ({power:.0%})")
        spent, power = run_live(betting.episodes, tasks, disagreement, trials)
        cells += [f"{spent:,.0f} ({power:.0%})", f"{betting.episodes:,}", f"{plan.floor:,}"]
        print(f"| {comparisons} | {disagreement:.0%} | {' | '.join(cells)} |", flush=True)
        on_files.append(paper.episodes / default.episodes)
        live.append(paper.episodes / spent)
    for name, ratios in (("On files", on_files), ("Live", live)):
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: a median of {statistics.median(ratios):.2f} times fewer episodes ({spread})")


if __name__ == "__main__":
    main()
