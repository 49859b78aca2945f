"""One view as a page that needs no server and no network."""

from collections.abc import Sequence
from typing import Any

from bokeh.embed import components
from bokeh.resources import Resources
from markupsafe import Markup

from mpiscope._errors import Error
from mpiscope.analysis.selection import Selection
from mpiscope.dashboard import units
from mpiscope.dashboard.components import STATIC, STYLE
from mpiscope.dashboard.markup import incomplete, tag
from mpiscope.dashboard.status import status
from mpiscope.dashboard.view import Card, Host, View
from mpiscope.dashboard.views import VIEWS
from mpiscope.recording.reader import Snapshot

_PAGE = Markup((STATIC / "still.html").read_text(encoding="utf-8"))
# The frame takes its content's height, whenever that changes.
_FIT = (
    "new ResizeObserver(() => this.style.height = this.contentDocument.body.offsetHeight + 'px')"
    ".observe(this.contentDocument.body)"
)


class Still:
    """A view as it was at one moment. A notebook shows it, and saves it with the cell."""

    def __init__(self, snapshot: Snapshot, name: str, selection: Selection | None = None) -> None:
        kind = VIEWS.get(str(name).lower().replace(" ", "_"))
        if kind is None:
            raise Error(f"There is no view named {name!r}. Choose one of: {', '.join(VIEWS)}.")
        view = kind(Host())
        result = view.compute(snapshot, selection or Selection(), view.settings())
        view.draw(result)
        self._label = f"{view.title} at {units.instant(snapshot.now_ns)}"

        [cards], script = embed_cards([view])
        self.html: str = str(
            _PAGE.format(
                title=self._label,
                style=Markup(STYLE),
                status=status(snapshot, still=True).markup,
                reading=view.reading,
                gaps=incomplete(result.gaps),
                cards=cards,
                script=script,
            )
        )

    def _repr_html_(self) -> str:
        style = "width:100%;height:700px;border:0"
        return str(tag("iframe", srcdoc=self.html, title=self._label, style=style, onload=_FIT))

    def __repr__(self) -> str:
        return f"<mpiscope still: {self._label}>"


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
