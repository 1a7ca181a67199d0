"""Logging a decision to MLflow, and moving a registry alias only on an accept.

What is registered is always the model that was measured, which is often a part of the candidate.
"""

import copy
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from caba._admission.decision import Comparison
from caba._errors import InputError, import_extra
from caba._files.manifest import RECEIPT_NAME, json_digest
from caba._receipts.statement import GateRecord
from caba._report.build import publish
from caba._report.story import Story, comparison_story, gate_story
from caba._workflow.gate import GateResult
from caba._workflow.gate_report import gate_statement
from caba._workflow.store.api import Store
from caba._workflow.store.showing import story_of

__all__ = ["Logged", "log_decision"]

_FOLDER = "caba"


@dataclass(frozen=True)
class Logged:
    """What was logged.

    Attributes:
        run_id: The run that holds the decision.
        verdict: The decision's.
        version: The model version that was registered, if any.
        alias: The alias that now names that version, if one was moved.
    """

    run_id: str
    verdict: str
    version: str | None = None
    alias: str | None = None


@dataclass(frozen=True)
class _Gathered:
    """A decision, its receipt, and the folder of the model that it lets ship."""

    story: Story
    receipt: bytes | None = None
    shipped: Path | None = None
    tags: dict[str, str] = field(default_factory=dict)


def log_decision(
    decision: Store | GateResult | Comparison | str | os.PathLike[str],
    *,
    entry: int | None = None,
    register: str | None = None,
    alias: str | None = None,
    log_model: Callable[[Path], str] | None = None,
    anchor_text: bool = False,
) -> Logged:
    """Log a decision's figures, receipt and report to the active run, or else to a new one.

    A model is registered, and the alias moved, only if the verdict is "accept". An override is not an
    accept, and neither is a store's decision whose version no longer serves.

    Args:
        decision: A store, the result or output folder of `caba.gate`, or the result of `caba.compare`.
        entry: The store's decision; by default its latest. Give an outcome's `entry`.
        register: The registered model that gets a new version.
        alias: The alias to move to that version.
        log_model: Logs the shipped folder in an MLflow flavour, and returns its URI. By default the
            folder is logged as it is, with its receipt.
        anchor_text: Show the worst anchors' text in the report. Whoever trains can usually read a run.

    Raises:
        InputError: The arguments disagree, or MLflow is missing or refuses.
        VerificationError: The receipt or the model has changed.
    """
    mlflow = import_extra("mlflow", extra="mlflow", purpose="Logging to MLflow")
    if (alias or log_model) and not register:
        raise InputError("Name the registered model too, as in register='support-bot'.")
    if register and isinstance(decision, Comparison):
        raise InputError("A comparison of results has no model to register. Log the store's decision.")
    if entry is not None and not isinstance(decision, Store):
        raise InputError("Only a store has entries. Give the store, or leave out `entry`.")
    with tempfile.TemporaryDirectory(prefix="caba-") as scratch, _run(mlflow) as run:
        found = _gather(decision, entry, Path(scratch, "model"), wants_model=bool(register))
        story, files = found.story, Path(scratch, "files")
        for name in ("report.html", "report.md"):
            publish(story, files / name, anchor_text=anchor_text)
        if found.receipt:
            (files / RECEIPT_NAME).write_bytes(found.receipt)
        # The files go first, so that no verdict or alias ever stands without its receipt.
        mlflow.log_artifacts(str(files), _FOLDER)
        mlflow.log_metrics({f"caba/{name}": value for name, value in _figures(story).items()})
        tags = {f"caba.{name}": value for name, value in (_tags(story) | found.tags).items()}
        mlflow.set_tags(tags)
        logged = Logged(run.info.run_id, story.verdict)
        if not (register and found.shipped):
            return logged
        if log_model:
            source = log_model(found.shipped)
        else:
            mlflow.log_artifacts(str(found.shipped), f"{_FOLDER}/model")
            source = mlflow.get_artifact_uri(f"{_FOLDER}/model")
        version = _register(mlflow, register, source, logged.run_id, tags)
        # An upload can be slow, and the store may have been rolled back meanwhile.
        if alias and (not isinstance(decision, Store) or _serves(decision, story)):
            mlflow.MlflowClient().set_registered_model_alias(register, alias, version)
            return replace(logged, version=version, alias=alias)
        return replace(logged, version=version)


