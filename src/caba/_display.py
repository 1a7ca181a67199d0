"""Results in a notebook: a small card that takes the page's own colours. Every value stays text.

A notebook is saved with its outputs and passed around, so a card never holds the content of an anchor.
"""

import html
from collections.abc import Mapping, Sequence

from caba._errors import printable

Rows = Sequence[Mapping[str, object]]

_MOST_ROWS = 20
_COLOURS = {"accept": "#147a4b", "reject": "#bf3030", "defer": "#8f5f00", "staged": "#2b5fc7"}
# Jupyter would typeset what stands between two dollar signs.
_CLASSES = "caba mathjax_ignore tex2jax_ignore"


def card(label: str, text: str, facts: Mapping[str, object], *tables: Rows) -> str:
    """A verdict or a title, a sentence, named values, and tables whose rows map headings to values.

    A fact that is None and a table with no rows are left out.
    """
    colour = _COLOURS.get(label, "#5a636e")
    pill = f"background:{colour};color:#fff;border-radius:1em;padding:.1em .7em;margin-right:.6em"
    named = " · ".join(
        f"{_text(name)} <b>{_text(value)}</b>" for name, value in facts.items() if value is not None
    )
    return (
        f'<div class="{_CLASSES}" style="border-left:4px solid {colour};padding:.2em 1em;max-width:60em">'
        f'<p style="margin:.4em 0"><b style="{pill}">{_text(label.upper())}</b>{_text(text)}</p>'
        f'<p style="margin:.4em 0">{named}</p>{"".join(_table(rows) for rows in tables if rows)}</div>'
    )


def comparison_rows(claims: Sequence[Mapping[str, object]]) -> Rows:
    """The utility key's comparisons, those that failed first."""
    headings = ("pairs", "wins", "losses", "difference", "lower", "upper", "threshold", "status")
    return [
        {"Task": " / ".join(str(claim[part]) for part in ("task", "metric", "slice") if claim[part])}
        | {name.capitalize(): claim[name] for name in ("role", *headings)}
        for claim in sorted(claims, key=lambda claim: ("fail", "open", "pass").index(str(claim["status"])))
    ]


def _table(rows: Rows) -> str:
    def line(tag: str, cells: Mapping[str, object]) -> str:
        sides = {name: "right" if isinstance(rows[0][name], int | float) else "left" for name in cells}
        styled = (
            f'<{tag} style="text-align:{sides[name]};padding:.2em .7em">{_text(cell)}</{tag}>'
            for name, cell in cells.items()
        )
        return f"<tr>{''.join(styled)}</tr>"

    shown = rows[:_MOST_ROWS]
    columns = [name for name in rows[0] if any(row[name] is not None for row in shown)]
    body = "".join(line("td", {name: row[name] for name in columns}) for row in shown)
    rest = f"<p>and {len(rows) - len(shown):,} more</p>" * (len(rows) > len(shown))
    head = line("th", {name: name for name in columns})
    return f'<table style="margin:.6em 0"><thead>{head}</thead><tbody>{body}</tbody></table>{rest}'


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"
    return f"{value:,}" if type(value) is int else html.escape(printable("" if value is None else str(value)))
