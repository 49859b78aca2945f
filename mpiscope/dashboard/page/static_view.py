"""One view as a page that needs no server and no network."""

from collections.abc import Sequence
from typing import Any

from bokeh.embed import components
from bokeh.resources import Resources
from markupsafe import Markup

from mpiscope._errors import Error
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.dashboard import static
from mpiscope.dashboard.page.status_line import status
from mpiscope.dashboard.view import Card, Host, View
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets import units
from mpiscope.dashboard.widgets.components import STYLE
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import chip, incomplete, join, tag
from mpiscope.recording.snapshot import Snapshot

_PAGE = Markup(static.read("still.html"))
# The frame hides its stand-in, and takes its content's height whenever that changes.
_FIT = (
    "this.nextSibling.hidden = true;"
    "new ResizeObserver(() => this.style.height = this.contentDocument.body.offsetHeight + 'px')"
    ".observe(this.contentDocument.body)"
)


class StaticView:
    """A view as it was at one moment. A notebook shows it, and saves it with the cell."""

    def __init__(self, snapshot: Snapshot, name: str, selection: Selection = EVERYTHING) -> None:
        kind = VIEWS.get(str(name).lower().replace(" ", "_"))
        if kind is None:
            raise Error(f"There is no view named {name!r}. Choose one of: {', '.join(VIEWS)}.")
        view, gaps = draw_once(kind, snapshot, selection)
        limits = view.focus.chips() + (_limits(selection) if view.filtered else Markup())
        top = status(snapshot)
        self._label = f"{view.title} at {units.instant(snapshot.now_ns)}"

        [cards], script = embed_cards([view])
        self._html: str = str(
            _PAGE.format(
                title=self._label,
                style=Markup(STYLE),
                status=top.line(limits, still=True),
                reading=view.reading,
                gaps=top.silence + gaps,
                cards=cards,
                script=script,
            )
        )

    def _repr_html_(self) -> str:
        style = "width:100%;height:700px;border:0"
        frame = tag("iframe", srcdoc=self._html, title=self._label, style=style, onload=_FIT)
        # All that is left where a notebook is not trusted, since frames are then removed.
        advice = f"mpiscope: {self._label}. To see it, trust this notebook: jupyter trust FILE"
        return str(tag("div", frame, tag("p", advice)))

    def __repr__(self) -> str:
        return f"<mpiscope still: {self._label}>"


def _limits(selection: Selection) -> Markup:
    region, start_ns, end_ns = selection.region, selection.start_ns, selection.end_ns
    words = [
        None if region is None else f"region {selection.region_name}",
        f"run {region[1]}" if isinstance(region, tuple) else None,
        None if start_ns is None else f"from {units.instant(start_ns)}",
        None if end_ns is None else f"until {units.instant(end_ns)}",
    ]
    return join(chip(text, "accent") for text in words if text is not None)


def draw_once(
    kind: type[View[Any]], snapshot: Snapshot, selection: Selection = EVERYTHING
) -> tuple[View[Any], Markup]:
    """A view that is drawn for no page, and the mark on what it lacks."""
    view = kind(Host())
    view.focus = Focus(tuple(sorted(set(selection.ranks or ()))))
    result = view.compute(snapshot, selection, view.settings())
    view.draw(result)
    return view, incomplete(result.gaps)


def embed_cards(views: Sequence[View[Any]]) -> tuple[list[Markup], Markup]:
    """The cards of each view, which has been drawn, and the one script that they need."""
    shown = [[card for card in view.cards if card.visible] for view in views]
    cards = [card for own in shown for card in own]
    drawn = [card for card in cards if card.shown_figure is not None]
    script, places = Markup(), {}
    if drawn:
        code, divs = components([card.shown_figure for card in drawn])
        # Only plots are in a still, so Bokeh's core is all that it has to carry. Its
        # `render_js` would also link the scripts of every extension that has been imported.
        library = Resources(mode="inline", components=["bokeh"], log_level="warn")
        script = Markup("".join(f"<script>{js}</script>" for js in library.js_raw) + code)
        places = dict(zip(drawn, map(Markup, divs), strict=True))
    return [Markup().join(_card(card, places.get(card)) for card in own) for own in shown], script


def _card(card: Card, figure: Markup | None) -> Markup:
    return tag(
        "section",
        tag("h2", card.title) if card.title else None,
        Markup(card.body.markup),
        figure,
        cls="card",
        style=f"flex:{card.flex}",
    )
