"""Live evaluation: draw pairs only until each task is decided."""

import json
import math
import os
import secrets
import threading
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from dataclasses import asdict, replace
from typing import Any, Literal

from caba._admission.account import ErrorAccount, account_for
from caba._admission.contract import Claim, Contract, Range, Role
from caba._admission.decision import Comparison
from caba._admission.sequential import Attempt, Stream
from caba._errors import InputError
from caba._progress import Progress, silent
from caba._workflow.episodes import Failure, Outcome, Run, finish, launch

_STATE_FORMAT = 1
_SIDES = ("comparator", "candidate")


class LiveTest:
    """One attempt, evaluated by a betting test that stays valid whenever it stops.

    Example:
        >>> import caba
        >>> def run(policy, task, seed):
        ...     return seed % 100 < policy[task]
        >>> old, new = {"walk": 90, "climb": 20}, {"walk": 90, "climb": 70}
        >>> test = caba.LiveTest(run, old, new, protected=["walk"], new_task="climb", seed=0)
        >>> test.run(budget=100).verdict, test.run(budget=900).verdict
        ('defer', 'accept')

    Args:
        run: `run(policy, task, seed)` plays one episode and returns its score. Both policies of a pair get
            the same seed, a whole number below 2³¹, from which all the episode's randomness should come.
        baseline: The policy in use. Policies are whatever `run` understands.
        candidate: The candidate, which must not change during the test.
        protected: The tasks to protect, or a mapping from each to its reference policy.
        new_task: The task that must gain.
        on_failure: The score of an episode that raises or times out. "against-candidate" gives the candidate
            the worst score and a comparator the best, so that no failure can help the candidate. "worst"
            gives either the worst. A number gives either that score.
        timeout: The seconds that an episode may take. One that overruns is abandoned, not stopped.
        seed: Fixes the episodes' seeds. By default they are fresh.
        resume: The `state()` of a test with the same settings, to carry on from.
        margin: As for `compare`, like the rest.
        min_gain: The gain that the new task must show.
        score_range: The lowest and highest possible score.
        clip: A cap on each paired difference.
        lower_is_better: True, or the tasks for which it is.
        attempt: Which try this is.
        delta: The error rate over all attempts.
        account: The `account` of the previous result.

    Raises:
        InputError: A setting is impossible, or differs from those of the resumed test.
    """

    def __init__(
        self,
        run: Run,
        baseline: Any,
        candidate: Any,
        *,
        protected: Collection[str] | Mapping[str, Any] = (),
        new_task: str | None = None,
        on_failure: Literal["against-candidate", "worst"] | float = "against-candidate",
        timeout: float | None = None,
        seed: int | None = None,
        resume: Mapping[str, Any] | None = None,
        margin: float | Mapping[str, float] | None = None,
        min_gain: float = 0.0,
        score_range: Range | Mapping[str, Range] | None = None,
        clip: float | Mapping[str, float] | None = None,
        lower_is_better: bool | str | Collection[str] = False,
        attempt: int | None = None,
        delta: float | None = None,
        account: ErrorAccount | None = None,
    ) -> None:
        contract = Contract(
            new_task=new_task, margin=margin, min_gain=min_gain, score_range=score_range, clip=clip,
            lower_is_better=lower_is_better,
        )  # fmt: skip
        self._comparators = _comparators(contract, baseline, protected)
        _check_failure_rule(on_failure, timeout, self._comparators)
        self._run, self._candidate, self._on_failure, self._timeout = run, candidate, on_failure, timeout
        before = account_for(account, attempt=attempt, delta=delta)
        if seed is None:
            seed = resume["seed"] if resume and "seed" in resume else secrets.randbits(53)
        if not (seed >= 0 and seed % 1 == 0):
            raise InputError(f"seed is {seed}. Give a whole number from 0, or none.")
        self._seed = int(seed)
        self._attempt = Attempt(list(self._comparators), before, self._seed)
        settings = (
            _STATE_FORMAT,
            self._seed,
            [*map(asdict, self._comparators)],
            asdict(before),
            on_failure,
            timeout,
        )
        self._settings = json.dumps(settings, default=float)
        self._failures: list[str] = []
        self._void: str | None = None
        self._pausing = threading.Event()
        if resume is not None:
            self._restore(resume)

    def run(
        self,
        *,
        budget: int,
        executor: Executor | None = None,
        parallel: int | None = None,
        promote: bool = False,
        progress: Progress = silent,
    ) -> Comparison:
        """Spend at most `budget` more episodes, and give the verdict so far. A defer can be resumed for free.

        Pairs are counted in the order of launch, since how long one takes may depend on its outcome. If this
        call is interrupted, the pairs not yet counted run again, on the same seeds, when it is resumed.

        Args:
            budget: Episodes; a pair costs two.
            executor: Where episodes run. By default, here, one at a time.
            parallel: The pairs in flight at once: with an executor, by default one for each CPU.
            promote: After an acceptance, spend what is left on certifying protected tasks that look better.
            progress: Called with a stage's name, the episodes spent and the budget.

        Raises:
            InputError: The executor failed, and the test can be resumed; or `run` gave something that is
                not a score in range, and the attempt is void.
        """
        parallel = ((os.cpu_count() or 1) if executor else 1) if parallel is None else parallel
        if not (budget >= 0 and parallel >= 1):
            raise InputError(
                f"A budget of {budget} with parallel={parallel} is impossible. Give positive numbers."
            )
        if self._void:
            raise InputError(self._void)
        flying: deque[tuple[Stream, int, list[Outcome]]] = deque()
        spent = 0
        try:
            while True:
                while len(flying) < parallel and spent + 2 <= budget and not self._pausing.is_set():
                    if (stream := self._attempt.next_stream(promote=promote)) is None:
                        break
                    flying.append(self._launch(stream, executor))
                    spent += 2
                if not flying:
                    break
                self._count(*flying.popleft())
                progress("Episodes", spent - 2 * len(flying), budget)
        finally:
            self._pausing.clear()
            for stream in self._attempt.streams:
                stream.launched = len(stream.scores)
        return self.result

    def pause(self) -> None:
        """From another thread or a callback, make `run` return once the pairs in flight are counted."""
        self._pausing.set()

    @property
    def result(self) -> Comparison:
        """The verdict so far.

        Raises:
            InputError: The attempt is void.
        """
        if self._void:
            raise InputError(self._void)
        return replace(self._attempt.result(), failures=tuple(self._failures))

    def state(self) -> dict[str, Any]:
        """JSON values from which `resume` carries on in another process. They hold no policy."""
        return {
            "seed": self._seed,
            "settings": self._settings,
            "scores": [[list(map(repr, pair)) for pair in stream.scores] for stream in self._attempt.streams],
            "failures": list(self._failures),
            "void": self._void,
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        if state.get("settings") != self._settings:
            raise InputError(
                "The state to resume comes from a test with other tasks, thresholds, account, seed or "
                "failure rule. Those are fixed before the first episode: use the same, or start afresh."
            )
        for stream, scores in zip(self._attempt.streams, state["scores"], strict=True):
            for comparator, candidate in scores:
                stream.count(float(comparator), float(candidate))
            stream.launched = len(scores)
        self._failures, self._void = list(state["failures"]), state["void"]

    def _launch(self, stream: Stream, executor: Executor | None) -> tuple[Stream, int, list[Outcome]]:
        seed, task = stream.seed(stream.launched), stream.claim.task
        policies = self._comparators[stream.claim], self._candidate
        outcomes = [launch(self._run, policy, task, seed, executor, self._timeout) for policy in policies]
        stream.launched += 1
        return stream, seed, outcomes

    def _count(self, stream: Stream, seed: int, outcomes: list[Outcome]) -> None:
        claim, results = stream.claim, finish(*outcomes)
        stream.count(
            *(self._score(result, side, claim, seed) for side, result in zip(_SIDES, results, strict=True))
        )

    def _score(self, result: Any, side: str, claim: Claim, seed: int) -> float:
        scale = claim.scale
        if isinstance(result, Failure):
            self._failures.append(f"the {side} on {claim.task}, seed {seed}: {result.cause}")
            if not isinstance(self._on_failure, str):
                return float(self._on_failure)
            best = self._on_failure == "against-candidate" and side == "comparator"
            return scale.high if best != scale.lower_is_better else scale.low
        try:
            score = math.nan if isinstance(result, str | bytes) else float(result)
        except (TypeError, ValueError):
            score = math.nan
        if not (math.isfinite(score) and scale.low <= score <= scale.high):
            # To run the pair again would be to choose among outcomes.
            self._void = (
                f"run gave {result!r:.60} for the {side} on {claim.task!r}, seed {seed}. It must give a "
                f"number from {scale.low:g} to {scale.high:g}. Mend it or declare score_range, and start a "
                "new attempt."
            )
            raise InputError(self._void)
        return score


def _comparators(contract: Contract, baseline: Any, protected: Collection[str]) -> dict[Claim, Any]:
    """Each claim, with the policy that the candidate faces in it."""
    names = [protected] if isinstance(protected, str) else protected
    roles: list[tuple[str, Role]] = [] if contract.new_task is None else [(contract.new_task, "new")]
    roles += [(task, "protected") for task in sorted(set(names))]
    if not roles:
        raise InputError("There is nothing to test. Name the protected tasks, a new task, or both.")
    contract.check_tasks({task for task, _ in roles})
    comparators = {}
    for task, role in roles:
        scale = contract.scale(task)
        claim = Claim(task, role, contract.threshold(task, role, scale), scale)
        if role == "protected" and isinstance(protected, Mapping):
            comparators[replace(claim, against="reference")] = protected[task]
        else:
            comparators[claim] = baseline
    return comparators


def _check_failure_rule(on_failure: str | float, timeout: float | None, claims: Collection[Claim]) -> None:
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"timeout is {timeout}. Give a positive number of seconds, or none.")
    if on_failure == "against-candidate":
        return
    for claim in claims:
        low, high = claim.scale.low, claim.scale.high
        score = low if on_failure == "worst" else math.nan if isinstance(on_failure, str) else on_failure
        if not (math.isfinite(score) and low <= score <= high):
            raise InputError(
                f"on_failure={on_failure!r} gives {claim.task!r} no score from {low:g} to {high:g}. "
                'Use "against-candidate", "worst" with a declared range, or a score in range.'
            )
