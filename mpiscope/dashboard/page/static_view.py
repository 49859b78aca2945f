"""One view as a page that needs no server and no network."""

from collections.abc import Sequence
from typing import Any

from bokeh.embed import components
from bokeh.resources import Resources
from markupsafe import Markup

from mpiscope.analysis.query.names import file_names
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.dashboard import static
from mpiscope.dashboard.page.filter import FilterValue
from mpiscope.dashboard.page.static_page import HEAD_SCRIPTS, framed
from mpiscope.dashboard.page.status_line import read_status_line
from mpiscope.dashboard.views import find_view
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.components import STYLE
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import chip, incomplete, join, tag
from mpiscope.dashboard.widgets.saving import PICTURE, saved_note
from mpiscope.recording.snapshot import Snapshot

_PAGE = Markup(static.read("static_view.html"))


class StaticView:
    """A view as it was at one moment. A notebook shows it, and saves it with the cell."""

    def __init__(self, snapshot: Snapshot, name: str, selection: Selection = EVERYTHING) -> None:
        view, gaps = draw_once(find_view(name), snapshot, selection)
        limits = view.focus.chips() + join(
            chip(text, "accent") for text in _limits(view, selection)
        )
        status = read_status_line(snapshot)
        self._label = f"{view.title} at {units.timestamp(snapshot.now_ns)}"

        [cards], script = embed_cards([view])
        self._html: str = str(
            _PAGE.format(
                title=self._label,
                style=Markup(STYLE),
                scripts=HEAD_SCRIPTS,
                status=status.draw(limits, static=True),
                help_text=view.static_help_text or view.help_text,
                gaps=status.no_contact + gaps,
                cards=cards,
                script=script,
            )
        )

    def _repr_html_(self) -> str:
        return str(framed(self._html, self._label))

    def __repr__(self) -> str:
        return f"<mpiscope static view: {self._label}>"


def _limits(view: View[Any], selection: Selection) -> list[str]:
    return FilterValue(selection).words() if view.filtered else []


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
    for card in view.cards:
        card.set_note(saved_note(_limits(view, selection), ranks, result.gaps))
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
        card.heading if card.title else None,
        Markup(card.body.markup),
        figure,
        cls=f"card {PICTURE}",
        style=f"flex:{card.flex}",
    )
