"""Keeping the host's memory flat.

Aligned blocks of many sizes fragment glibc's heap, so a long read would grow although what it uses does not.
"""

import ctypes
import platform
from functools import cache

import psutil

# Freed pages are slow to get back, so a short job keeps them, and a long one keeps some.
_TOKENS_OF_GRACE, _SLACK = 16384, 256 << 20


class Heap:
    """Gives freed memory back to the system when the process has grown."""

    def __init__(self) -> None:
        self._tokens = self._settled = 0

    def before_reading(self, tokens: int) -> None:
        self._tokens += tokens
        if self._tokens > _TOKENS_OF_GRACE and _has_glibc():
            memory = psutil.Process().memory_info
            if memory().rss > self._settled + _SLACK:
                ctypes.CDLL(None).malloc_trim(0)
                self._settled = memory().rss


@cache
def _has_glibc() -> bool:
    """Without it, each asking searches the interpreter's file."""
    return platform.libc_ver()[0] == "glibc"
