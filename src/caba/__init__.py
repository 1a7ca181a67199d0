"""Decide how much of a model update may ship.

Names load on first use, so that importing caba costs no numeric library.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caba._errors import CabaError as CabaError
    from caba._errors import InputError as InputError
    from caba._errors import VerificationError as VerificationError

_HOMES = {
    "CabaError": "_errors",
    "InputError": "_errors",
    "VerificationError": "_errors",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'caba' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"caba.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
