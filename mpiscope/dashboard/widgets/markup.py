"""Small pieces of HTML. Every plain string that goes in is escaped, so users' text stays text."""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence

import polars as pl
from markupsafe import Markup

from mpiscope.analysis.finding import Finding
from mpiscope.dashboard.widgets import palette
from mpiscope.recording import Row

Content = Markup | str | int | None
Cells = Callable[[Row], Sequence[Content]]


def tag(name: str, *children: Content, cls: str | None = None, **attributes: Content) -> Markup:
    """An element. `data_x` stands for `data-x`, and whatever is None is left out."""
    pairs = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in (("class", cls), *attributes.items())
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{_joined(children)}</{name}>")


def join(parts: Iterable[Content]) -> Markup:
    return Markup(_joined(parts))


def _joined(parts: Iterable[Content]) -> str:
    # `Markup.format` and `Markup.join` take several times as long, and a table has many cells.
    return "".join(
        part if isinstance(part, Markup) else html.escape(str(part))
        for part in parts
        if part is not None
    )


def table(columns: Mapping[str, str], rows: Iterable[Sequence[Content]], rest: str = "") -> Markup:
    """`columns` maps each heading to the class of its cells. `rest` says what was left out."""
    classes = [cls or None for cls in columns.values()]
    head = tag("tr", *(tag("th", name, cls=cls or None) for name, cls in columns.items()))
    body = (
        tag("tr", *(tag("td", cell, cls=cls) for cell, cls in zip(row, classes, strict=True)))
        for row in rows
    )
    grid = tag("table", tag("thead", head), tag("tbody", *body))
    return tag("div", grid, cls="scroll", tabindex=0) + (muted(rest, "p") if rest else Markup())


def head_table(
    columns: Mapping[str, str], frame: pl.DataFrame, cells: Cells, most: int, what: str
) -> Markup:
    """A table of `frame`'s first rows that says how many `what` there are. Empty if it has none."""
    rows = [cells(row) for row in frame.head(most).to_dicts()]
    return table(columns, rows, left_out(frame.height, most, what)) if rows else Markup()


def left_out(total: int, shown: int, what: str) -> str:
    return f"Showing {shown:,} of {total:,} {what}." if total > shown else ""


def muted(text: Content, element: str = "span") -> Markup:
    return tag(element, text, cls="muted")


def chip(text: Content, tone: str = "") -> Markup:
    """A small rounded label. `tone` is "good", "warn", "bad", "accent" or nothing."""
    return tag("span", text, cls=f"chip {tone}")


def notice(*content: Content, tone: str = "warn") -> Markup:
    return tag("div", *content, cls=f"notice {tone}")


def alert(title: str, text: str) -> Markup:
    """A notice that a page cuts to two lines until it is opened."""
    return tag("details", tag("summary", tag("b", f"{title}. "), text), cls="notice warn alert")


def incomplete(gaps: Sequence[str]) -> Markup:
    """The alert that says why a result is incomplete. It is empty if there are no gaps."""
    if not gaps:
        return Markup()
    return alert("Incomplete", " ".join(dict.fromkeys(gaps)))


def finding_tone(finding: Finding) -> str:
    """The tone of the chip or notice that shows a hang or a fault."""
    if finding.kind == "straggler":
        return "accent"
    return {"error": "bad", "warning": "warn", "advice": ""}[finding.severity]


def swatch(color: str, label: Content) -> Markup:
    return tag("span", tag("i", cls="swatch", style=f"background:{color}"), label, cls="key")


def legend(colors: Mapping[str, str]) -> Markup:
    return tag("div", *(swatch(color, label) for label, color in colors.items()), cls="legend")


def bar(share: float, color: str, label: Content) -> Markup:
    fill = tag("i", style=f"width:{min(max(share, 0), 1):.1%};background:{color}")
    return tag("span", tag("span", fill, cls="track"), tag("span", label), cls="bar")


def stacked_bar(shares: Mapping[str, float], label: Content) -> Markup:
    """A bar of several parts, from left to right, given by their colours."""
    fills = (
        tag("i", style=f"width:{n:.1%};background:{color}") for color, n in shares.items() if n
    )
    return tag("span", tag("span", *fills, cls="track parts"), tag("span", label), cls="bar")


def tiles(values: Mapping[str, Content], note: str = "") -> Markup:
    """Large figures side by side, each above its label."""
    each = (
        tag("div", tag("b", value, data_tile=label), muted(label), cls="tile")
        for label, value in values.items()
    )
    return tag("div", *each, muted(note, "small") if note else None, cls="tiles")


def folded(summary: Content, text: Markup | str) -> Markup:
    """Hides `text` until `summary` is clicked. A plain string keeps its line breaks."""
    inside = text if isinstance(text, Markup) else tag("pre", text)
    return tag("details", tag("summary", summary), inside)


def function(name: str | None, family: str | None) -> Markup:
    """An MPI function's name, with its family's colour."""
    return swatch(palette.family_color(family), name or "unknown")
