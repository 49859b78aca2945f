"""What a view is. To add one, subclass `View` in `views/` and list it in `views.VIEWS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import panel as pn
from bokeh.layouts import column
from markupsafe import Markup

from mpiscope.analysis.query.selection import Selection
from mpiscope.control.job import JobControl, Outcome
from mpiscope.dashboard.widgets.components import Html
from mpiscope.dashboard.widgets.focus import Focus, Pick
from mpiscope.dashboard.widgets.markup import tag
from mpiscope.recording.snapshot import Snapshot

Change = Callable[[JobControl], Outcome | None]


class Result(Protocol):
    @property
    def gaps(self) -> tuple[str, ...]:
        """Why it is incomplete; the page says so above the view."""


R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Host:
    """What a view may ask of the page. A still has the default, which does nothing."""

    refresh: Callable[[], None] = lambda: None
    filter_span: Callable[[int, int], None] = lambda start_ns, end_ns: None
    pick: Callable[[Pick], None] = lambda pick: None
    # False in a still, which has no server to answer a control.
    served: bool = False
    # Shows a notice above the view, in place of the last one.
    notify: Callable[[Markup], None] = lambda notice: None
    # Changes the job on another thread, and then hands over what to tell the reader. None where
    # the page may change nothing.
    change: Callable[[Change, Callable[[Markup], None]], None] | None = None


class Card:
    """A titled box, with markup above an optional figure.

    Cards flow side by side where each has `width_px`; without it, one takes the whole row.
    `height` is the figure's, in CSS.
    """

    def __init__(
        self,
        title: str = "",
        figure: Any = None,
        controls: Sequence[Any] = (),
        width_px: int | None = None,
        height: str = "240px",
        on_action: Callable[[dict[str, str]], None] | None = None,
    ) -> None:
        self._heading = Html(sizing_mode=None, styles={"flex": "1 1 auto"}, align="center")
        self.retitle(title)
        self.figure = figure
        self.body = Html(on_action)
        self.flex = "1 1 100%" if width_px is None else f"1 1 {width_px}px"
        self._controls = controls
        self._pane: Any = None
        self._visible = True
        self._box: pn.Column | None = None
        if figure is not None:
            styles: Any = {"height": height, "flex": "none"}
            self._figure_box = column(figure, sizing_mode="stretch_width", styles=styles)
            pane = pn.pane.Bokeh(self._figure_box, margin=0)
            self._pane = pn.Column(pane, margin=0, sizing_mode="stretch_width", visible=False)

    @property
    def shown_figure(self) -> Any:
        """The figure in its box, or None while there is none to show."""
        return self._figure_box if self._pane is not None and self._pane.visible else None

    @property
    def visible(self) -> bool:
        return self._visible

    @visible.setter
    def visible(self, visible: bool) -> None:
        self._visible = visible
        if self._box is not None:
            self._box.visible = visible

    def retitle(self, title: str) -> None:
        self.title = title
        self._heading.put(tag("h2", title))

    def show(self, content: Markup | str = "") -> None:
        self.body.put(content)
        if self._pane is not None:
            self._pane.visible = True

    def say(self, reason: str, above: Markup | None = None) -> None:
        """Show why there is nothing to show."""
        self.body.put((above or Markup()) + tag("p", reason, cls="empty"))
        if self._pane is not None:
            self._pane.visible = False

    def layout(self, on_pick: Callable[[Pick], None]) -> pn.Column:
        self.body.on_pick = on_pick
        parts: list[Any] = [self.body] if self._pane is None else [self.body, self._pane]
        if self.title:
            parts.insert(0, row(self._heading, *self._controls))
        styles = {**_CARD_STYLE, "flex": self.flex}
        self._box = pn.Column(*parts, margin=0, styles=styles, visible=self._visible)
        return self._box


class View(ABC, Generic[R]):
    """One tab. Each page has its own instance, and all pages share `compute`'s results."""

    # As `Recording.view` and the address spell it.
    name: ClassVar[str]
    title: ClassVar[str]
    # One sentence on how to read it.
    reading: ClassVar[str]
    # Whether the filter by region or time applies.
    filtered: ClassVar[bool] = True

    cards: Sequence[Card]

    def __init__(self, host: Host) -> None:
        self.host = host
        # What the reader has chosen. Its ranks are also those of the selection that is computed.
        self.focus = Focus()

    def settings(self) -> Hashable:
        """What the view's own controls add to the question."""
        return None

    @staticmethod
    @abstractmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: Any) -> R:
        """Ask the analysis. This runs on another thread, and must touch no widget."""

    @abstractmethod
    def draw(self, result: R) -> None:
        """Change the cards in place. `result` is shared, and must be left as it is."""

    def theme_changed(self, dark: bool) -> None:
        """Recolour whatever the theme does not reach by itself."""

    def filter_changed(self) -> None:
        """Let go of whatever belonged to the last filter."""


def row(*items: Any, **styles: str) -> pn.Row:
    """Items side by side, which wrap where they do not fit."""
    return pn.Row(
        *items,
        margin=0,
        sizing_mode="stretch_width",
        # Panel would make it as wide as all its items together.
        styles={"min-width": "0", "flex-wrap": "wrap", "gap": "8px", **styles},
    )


def screen_height(least_px: int, most_px: int, others_px: int) -> str:
    """A CSS height: what the window has left when `others_px` is taken, within bounds.

    The sizes are those at the smallest text, and grow with it.
    """
    least, most, others = (f"{px / 16}rem" for px in (least_px, most_px, others_px))
    return f"clamp({least}, var(--screen, 100vh) - {others}, {most})"


_CARD_STYLE = {
    "min-width": "0",
    "height": "auto",
    "align-self": "stretch",
    "gap": "8px",
    "padding": "12px 16px",
    "box-sizing": "border-box",
    "border": "1px solid #8883",
    "border-radius": "10px",
    "background": "var(--mui-palette-background-paper)",
}
