"""Run one episode on any executor, and turn a crash or a timeout into a value that can be counted."""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, wait
from dataclasses import dataclass
from typing import Any

from caba._errors import CabaError, InputError

Run = Callable[[Any, str, int], Any]
Outcome = Callable[[], Any]
"""Waits for an episode, and gives its score or a `Failure`."""

_PATIENCE = 10


@dataclass(frozen=True)
class Failure:
    """An episode that crashed or ran too long."""

    cause: str


_DIED = Failure("its worker died")


def launch(
    run: Run, policy: Any, task: str, seed: int, executor: Executor | None, timeout: float | None
) -> Outcome:
    """Start an episode. With no executor it runs when its outcome is asked for."""
    arguments = run, policy, task, seed, timeout
    if executor is None:
        return lambda: _episode_here(*arguments)
    # Dask's futures never say that they are running, so there the worker keeps the time.
    on_dask = type(executor).__module__.startswith("distributed.")
    try:
        if on_dask:
            future = executor.submit(_episode_on_dask, f"caba-{uuid.uuid4()}", *arguments)
        else:
            future = executor.submit(_episode, *arguments)
    except RuntimeError as error:
        # Raised in its turn, so that the crash that broke the executor is counted first.
        future = Future()
        future.set_exception(InputError(f"The executor takes no more work ({error}). Resume with a new one."))
    return lambda: _wait(future, None if on_dask else timeout)


def finish(comparator: Outcome, candidate: Outcome) -> tuple[Any, Any]:
    """Wait for a pair.

    Raises:
        InputError: The pair could not be run.
    """
    first = comparator()
    try:
        return first, candidate()
    except InputError as error:
        if not isinstance(first, Failure):
            raise
        # The first failure may have stopped the executor. To run the pair again would erase it.
        return first, Failure(str(error))


def _episode(run: Run, policy: Any, task: str, seed: int, timeout: float | None) -> Any:
    start = time.monotonic()
    try:
        score = run(policy, task, seed)
    except CabaError:
        # The evaluation is set up wrongly. No policy is at fault.
        raise
    except Exception as error:  # noqa: BLE001 - Any crash of the user's code is an outcome.
        return Failure(f"{type(error).__name__}: {error}")
    # Timed here too, so that an episode is late whether or not anyone was yet waiting for it.
    return _late(timeout) if timeout is not None and time.monotonic() - start > timeout else score


def _episode_here(run: Run, policy: Any, task: str, seed: int, timeout: float | None) -> Any:
    arguments = run, policy, task, seed, timeout
    return _episode(*arguments) if timeout is None else _wait(_in_thread(*arguments), timeout)


def _episode_on_dask(name: str, *arguments: Any) -> Any:
    """Dask runs a task again if its worker dies, which would erase the crash. A flag outlives the worker."""
    from distributed import Event

    started = Event(name)
    try:
        if started.is_set():
            return _DIED
        started.set()
        return _episode_here(*arguments)
    finally:
        started.clear()


def _late(timeout: float) -> Failure:
    return Failure(f"no result after {timeout:g} s")


def _in_thread(*arguments: Any) -> "Future[Any]":
    """A daemon thread, since a pool's thread that hangs would keep the program from ending."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(_episode(*arguments))
        except BaseException as error:  # noqa: BLE001 - Raised again by the future.
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _await_start(future: "Future[Any]", patience: float) -> None:
    """Time in the queue, behind an abandoned episode perhaps, is not this episode's fault."""
    deadline = time.monotonic() + patience
    while not (future.running() or future.done()):
        if time.monotonic() > deadline and future.cancel():
            raise InputError(
                f"An episode could not start in {patience:g} s: the executor's workers are all stuck or "
                "busy. Resume with a new executor."
            )
        wait([future], timeout=0.002)


def _wait(future: "Future[Any]", timeout: float | None) -> Any:
    if timeout is not None:
        _await_start(future, _PATIENCE * timeout)
        if not wait([future], timeout).done and not future.cancelled():
            return _late(timeout)
    try:
        return future.result()
    except BrokenExecutor:
        return _DIED
    except CancelledError as error:
        raise InputError("The executor cancelled an episode. Resume with a new one.") from error
    except CabaError:
        raise
    except Exception as error:
        if type(error).__name__ == "KilledWorker":  # Dask's, once it stops trying.
            return _DIED
        raise InputError(
            f"The executor could not run an episode ({type(error).__name__}: {error}). With processes, `run` "
            "and the policies must be picklable: define them at the top level of a module."
        ) from error
