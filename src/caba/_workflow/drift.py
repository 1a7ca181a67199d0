"""`caba.drift`: measure, with no verdict."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from caba._models.kinds import open_update
from caba._models.update import Settings
from caba._progress import Progress, silent
from caba._retention.probe import DriftProbe
from caba._retention.search import measure
from caba._workflow.findings import Drift, check_temperature, describe


def drift(
    current: Any,
    candidate: Any,
    anchors: Any,
    *,
    temperature: float = 1.0,
    device: str | None = None,
    tokenizer: Any = None,
    chat_template: str | Path | None = None,
    max_new_tokens: int = 64,
    progress: Progress = silent,
) -> Drift:
    """Measure how far the whole candidate is from the current model on the anchors.

    The arguments are those of `caba.gate`.

    Raises:
        InputError: A model, the anchors or a setting cannot be used.

    Example:
        >>> import caba
        >>> current, candidate = caba.Head([[1.0], [0.0]], [0.0, 0.0]), caba.Head([[2.0], [0.0]], [0.0, 0.0])
        >>> result = caba.drift(current, candidate, [[0.5], [1.0]])
        >>> result.worst_anchor, round(result.worst_kl, 4)
        ('1', 0.0826)
    """
    check_temperature(temperature)
    settings = Settings(None, device, tokenizer, chat_template, max_new_tokens, progress)
    update = open_update(current, candidate, anchors, settings, allow_empty=False)
    start, path, found = time.perf_counter(), update.path, None
    while found is None:
        update.arithmetic.prepare(progress)
        probe = DriftProbe(
            path.current, lambda _: path.candidate, update.layout, temperature=temperature, progress=progress
        )
        found = describe(measure(1.0, probe, len(update.anchors)), 1.0, probe, update)
    return replace(found, seconds=time.perf_counter() - start)
