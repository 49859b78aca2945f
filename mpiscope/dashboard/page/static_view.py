"""One view as a page that needs no server and no network."""

from collections.abc import Sequence
from typing import Any

from bokeh.embed import components
from bokeh.resources import Resources
from markupsafe import Markup

from mpiscope._errors import Error
from mpiscope.analysis.query.names import file_names
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.dashboard import static
from mpiscope.dashboard.page.status_line import read_status_line
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.components import STYLE
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import chip, incomplete, join, tag
from mpiscope.recording.snapshot import Snapshot

_PAGE = Markup(static.read("static_view.html"))
THEME_SCRIPT = tag("script", Markup(static.read("theme.js")))
# A frame that loads hides the advice after it, and follows the height of its content.
_ON_LOAD = (
    "this.nextSibling.hidden = true;"
    "new ResizeObserver(() => this.style.height = this.contentDocument.body.offsetHeight + 'px')"
    ".observe(this.contentDocument.body)"
)


class StaticView:
    """A view as it was at one moment. A notebook shows it, and saves it with the cell."""

    def __init__(self, snapshot: Snapshot, name: str, selection: Selection = EVERYTHING) -> None:
        view_class = VIEWS.get(str(name).lower().replace(" ", "_"))
        if view_class is None:
            raise Error(f"There is no view named {name!r}. Choose one of: {', '.join(VIEWS)}.")
        view, gaps = draw_once(view_class, snapshot, selection)
        limits = view.focus.chips() + (_selection_chips(selection) if view.filtered else Markup())
        status = read_status_line(snapshot)
        self._label = f"{view.title} at {units.timestamp(snapshot.now_ns)}"

        [cards], script = embed_cards([view])
        self._html: str = str(
            _PAGE.format(
                title=self._label,
                style=Markup(STYLE),
                theme=THEME_SCRIPT,
                status=status.draw(limits, static=True),
                help_text=view.static_help_text or view.help_text,
                gaps=status.no_contact + gaps,
                cards=cards,
                script=script,
            )
        )

    def _repr_html_(self) -> str:
        style = "width:100%;height:700px;border:0"
        frame = tag("iframe", srcdoc=self._html, title=self._label, style=style, onload=_ON_LOAD)
        # All that is left where a notebook is not trusted, since frames are then removed.
        advice = f"mpiscope: {self._label}. To see it, trust this notebook: jupyter trust FILE"
        return str(tag("div", frame, tag("p", advice)))

    def __repr__(self) -> str:
        return f"<mpiscope static view: {self._label}>"


def _selection_chips(selection: Selection) -> Markup:
    region, start_ns, end_ns = selection.region, selection.start_ns, selection.end_ns
    words = [
        None if region is None else f"region {selection.region_name}",
        f"run {region[1]}" if isinstance(region, tuple) else None,
        None if start_ns is None else f"from {units.seconds(start_ns)} s",
        None if end_ns is None else f"until {units.seconds(end_ns)} s",
    ]
    return join(chip(text, "accent") for text in words if text is not None)


def draw_once(
    view_class: type[View[Any]],
    snapshot: Snapshot,
    selection: Selection = EVERYTHING,
    in_report: bool = False,
) -> tuple[View[Any], Markup]:
    """Draws a view outside any page. Also returns its Incomplete alert, which may be empty."""
    view = view_class(PageActions())
    ranks = tuple(sorted(set(selection.ranks or ())))
    view.focus = Focus(ranks, file_names=file_names(snapshot), in_report=in_report)
    result = view.compute(snapshot, selection, view.settings())
    view.draw(result)
    return view, incomplete(result.gaps)


def embed_cards(views: Sequence[View[Any]]) -> tuple[list[Markup], Markup]:
    """The HTML of each drawn view's cards, and the one script that all their plots need."""
    shown = [[card for card in view.cards if card.layout.visible] for view in views]
    cards = [card for own in shown for card in own]
    drawn = [card for card in cards if card.shown_figure is not None]
    divs, script = embed_figures([card.shown_figure for card in drawn])
    places = dict(zip(drawn, divs, strict=True))
    return [Markup().join(_card(card, places.get(card)) for card in own) for own in shown], script


def embed_figures(figures: Sequence[Any]) -> tuple[list[Markup], Markup]:
    """The place of each figure, and the one script that draws them all."""
    if not figures:
        return [], Markup()
    code, divs = components(figures)
    # A static view has no widgets, so Bokeh's core is all that it has to carry. Its
    # `render_js` would also link the scripts of every extension that has been imported.
    library = Resources(mode="inline", components=["bokeh"], log_level="warn")
    script = "".join(f"<script>{js}</script>" for js in library.js_raw) + code
    return [*map(Markup, divs)], Markup(script)


def _card(card: Card, figure: Markup | None) -> Markup:
    return tag(
        "section",
        tag("h2", card.title) if card.title else None,
        Markup(card.body.markup),
        figure,
        cls="card",
        style=f"flex:{card.flex}",
    )
