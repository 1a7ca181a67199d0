"""Numbers and users' text, as a report shows them. Whatever a name holds, it stays text."""

import math
import re
from datetime import UTC, datetime

from caba._errors import counted as counted
from caba._errors import printable

_LONGEST_NAME = 120
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!]")
# GitHub finds mentions, issue numbers, addresses and emoji after it has undone backslash escapes.
_LINKING = re.compile(r"[@#](?=\S)|:(?=\S)|(?<=www)\.|(?<=GH)-", re.IGNORECASE)


def cell(text: object, longest: int = _LONGEST_NAME) -> str:
    """A user's text for a table: of bounded length, and quoted if a spreadsheet would compute it."""
    shown = printable(str(text))
    if len(shown) > longest:
        shown = f"{shown[: longest // 2]}…{shown[1 - longest // 2 :]}"
    return f"“{shown}”" if shown.lstrip().startswith(tuple('=+-@"')) else shown


def code(text: object) -> str:
    """A Markdown code span that may stand in a table."""
    shown = cell(text).replace("|", "\\|") or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    padding = " " if shown.strip() and (len(fence) > 1 or shown != shown.strip()) else ""
    return f"{fence}{padding}{shown}{padding}{fence}"


def prose(text: object) -> str:
    """Markdown that reads as this text, for anywhere but the start of a line."""
    return _LINKING.sub(r"\g<0>&#8288;", _MARKUP.sub(r"\\\g<0>", printable(str(text))))


def nats(value: float | str) -> str:
    """A divergence, which a receipt may spell "Infinity" or "NaN"."""
    number = float(value)
    return "NaN" if math.isnan(number) else "∞" if math.isinf(number) else f"{number:.3g}"


def percent(share: float | str) -> str:
    """A probability, with enough digits to tell it from none."""
    number = float(share)
    return "NaN" if math.isnan(number) else "<0.001%" if 0 < number < 1e-5 else f"{100 * number:.3g}%"


def score(value: float) -> str:
    """A mean score, in any units."""
    return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}").replace("-", "−")


def when(moment: datetime) -> str:
    """A time in UTC."""
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M")
