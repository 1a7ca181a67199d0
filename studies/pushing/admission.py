"""The methods of admission, and the streams that they run on.

Only `_audited` and `_performance` read true success rates. A method sees the proxy and sampled episodes.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import product

import numpy as np

import caba
from studies._study import estimate
from studies.pushing.world import CANDIDATES, Policy, Settings, World

MODES = ("common", "closed-loop")
_LOCAL = CANDIDATES.index("local")


@dataclass(frozen=True)
class Attempt:
    """A round, before its evidence is drawn. `references` has one policy for each earlier task."""

    world: World
    incumbent: Policy
    references: tuple[Policy, ...]
    account: caba.ErrorAccount
    budget: int

    @property
    def task(self) -> int:
        return len(self.references)

    @property
    def pool(self) -> tuple[Policy, ...]:
        return self.world.candidates(self.incumbent, self.task)

    def differences(self, success: Callable[[Policy, int], float]) -> np.ndarray:
        """Candidates × tasks: the difference from each task's comparator, with the new task last."""
        comparators = (*self.references, self.incumbent)
        rates = np.array([[success(one, task) for task in range(self.task + 1)] for one in self.pool])
        return rates - [success(comparator, task) for task, comparator in enumerate(comparators)]


@dataclass(frozen=True)
class Choice:
    """The position of the candidate adopted, if any, and the test behind it."""

    adopted: int | None
    test: caba.Comparison | None = None


def screen(attempt: Attempt) -> tuple[int, float]:
    """The proxy's pick and its smallest margin over the thresholds. Mean success breaks ties."""
    settings, predicted = attempt.world.settings, attempt.differences(attempt.world.proxy_success)
    margins = (predicted - ([-settings.margin] * attempt.task + [settings.min_gain])).min(axis=1)
    ranks = list(zip(margins.tolist(), predicted.sum(axis=1).tolist(), strict=True))
    best = max(range(len(ranks)), key=ranks.__getitem__)
    return best, ranks[best][0]


def _contract(attempt: Attempt) -> dict:
    settings = attempt.world.settings
    return {
        "new_task": str(attempt.task),
        "margin": settings.margin,
        "min_gain": settings.min_gain,
        "account": attempt.account,
    }


def _paired(rule: str, *, proxy: bool = True) -> Callable[[Attempt], Choice]:
    def choose(attempt):
        world, comparators = attempt.world, (*attempt.references, attempt.incumbent)
        pick = screen(attempt)[0] if proxy else _LOCAL
        # Every rule draws the same resets, which are new in each round.
        random = np.random.default_rng([world.seed, attempt.task, attempt.budget])
        pairs = attempt.budget // (2 * len(comparators))
        resets = random.integers(world.settings.resets, size=(len(comparators), pairs))
        before, after = (
            {str(task): world.outcomes(policy, task)[resets[task]] for task, policy in enumerate(side)}
            for side in (comparators, [attempt.pool[pick]] * len(comparators))
        )
        test = caba.compare(before, after, rule=rule, **_contract(attempt))
        return Choice(pick if test else None, test)

    return choose


def _live(attempt: Attempt) -> Choice:
    world, pick = attempt.world, screen(attempt)[0]

    def bank(policy):
        return {str(task): world.outcomes(policy, task) for task in range(attempt.task + 1)}

    test = caba.LiveTest(
        lambda outcomes, task, seed: outcomes[task].item(seed % world.settings.resets),
        bank(attempt.incumbent),
        bank(attempt.pool[pick]),
        protected={str(task): bank(reference) for task, reference in enumerate(attempt.references)},
        seed=world.seed,
        **_contract(attempt),
    ).run(budget=attempt.budget)
    return Choice(pick if test else None, test)


def _proxy_only(attempt: Attempt) -> Choice:
    pick, margin = screen(attempt)
    return Choice(pick if margin >= 0 else None)


METHODS: dict[str, Callable[[Attempt], Choice]] = {
    "hoeffding": _paired("hoeffding"),
    "bernstein": _paired("bernstein"),
    "clopper-pearson": _paired("clopper-pearson"),
    "no-proxy": _paired("clopper-pearson", proxy=False),
    "gaffke": _paired("gaffke"),
    "live": _live,
    "proxy-only": _proxy_only,
    "replay": lambda _: Choice(CANDIDATES.index("replay")),
    "finetune": lambda _: Choice(CANDIDATES.index("ridge-0.01")),
}


def stream(world: World, method: str, mode: str, budget: int) -> list[tuple[Attempt, Choice, Policy]]:
    """Each round's attempt, the method's choice, and the policy in force afterwards.

    On the common stream that is the task-local candidate whatever was chosen, so all methods meet the same
    pools. In the closed loop a method lives with its choices, and its own promotions.
    """
    policy, rounds = world.first_policy(), []
    attempt = Attempt(world, policy, (policy,) * world.settings.warm_up, caba.ErrorAccount(), budget)
    while attempt.task < world.settings.tasks:
        choice, promoted = METHODS[method](attempt), ()
        if mode == "common":
            policy = attempt.pool[_LOCAL]
        elif choice.adopted is not None:
            policy, promoted = attempt.pool[choice.adopted], choice.test.promoted if choice.test else ()
        rounds.append((attempt, choice, policy))
        references = [policy if str(task) in promoted else old for task, old in enumerate(attempt.references)]
        account = attempt.account if choice.test is None else choice.test.account
        attempt = replace(attempt, incumbent=policy, references=(*references, policy), account=account)
    return rounds


def _audited(attempt: Attempt, choice: Choice) -> caba.Round:
    truth = attempt.differences(attempt.world.success)
    episodes = 0 if choice.test is None else choice.test.episodes
    seed, adopted = attempt.world.seed, choice.adopted
    return caba.Round(
        seed=seed, gains=truth[:, -1], changes=truth[:, :-1], adopted=adopted, episodes=episodes
    )


def _performance(world: World, history: list[Policy]) -> tuple[float, float]:
    """Final success, and the mean fall from each task's best since its own round. Both are in points."""
    tasks, warm_up = range(world.settings.tasks), world.settings.warm_up
    policies = [world.first_policy()] * warm_up + history
    final = np.array([world.success(history[-1], task) for task in tasks])
    best = np.array([max(world.success(policy, task) for policy in policies[task:]) for task in tasks])
    return 100 * final.mean(), 100 * (best - final).mean()


def run(settings: Settings) -> dict:
    """Every method, mode and budget on every seed: `result[mode][method][budget]` is its audit."""
    audits, performances = defaultdict(list), defaultdict(list)
    for seed in settings.seeds:
        world = World(seed, settings)
        for mode, method, budget in product(MODES, METHODS, settings.budgets):
            rounds = stream(world, method, mode, budget)
            audits[mode, method, budget] += [_audited(attempt, choice) for attempt, choice, _ in rounds]
            if mode == "closed-loop":
                performances[mode, method, budget].append(_performance(world, [last for *_, last in rounds]))
    result = {mode: {method: {} for method in METHODS} for mode in MODES}
    for (mode, method, budget), rounds in audits.items():
        record = caba.audit(rounds, margin=settings.margin, min_gain=settings.min_gain).to_dict()
        if by_seed := performances[mode, method, budget]:
            record["final_success"], record["forgetting"] = map(estimate, zip(*by_seed, strict=True))
        result[mode][method][str(budget)] = record
    decisions = sum(map(len, audits.values()))
    return {**result, "decisions": decisions, "settings": asdict(settings)}
