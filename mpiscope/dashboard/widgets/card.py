"""The boxes that a view is made of, and how they are laid out."""

from collections.abc import Callable, Sequence
from typing import Any

import panel as pn
from bokeh.layouts import column
from markupsafe import Markup

from mpiscope.dashboard.widgets.components import Html
from mpiscope.dashboard.widgets.markup import tag
from mpiscope.dashboard.widgets.saving import PICTURE, save_buttons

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


class Card:
    """A titled box, with markup above an optional figure, and `inputs` beside the title.

    Cards flow side by side where each has `width_px`; without it, one takes the whole row.
    They share the rest in proportion to `grow`. `height` is the figure's, in CSS.
    A card can be saved as an image if it has a figure, or if its markup `is_picture`.
    """

    def __init__(
        self,
        title: str = "",
        figure: Any = None,
        inputs: Sequence[Any] = (),
        width_px: int | None = None,
        height: str = "240px",
        on_action: Callable[[dict[str, str]], None] | None = None,
        grow: int = 1,
        is_picture: bool = False,
    ) -> None:
        self._heading = Html(sizing_mode=None, styles={"flex": "1 1 auto"}, align="center")
        self._is_picture = is_picture
        self._savable, self._note = False, ""
        self.set_title(title)
        self.figure = figure
        self.body = Html(on_action)
        self.flex = "1 1 100%" if width_px is None else f"{grow} 1 {width_px}px"
        self._pane: Any = None
        parts: list[Any] = [row(self._heading, *inputs), self.body] if title else [self.body]
        if figure is not None:
            styles: Any = {"height": height, "flex": "none"}
            self._figure_box = column(figure, sizing_mode="stretch_width", styles=styles)
            pane = pn.pane.Bokeh(self._figure_box, margin=0)
            self._pane = pn.Column(pane, margin=0, sizing_mode="stretch_width", visible=False)
            parts.append(self._pane)
        self.layout = pn.Column(
            *parts, margin=0, styles={**_CARD_STYLE, "flex": self.flex}, css_classes=[PICTURE]
        )

    @property
    def shown_figure(self) -> Any:
        """The figure in its box, or None while there is none to show."""
        return self._figure_box if self._pane is not None and self._pane.visible else None

    @property
    def heading(self) -> Markup:
        buttons = save_buttons(self.title, self._note) if self._savable else None
        return tag("div", tag("h2", self.title), buttons, cls="heading")

    def set_title(self, title: str) -> None:
        self.title = title
        self._heading.put(self.heading)

    def set_note(self, note: str) -> None:
        """Sets the words that stand below the card once it is saved."""
        if note != self._note:
            self._note = note
            self._heading.put(self.heading)

    def show(self, content: Markup | str = "", if_empty: str = "") -> None:
        self.body.put(tag("p", if_empty, cls="empty") if if_empty and not content else content)
        if self._pane is not None:
            self._pane.visible = True
        self._offer_saving(self._pane is not None or (self._is_picture and bool(content)))

    def show_empty(self, reason: str, above: Markup | None = None) -> None:
        """Hides the figure, and says why there is nothing to show."""
        self.body.put((above or Markup()) + tag("p", reason, cls="empty"))
        if self._pane is not None:
            self._pane.visible = False
        self._offer_saving(False)

    def _offer_saving(self, savable: bool) -> None:
        if savable != self._savable:
            self._savable = savable
            self._heading.put(self.heading)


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
