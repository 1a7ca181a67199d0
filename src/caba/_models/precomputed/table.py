"""A table of outputs, one row an anchor, and the checks that it is whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.inputs import UNNAMED
from caba._anchors.names import DESCRIPTIONS, require_distinct
from caba._errors import InputError, some
from caba._models.rows.reading import log
from caba._retention.divergence import softmax

VALUE_NAMES = ("probabilities", "probs", "logprobs", "log_probs", "top_logprobs", "logits")
# Float32 sums are well within this. What is missing from a cut list, or lost to rounding, is not.
_TOLERANCE = 1e-5
_WHOLE = (
    "KL has no bound without the rest, to which the candidate may give next to nothing. Give every class's "
    "probability or log-probability at full precision, or all the logits under the name 'logits'."
)


@dataclass(frozen=True, eq=False)
class OutputTable:
    """A classifier whose inputs are ids.

    Attributes:
        logits: Rows × classes.
        ids: Each row's id; None if the rows are in the anchors' order.
    """

    logits: NDArray[np.float64]
    ids: Sequence[str] | None
    classes: Sequence[Any] | None

    @property
    def classes_(self) -> NDArray[Any]:
        return np.array(self.classes or range(self.logits.shape[1]))

    def rows(self, ids: Sequence[Any]) -> NDArray[np.float64]:
        """The logits of these ids.

        Raises:
            InputError: It has no row for one.
        """
        names = list(map(str, ids))
        try:
            return self.logits[list(map(self._places.__getitem__, names))]
        except KeyError:
            missing = dict.fromkeys(name for name in names if name not in self._places)
            raise InputError(
                f"There are no outputs for the ids {some(missing)}, only for {some(self._places)}. "
                "Give a row for every anchor and example."
            ) from None

    def predict_proba(self, ids: Sequence[Any]) -> NDArray[np.float64]:
        """The class probabilities of these ids."""
        return softmax(self.rows(ids))

    def predict(self, ids: Sequence[Any]) -> NDArray[Any]:
        """The likeliest class of each of these ids."""
        likeliest: NDArray[Any] = self.classes_[self.rows(ids).argmax(axis=1)]
        return likeliest

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.ids or map(str, range(len(self.logits))))}


def output_table(columns: Mapping[str, Any], source: str) -> OutputTable:
    """From one column a class, or one column that holds each row's list or mapping.

    Raises:
        InputError: The rows are not whole distributions.
    """
    lower = {name.lower(): values for name, values in columns.items()}
    ids = [str(name).strip() for name in np.asarray(lower["id"]).tolist()] if "id" in lower else None
    require_distinct(ids or [], source)
    key = next((name for name in (*VALUE_NAMES, UNNAMED) if name in lower), None)
    try:
        if key is None:
            classes: Any = [name for name in columns if name.lower() not in DESCRIPTIONS]
            values = np.array([columns[name] for name in classes], np.float64).T
        else:
            values, classes = _matrix(lower[key], source)
            classes = classes or (np.asarray(lower["classes"]).tolist() if "classes" in lower else None)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{source}: not a table of probabilities ({error!s:.200}). Beside id, label and tag, give one "
            "column of numbers a class, or one named 'probabilities', 'logprobs' or 'logits'."
        ) from error
    if (
        values.ndim != 2
        or values.shape[1] < 2
        or values.shape != (len(ids or values), len(classes or values.T))
    ):
        raise InputError(
            f"{source}: the outputs have shape {values.shape}. Give one row an anchor and one column for "
            "each class, even if there are only two."
        )
    logits = values if key == "logits" else _logits(values, ids, source)
    if not classes and len(values) > 1 and (logits[:, 1:] <= logits[:, :-1]).all():
        raise InputError(
            f"{source}: every row is in falling order, like a top-k list, whose columns are ranks. If they "
            "are classes, name them: with a header, or an array 'classes'."
        )
    return OutputTable(logits, ids, classes)


def _matrix(cells: Any, source: str) -> tuple[NDArray[np.float64], list[Any] | None]:
    if not isinstance(cells, list) or not cells:
        return np.array(
            cells.detach().cpu().double().numpy() if hasattr(cells, "detach") else cells, np.float64
        ), None
    if (
        isinstance(cells[0], list) and cells[0] and isinstance(cells[0][0], Mapping)
    ):  # As chat APIs list them.
        cells = [{each["token"]: each["logprob"] for each in row} for row in cells]
    if not isinstance(cells[0], Mapping):
        return np.array(cells, np.float64), None
    rows = [{name: value for name, value in dict(row).items() if value is not None} for row in cells]
    classes = list(rows[0])
    if other := next((n for n, row in enumerate(rows) if row.keys() != rows[0].keys()), None):
        raise InputError(
            f"{source}: rows 0 and {other} list different classes, as truncated top-k lists do. {_WHOLE}"
        )
    return np.array([[row[name] for name in classes] for row in rows], np.float64), classes


def _logits(values: NDArray[np.float64], ids: Sequence[str] | None, source: str) -> NDArray[np.float64]:
    """A whole row of probabilities has a positive value, and one of logarithms has none but for rounding."""
    logarithms = bool((values < 0).any())
    with np.errstate(over="ignore"):
        totals = (np.exp(values) if logarithms else values).sum(axis=1)
    if len(faulty := np.flatnonzero(~(np.abs(totals - 1) <= _TOLERANCE))):
        row = int(faulty[0])
        place = f"{source}: the probabilities of {f'id {ids[row]!r}' if ids else f'row {row}'}"
        if np.isnan(totals[row]):
            raise InputError(f"{place} have an empty cell or NaN. {_WHOLE}")
        cause = ", as in a truncated top-k list or after rounding" if totals[row] < 1 else ""
        raise InputError(f"{place} sum to {totals[row]:.6g}, not 1{cause}. {_WHOLE}")
    return values if logarithms else log(values)
