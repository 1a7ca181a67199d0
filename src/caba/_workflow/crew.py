"""The processes that torchrun started. The first leads: it alone decides, prints and writes.

The others answer its calls. Any that is lost ends the run, so nothing is decided on part of the anchors.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from caba._errors import CabaError, InputError, import_extra

_TO_JOIN = timedelta(minutes=10)
# One process may load or score for hours while another waits. A lost one closes its socket, which is seen.
_TO_ANSWER = timedelta(hours=24)

leading: ContextVar["Crew | None"] = ContextVar("leading", default=None)


class Crew:
    """This process's link to the others.

    Raises:
        CabaError: They cannot be reached.
    """

    def __init__(self) -> None:
        self._link = import_extra("torch.distributed", extra="llm", purpose="Running under torchrun")
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._calling = False
        with self._in_contact():
            # Only scores travel, a few bytes a token, so gloo serves GPUs as well.
            self._link.init_process_group("gloo", timeout=_TO_JOIN)
            self._group = self._link.new_group(timeout=_TO_ANSWER)

    @contextmanager
    def lead(self) -> Iterator[None]:
        """While it lasts, the verbs share their work with the crew. Then the others may go."""
        token = leading.set(self)
        try:
            yield
        finally:
            leading.reset(token)
            # In the middle of a call they are not listening, and learn it when this process ends.
            with suppress(CabaError):
                if not self._calling:
                    self._tell(None)
            self._leave()

    def serve(self, hand: object) -> None:
        """Answer the leader's calls with an object's methods, until it has done."""
        while (call := self._tell(None)) is not None:
            self._answer(hand, *call)
        self._leave()

    def ask(self, hand: object, method: str, *arguments: Any) -> list[Any]:
        """Call a method in every process, this one too. Returns the answers by rank.

        Raises:
            CabaError: A process raised one, or was lost.
        """
        self._calling = True
        answers = self._answer(hand, *self._tell((method, arguments)))
        self._calling = False
        for rank, answer in enumerate(answers):
            if isinstance(answer, CabaError):
                raise InputError(f"In process {rank}: {answer}") if rank else answer
        return answers

    def _leave(self) -> None:
        self._link.destroy_process_group()
        # Its threads end with its last reference. One that outlives the interpreter aborts the process.
        del self._group

    def _tell(self, call: Any) -> Any:
        message = [call]
        with self._in_contact():
            self._link.broadcast_object_list(message, src=0, group=self._group)
        return message[0]

    def _answer(self, hand: object, method: str, arguments: tuple[Any, ...]) -> list[Any]:
        try:
            answer = getattr(hand, method)(*arguments)
        except CabaError as error:
            answer = error
        answers: list[Any] = [None] * self.size
        with self._in_contact():
            self._link.gather_object(answer, None if self.rank else answers, dst=0, group=self._group)
        return answers

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise CabaError(
                f"Process {self.rank} of {self.size} lost contact with the others, so nothing was decided or "
                f"written. See their output for the cause, and run it again. ({str(error).splitlines()[0]})"
            ) from error