@contextmanager
def _run(mlflow: Any) -> Iterator[Any]:
    try:
        if active := mlflow.active_run():
            yield active
        else:
            with mlflow.start_run() as run:
                yield run
    except mlflow.MlflowException as error:
        raise InputError(f"MLflow refused: {error.message}") from error


def _register(mlflow: Any, name: str, source: str, run_id: str, tags: dict[str, str]) -> str:
    client = mlflow.MlflowClient()
    try:
        client.create_registered_model(name)
    except mlflow.MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    return str(client.create_model_version(name, source, run_id, tags).version)


def _gather(decision: Any, entry: int | None, folder: Path, *, wants_model: bool) -> _Gathered:
    if isinstance(decision, Comparison):
        return _Gathered(comparison_story(decision))
    if isinstance(decision, Store):
        return _from_store(decision, entry, folder if wants_model else None)
    if isinstance(decision, GateResult):
        # Saving replaces a result's receipt, and the caller's may be a signed one's.
        copy.copy(decision).save(folder)
        return _from_folder(folder, decision)
    if isinstance(decision, str | os.PathLike) and Path(decision).is_dir():
        return _from_folder(Path(decision), None)
    raise InputError(
        f"{decision!r:.80} is not a decision that can be logged. Give a gate's result or output folder, a "
        "comparison, or a store, as in log_decision(store, entry=outcome.entry)."
    )


def _from_folder(folder: Path, result: GateResult | None) -> _Gathered:
    record = GateRecord.model_validate(gate_statement(folder)["predicate"])
    story = gate_story(record, None if result is None else asdict(result.drift))
    shipped = folder if record.verdict == "accept" else None
    return _Gathered(story, (folder / RECEIPT_NAME).read_bytes(), shipped)


def _from_store(store: Store, number: int | None, folder: Path | None) -> _Gathered:
    story = story_of(store._history, store.details, number)
    if (entry := story.entry) is None:
        raise InputError("This store has decided nothing yet. Propose a candidate first.")
    tags, version = {"store": entry.store, "entry": str(entry.number)}, entry.change.shipped
    if version:
        tags["version"] = f"v{version.number}"
    found = _Gathered(story, store._history.row(entry.number).envelope.encode(), None, tags)
    if not (folder and version and story.verdict == "accept" and _serves(store, story)):
        return found
    store.export(folder, version.number)
    return replace(found, shipped=folder)


def _serves(store: Store, story: Story) -> bool:
    version = story.entry and story.entry.change.shipped
    return version is not None and version.number == store.state().serving


def _tags(story: Story) -> dict[str, str]:
    keys = {"retention": story.gate, "utility": story.utility}
    tags = {
        "verdict": story.verdict,
        "summary": story.headline,
        "keys": ", ".join(name for name, judged in keys.items() if judged),
    }
    if story.gate and story.gate.models.shipped and story.verdict == "accept":
        tags["digest"] = story.gate.models.shipped.digest
    return tags


def _figures(story: Story) -> dict[str, float]:
    figures = {"accepted": float(story.verdict == "accept")}
    if gate := story.gate:
        measured = gate.measurement
        figures |= {"step": gate.step, "budget": gate.contract.budget}
        figures |= {"worst_kl": measured.worst_kl, "mean_kl": measured.mean_kl, "flips": measured.flips}
    for claim in story.utility.claims if story.utility else ():
        if claim.slice is None:
            name = "/".join([claim.role, *(_plain(part) for part in (claim.task, claim.metric) if part)])
            figures |= {f"{name}/{end}": getattr(claim, end) for end in ("difference", "lower", "upper")}
    return figures


def _plain(name: str) -> str:
    """A name that MLflow takes. One that had to change gets a digest, so that no two become the same."""
    plain = re.sub(r"[^\w -]", "_", name, flags=re.ASCII)[:80]
    return name if plain == name else f"{plain}-{json_digest(name)[:8]}"
