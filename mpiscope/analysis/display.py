"""Pieces of HTML for results in a notebook. Plain strings are escaped, so users' text stays text.

They need no script and no style sheet, and take the notebook's own colours in any theme.
"""

from collections.abc import Iterable, Mapping, Sequence

from markupsafe import Markup

RED, ORANGE, GREY, BLUE = "#e5484d", "#e69f00", "#8c8c8c", "#56b4e9"

_BOX = Markup(
    '<div style="margin:6px 0;padding:4px 12px;border-left:4px solid {};'
    'overflow-wrap:anywhere">{}</div>'
)
_BAR = Markup('<span style="display:inline-block;width:{}px;height:9px;background:{}"></span>')
_BAR_PX = 80


def output(*parts: Markup) -> str:
    """A whole display. Its classes keep MathJax from typesetting what stands between two `$`."""
    whole = Markup('<div class="mathjax_ignore tex2jax_ignore">{}</div>')
    return str(whole.format(Markup().join(parts)))


def line(text: str) -> Markup:
    return Markup('<div style="margin:4px 0">{}</div>').format(text)


def code(text: str) -> Markup:
    return Markup('<code style="background:none;white-space:pre-wrap">{}</code>').format(text)


def box(color: str, *parts: str) -> Markup:
    """Lines with a coloured edge. Empty ones are left out."""
    return _BOX.format(color, Markup().join(map(line, filter(None, parts))))


def folded(summary: str, text: str) -> Markup:
    """Hides `text`, which keeps its line breaks, until `summary` is clicked."""
    details = Markup('<details><summary style="cursor:pointer">{}</summary>{}</details>')
    return details.format(summary, code(text))


def bar(share: float, color: str) -> Markup:
    return _BAR.format(round(share * _BAR_PX), color)


def table(columns: Mapping[str, str], rows: Iterable[Sequence[str]]) -> Markup:
    """`columns` maps each heading to the side on which its cells are aligned."""

    def row(name: str, cells: Iterable[str]) -> Markup:
        cell = Markup('<{0} style="text-align:{1};white-space:nowrap">{2}</{0}>')
        aligned = zip(columns.values(), cells, strict=True)
        return Markup("<tr>{}</tr>").format(Markup().join(cell.format(name, *c) for c in aligned))

    whole = Markup('<table style="margin:6px 0"><thead>{}</thead><tbody>{}</tbody></table>')
    return whole.format(row("th", columns), Markup().join(row("td", cells) for cells in rows))


def incomplete(gaps: Sequence[str]) -> Markup:
    """Says why a result is incomplete. It is empty if there are no gaps."""
    if not gaps:
        return Markup()
    return box(ORANGE, Markup("<b>Incomplete.</b> ") + " ".join(dict.fromkeys(gaps)))
