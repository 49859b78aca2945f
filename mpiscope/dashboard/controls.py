"""Controls of one size and look."""

from collections.abc import Callable, Mapping
from typing import Any

import panel_material_ui as pmui
from markupsafe import Markup

from mpiscope.dashboard.components import Html
from mpiscope.dashboard.markup import Content, tag

_COMPACT: dict[str, Any] = {"size": "small", "margin": 0, "align": "center"}
_PLAIN = {"textTransform": "none", "whiteSpace": "nowrap"}


def _sized(width_px: int) -> dict[str, Any]:
    """A width that grows with the page's text."""
    return {**_COMPACT, "width": None, "styles": {"width": f"{width_px / 16}rem"}}


def select(label: str, options: Mapping[str, Any], width: int = 220) -> Any:
    return pmui.Select(label=label, options=dict(options), **_sized(width))


def offer(widget: Any, options: Mapping[str, Any]) -> None:
    """Give a select new options, and keep its choice if that is still among them."""
    # Material UI would draw ":material/name:" in a label as an icon.
    shown = {key.replace(":material", ":\u2060material"): value for key, value in options.items()}
    if shown != widget.options:
        widget.options = shown


def search(label: str, width: int = 260, **params: Any) -> Any:
    return pmui.TextInput(label=label, **_sized(width), **params)


def seconds(label: str) -> Any:
    return pmui.FloatInput(label=label, value=0.0, start=0, step=0.1, **_sized(130))


def button(label: str, **params: Any) -> Any:
    return pmui.Button(label=label, variant="outlined", sx=_PLAIN, **_COMPACT, **params)


def toolbar(on_action: Callable[[dict[str, str]], None]) -> Html:
    """A place for `segments`."""
    return Html(on_action, sizing_mode=None, align="center")


def segment(label: str, pressed: bool | None = None, **attributes: Content) -> Markup:
    """A button whose label is its action."""
    state = None if pressed is None else str(pressed).lower()
    return tag("button", label, cls=None, data_action=label, aria_pressed=state, **attributes)


def segments(name: str, *buttons: Markup) -> Markup:
    return tag("span", *buttons, cls="segments", role="group", aria_label=name)


class OneOf:
    """Buttons of which one is pressed, at first the first."""

    def __init__(
        self, name: str, options: Mapping[str, str], on_change: Callable[[], None]
    ) -> None:
        self.value = next(iter(options.values()))
        self.layout = toolbar(self._press)
        self._name, self._options, self._on_change = name, options, on_change
        self._draw()

    def _press(self, data: dict[str, str]) -> None:
        self.value = self._options.get(data.get("action", ""), self.value)
        self._draw()
        self._on_change()

    def _draw(self) -> None:
        each = (segment(label, value == self.value) for label, value in self._options.items())
        self.layout.put(segments(self._name, *each))
