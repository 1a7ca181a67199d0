"""A request, spelled out for whoever runs the evaluation."""

import hashlib
from typing import Any

from caba._receipts.parts import Request


def draws(request: Request, task: str) -> list[dict[str, Any]]:
    """A sampled benchmark's items and seeds, drawn with replacement from the request's seed."""
    demand = next(demand for demand in request.demands if demand.task == task)

    def draw(n: int) -> dict[str, Any]:
        bits = int.from_bytes(hashlib.sha256(f"{request.seed}/{task}/{n}".encode()).digest())
        index = (bits >> 31) % (demand.settings.pool or 1)
        return {"item": f"draw-{request.attempt}-{n}", "index": index, "seed": bits % 2**31}

    return [draw(n) for n in range(demand.items or 0)]


def request_document(request: Request) -> dict[str, Any]:
    """What to evaluate, for a person or a script."""
    models: dict[str, dict[str, Any]] = {"staged": {"digest": request.staged_digest, "tasks": []}}
    tasks: dict[str, dict[str, Any]] = {}
    for demand in request.demands:
        name = f"v{demand.comparator}"
        for model in (
            models["staged"],
            models.setdefault(name, {"digest": demand.comparator_digest, "tasks": []}),
        ):
            model["tasks"] += [demand.task] * (demand.task not in model["tasks"])
        task = tasks.setdefault(
            demand.task, {"items": demand.items, "evidence": demand.evidence, "comparisons": []}
        )
        task["comparisons"].append({"role": demand.role, "against": name, "threshold": demand.threshold})
        if demand.evidence == "sampled":
            task["draws"] = draws(request, demand.task)
    levels = {"accept": request.accept_level, "promote": request.promote_level}
    return {
        "attempt": request.attempt,
        "method": request.method,
        "models": models,
        "tasks": tasks,
        "levels": levels,
    }
