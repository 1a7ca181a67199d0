"""Decide how much of a model update may ship.

Names load on first use, so that importing caba costs no numeric library.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from caba._errors import import_extra

if TYPE_CHECKING:
    from caba._admission.account import ErrorAccount as ErrorAccount
    from caba._admission.audit import Round as Round
    from caba._admission.audit import audit as audit
    from caba._admission.decision import Comparison as Comparison
    from caba._anchors.overlap import overlap as overlap
    from caba._anchors.splitting import split as split
    from caba._errors import CabaError as CabaError
    from caba._errors import InputError as InputError
    from caba._errors import VerificationError as VerificationError
    from caba._models.kinds import load as load
    from caba._models.linear.head import Head as Head
    from caba._models.rows.kind import RowKind as RowKind
    from caba._repair.loss import RetentionLoss as RetentionLoss
    from caba._workflow.bounds.verb import bounds as bounds
    from caba._workflow.calibrate import calibrate as calibrate
    from caba._workflow.compare import compare as compare
    from caba._workflow.drift import drift as drift
    from caba._workflow.gate import GateResult as GateResult
    from caba._workflow.gate import gate as gate
    from caba._workflow.gymnasium_run import GymnasiumRun as GymnasiumRun
    from caba._workflow.live import LiveTest as LiveTest
    from caba._workflow.plan import plan as plan
    from caba._workflow.repair import repair as repair
    from caba._workflow.store.api import Store as Store
    from caba._workflow.verify import verify as verify

_HOMES = {
    "CabaError": "_errors",
    "Comparison": "_admission.decision",
    "ErrorAccount": "_admission.account",
    "GateResult": "_workflow.gate",
    "GymnasiumRun": "_workflow.gymnasium_run",
    "Head": "_models.linear.head",
    "InputError": "_errors",
    "LiveTest": "_workflow.live",
    "Round": "_admission.audit",
    "RowKind": "_models.rows.kind",
    "RetentionLoss": "_repair.loss",
    "Store": "_workflow.store.api",
    "VerificationError": "_errors",
    "audit": "_admission.audit",
    "bounds": "_workflow.bounds.verb",
    "calibrate": "_workflow.calibrate",
    "compare": "_workflow.compare",
    "drift": "_workflow.drift",
    "gate": "_workflow.gate",
    "load": "_models.kinds",
    "overlap": "_anchors.overlap",
    "plan": "_workflow.plan",
    "repair": "_workflow.repair",
    "split": "_anchors.splitting",
    "verify": "_workflow.verify",
}
# help() and a star import load every name listed, and one needs torch.
__all__ = sorted(name for name in _HOMES if name != "RetentionLoss" or find_spec("torch"))


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'caba' has no attribute {name!r}")
    home = import_extra(f"caba.{_HOMES[name]}", extra="llm", purpose=f"caba.{name}")
    globals()[name] = value = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__
