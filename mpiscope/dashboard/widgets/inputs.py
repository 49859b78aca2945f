"""Text fields, buttons and menus, all of one size and look."""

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


def text(label: str, width: int = 260, **params: Any) -> Any:
    return pmui.TextInput(label=label, **_sized(width), **params)


def seconds(label: str, placeholder: str) -> Any:
    """A text field that has room for minutes of seconds to nine decimals."""
    narrow = {"& input": {"paddingLeft": "8px", "paddingRight": "4px"}}
    return text(label, width=128, placeholder=placeholder, sx=narrow)


def button(label: str, **params: Any) -> Any:
    return pmui.Button(label=label, variant="outlined", sx=_PLAIN, **_COMPACT, **params)


def toolbar(on_action: Callable[[dict[str, str]], None]) -> Html:
    """A place beside a title for a `button_group` or a menu."""
    return Html(on_action, sizing_mode=None, align="center")


def group_button(label: str, pressed: bool | None = None, **attributes: Content) -> Markup:
    """A button of a `button_group`. A click sends its label as the action."""
    state = None if pressed is None else str(pressed).lower()
    return tag("button", label, cls=None, data_action=label, aria_pressed=state, **attributes)


def button_group(name: str, *buttons: Markup) -> Markup:
    return tag("span", *buttons, cls="button-group", role="group", aria_label=name)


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
        self.layout = toolbar(self._on_choice)
        self._label, self._width, self._on_change = label, width, on_change
        # Counts the server's own choices. Only when it changes does the browser replace the user's.
        self._serial = 0
        self._draw()

    def set_options(self, options: Mapping[str, Any]) -> None:
        """Changes the options, and keeps the choice if it is still among them."""
        if list(options.items()) == list(self.options.items()):
            return
        before, self.options = self._chosen_label, dict(options)
        if self.value not in options.values():
            self.choose(next(iter(options.values()), None))
        self._serial += self._chosen_label != before
        self._draw()

    def show(self, options: Mapping[str, Any], value: Any) -> None:
        """Changes the options and the choice, and calls nobody."""
        before, self.options, self.value = self._chosen_label, dict(options), value
        self._serial += self._chosen_label != before
        self._draw()

    def choose(self, value: Any) -> None:
        changed, self.value = value != self.value, value
        self._serial += 1
        self._draw()
        if changed:
            self._on_change()

    @property
    def _chosen_label(self) -> str:
        return next((label for label, value in self.options.items() if value == self.value), "")

    def _on_choice(self, data: dict[str, str]) -> None:
        self.value = self.options.get(data.get("action", ""), self.value)
        self._draw()
        self._on_change()

    def _draw(self) -> None:
        items = (tag("option", each, value=each, data_key=each) for each in self.options)
        state = {"data_value": self._chosen_label, "data_serial": str(self._serial)}
        menu = tag("select", *items, aria_label=self._label, **state)
        label = tag("span", self._label, aria_hidden="true")
        self.layout.put(tag("div", label, menu, cls="menu", style=f"width:{self._width / 16}rem"))


class RadioButtons(Menu):
    """A menu whose options lie side by side, with the chosen one pressed."""

    def _draw(self) -> None:
        each = (group_button(label, value == self.value) for label, value in self.options.items())
        self.layout.put(button_group(self._label, *each))
