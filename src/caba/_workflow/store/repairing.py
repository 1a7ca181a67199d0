"""`propose --repair`: a repair against the serving version, on data that holds no anchor and no evidence."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caba._anchors.overlap import overlap
from caba._errors import InputError, some
from caba._files.folders import written
from caba._files.manifest import json_digest
from caba._models.kinds import common_kind
from caba._models.update import Settings, Stored
from caba._receipts.entries import RepairRecord
from caba._repair.job import Job, Repaired
from caba._workflow.repair import RepairResult, read_lessons, repaired

if TYPE_CHECKING:
    from caba._workflow.store.propose import Options


def repair_into(
    folder: Path,
    current: Stored,
    candidate: Stored,
    options: "Options",
    *,
    held_out: Mapping[str, Any],
    budget: float,
    cache: Path,
    settings: Settings,
) -> RepairRecord:
    """Write the repaired model to a new folder. `held_out` names the sets that it must not be trained on.

    Raises:
        InputError: The data overlaps one of them, or the repair cannot be made.
    """
    job, kind = Job(budget, options.seed, options.time_limit), common_kind(current, candidate)
    data = {role: read_lessons(kind, getattr(options, role), role) for role in ("task", "rehearsal")}
    for role, own in data.items():
        for name, apart in held_out.items():
            if len(apart) and (rows := overlap(own, apart).rows):
                which = "" if options.blind else f": {some(map(own.id, rows))}"
                raise InputError(
                    f"{own.source}: {len(rows):,} of the {role} inputs are also {name}{which}. A repair "
                    f"trains on its data, and {name} must stay held out. Take them out of this file."
                )
    resume = cache / f"repair-{json_digest([own.digest for own in data.values()])[:16]}"

    def write(_: RepairResult, found: Repaired) -> None:
        # With no repair.json: its timings would give the same model a new digest each time.
        with written(folder) as unfinished:
            found.save(unfinished)

    result = repaired(
        kind,
        current,
        candidate,
        data["task"],
        data["rehearsal"],
        replace(job, resume=resume),
        settings,
        write,
    )
    return RepairRecord(
        original=result.inputs["candidate"],
        task=result.inputs["task"],
        rehearsal=result.inputs["rehearsal"],
        seed=result.seed,
        ending=result.ending,
        summary=result.reason,
    )
