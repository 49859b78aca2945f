"""Controls of one size and look."""

from collections.abc import Mapping
from typing import Any

import panel_material_ui as pmui

_COMPACT: dict[str, Any] = {"size": "small", "margin": 0, "align": "center"}
_PLAIN = {"textTransform": "none", "whiteSpace": "nowrap"}


def select(label: str, options: Mapping[str, Any], width: int = 220) -> Any:
    return pmui.Select(label=label, options=dict(options), width=width, **_COMPACT)


def offer(widget: Any, options: Mapping[str, Any]) -> None:
    """Give a select new options, and keep its choice if that is still among them."""
    # Material UI would draw ":material/name:" in a label as an icon.
    shown = {key.replace(":material", ":\u2060material"): value for key, value in options.items()}
    if shown != widget.options:
        widget.options = shown


def search(label: str) -> Any:
    return pmui.TextInput(label=label, width=260, **_COMPACT)


def seconds(label: str) -> Any:
    return pmui.FloatInput(label=label, value=0.0, start=0, step=0.1, width=130, **_COMPACT)


def button(label: str, icon: str | None = None, **params: Any) -> Any:
    return pmui.Button(label=label, icon=icon, variant="outlined", sx=_PLAIN, **_COMPACT, **params)


def choice(options: Mapping[str, Any], value: Any) -> Any:
    return pmui.RadioButtonGroup(
        options=dict(options), value=value, sx={"& .MuiToggleButton-root": _PLAIN}, **_COMPACT
    )
