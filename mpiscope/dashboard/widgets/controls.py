"""Controls of one size and look."""

from collections.abc import Callable, Mapping
from typing import Any

import panel_material_ui as pmui
from markupsafe import Markup

from mpiscope.dashboard.widgets.components import Html
from mpiscope.dashboard.widgets.markup import Content, tag

_COMPACT: dict[str, Any] = {"size": "small", "margin": 0, "align": "center"}
_PLAIN = {"textTransform": "none", "whiteSpace": "nowrap"}


def _sized(width_px: int) -> dict[str, Any]:
    """A width that grows with the page's text."""
    return {**_COMPACT, "width": None, "styles": {"width": f"{width_px / 16}rem"}}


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


class Menu:
    """The browser's own drop-down list, as the keyboard cannot reach the items of Material UI's."""

    def __init__(
        self,
        label: str,
        options: Mapping[str, Any],
        on_change: Callable[[], None] = lambda: None,
        width: int = 220,
    ) -> None:
        self.options = dict(options)
        self.value = next(iter(options.values()), None)
        self.layout = toolbar(self._chosen)
        self._label, self._width, self._on_change = label, width, on_change
        # Counts the choices that were not the reader's. The browser follows only those.
        self._serial = 0
        self._draw()

    def offer(self, options: Mapping[str, Any]) -> None:
        """Change the options, and keep the choice if it is still among them."""
        if list(options.items()) == list(self.options.items()):
            return
        before, self.options = self._shown, dict(options)
        if self.value not in options.values():
            self.choose(next(iter(options.values()), None))
        self._serial += self._shown != before
        self._draw()

    def choose(self, value: Any) -> None:
        changed, self.value = value != self.value, value
        self._serial += 1
        self._draw()
        if changed:
            self._on_change()

    @property
    def _shown(self) -> str:
        return next((text for text, value in self.options.items() if value == self.value), "")

    def _chosen(self, data: dict[str, str]) -> None:
        self.value = self.options.get(data.get("value", ""), self.value)
        self._draw()
        self._on_change()

    def _draw(self) -> None:
        items = (tag("option", text, value=text, data_key=text) for text in self.options)
        menu = tag(
            "select",
            *items,
            aria_label=self._label,
            data_value=self._shown,
            data_serial=self._serial,
        )
        label = tag("span", self._label, aria_hidden="true")
        self.layout.put(tag("div", label, menu, cls="menu", style=f"width:{self._width / 16}rem"))
