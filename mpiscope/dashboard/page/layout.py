"""Arranges a page's header, alerts and view, so that an alert that appears moves nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import panel as pn
import panel_material_ui as pmui
from bokeh.core.templates import get_env
from bokeh.document import Document
from markupsafe import Markup
from panel_material_ui.template.base import ThemeToggle

from mpiscope.dashboard import static
from mpiscope.dashboard.page.address import Address
from mpiscope.dashboard.views import GROUPS, VIEWS
from mpiscope.dashboard.widgets import palette
from mpiscope.dashboard.widgets.card import row
from mpiscope.dashboard.widgets.components import Html
from mpiscope.dashboard.widgets.markup import join, tag
from mpiscope.dashboard.widgets.saving import SAVE_SCRIPT

_TEMPLATE: jinja2.Template = get_env().from_string(static.read("page.html"))
_NAMES = list(VIEWS)
_SCENES_REM = 3.75
# A page of one view gives its frame its height, so its plots cannot take theirs from the frame.
_ONE_VIEW_SCREEN = "720px"
_WIDE: dict[str, Any] = {"margin": 0, "sizing_mode": "stretch_width"}
_HEADER_STYLE = {
    "position": "sticky",
    "top": "0",
    "z-index": "100",
    "padding": "4px 16px 0",
    "background": "var(--mui-palette-background-paper)",
    "border-bottom": f"1px solid {palette.IDLE}",
}
# Material UI's inputs are made to match `static/style.css`.
_BACKGROUNDS = {"light": "#f4f5f8", "dark": "#101318"}
_FOCUS_RING = {"outline": f"2px solid {palette.MPI}", "outlineOffset": "-2px"}
_THEME: dict[str, Any] = {
    name: {
        "palette": {
            "primary": {"main": main},
            "background": {
                "default": _BACKGROUNDS[name],
                "paper": palette.PAPER_COLORS[name == "dark"],
            },
        },
        "components": {
            "MuiButtonBase": {"styleOverrides": {"root": {"&.Mui-focusVisible": _FOCUS_RING}}}
        },
    }
    for name, main in (("light", "#5646c0"), ("dark", "#b0a6f5"))
}
_TAB_STYLE = {
    "minHeight": 0,
    # They come and go with the width, which shifts the tabs. The arrow keys scroll anyway.
    "& .MuiTabs-scrollButtons": {"display": "none"},
    "& .MuiTab-root": {
        "textTransform": "none",
        "fontSize": "0.94rem",
        "minWidth": 0,
        "minHeight": "30px",
        "marginTop": "0.8rem",
        "padding": "4px var(--side)",
        "letterSpacing": 0,
        "overflow": "visible",
        "--side": "0.75rem",
        "@media (max-width: 1200px)": {"fontSize": "13px", "--side": "6px"},
    },
}
_CAPTION_STYLE = {
    "position": "absolute",
    "inset": "-0.7rem auto 6px 0",
    "paddingLeft": "calc(var(--side) - 1px)",
    "borderLeft": "1px solid #8886",
    "fontSize": "0.7rem",
    "fontWeight": 400,
    "whiteSpace": "nowrap",
    "color": "var(--mui-palette-text-secondary)",
    "pointerEvents": "none",
}


def _group_styles() -> dict[str, Any]:
    """Puts each group's caption above its first tab. All tabs stay in one list, one click away."""
    styles: dict[str, Any] = {}
    for caption, views in GROUPS.items():
        before = _NAMES.index(views[0].name)
        styles[f"& .MuiTab-root:nth-of-type({before + 1})"] = {
            "marginLeft": "var(--side)" if before else 0,
            # The empty alternative text keeps the caption out of the tab's name.
            "&::before": {"content": f'"{caption}" / ""', **_CAPTION_STYLE},
        }
    return styles


class Layout:
    """Opens with the view and the theme that the page's address names, and perhaps no tabs."""

    def __init__(self, on_action: Callable[[dict[str, str]], None], address: Address) -> None:
        self.status = Html(on_action, align="center", styles={"min-width": "0"})
        self.body = pn.Column(**_WIDE, styles={"min-width": "0"})
        dark = address.theme == "dark"
        self.dark: Any = ThemeToggle(value=dark, dark_theme=dark, margin=0, align="center")
        self.tabs = pmui.TabMenu(
            items=[view.title for view in VIEWS.values()],
            active=0,
            variant="scrollable",
            sx=_TAB_STYLE | _group_styles(),
            visible=False,
            **_WIDE,
        )
        self.open(address.view or address.only)
        self._only = address.only
        # Without tabs, this leads back from a view that a link has opened.
        self._back = Html(on_action, sizing_mode=None, align="center", visible=False)
        if self._only is not None:
            words = f"Back to {VIEWS[self._only].title}"
            back = tag(
                "button", words, cls="chip badge back", data_action="open", data_view=self._only
            )
            self._back.put(back)
            self.body.styles = self.body.styles | {"--screen": _ONE_VIEW_SCREEN}
        self._above = Html(on_action, styles={"flex": "1 1 300px", "min-width": "0"})
        self._problems = Html(visible=False)
        self._below = Html()

    @property
    def view_name(self) -> str:
        return _NAMES[self.tabs.active or 0]

    def open(self, view_name: str | None) -> None:
        if view_name in VIEWS:
            self.tabs.active = _NAMES.index(view_name)

    def show_tabs(self) -> None:
        self.tabs.visible = self._only is None

    def show_notices(self, alerts: Sequence[Markup], problems: Sequence[Markup]) -> None:
        """Alerts appear at any time, so they take the place of the help text, which moves below.

        Problems follow from what the user did, or from a failed refresh, and may move the view.
        """
        view = VIEWS[self.view_name]
        name = None if self._only is None else tag("b", f"{view.title}. ")
        help_text = tag("p", name, view.help_text, cls="help")
        self._back.visible = self._only not in (None, view.name)
        self._above.put(tag("div", join(alerts) or help_text, cls="alerts"))
        self._below.put(help_text if any(alerts) else "")
        self._problems.put(join(problems))
        self._problems.visible = any(problems)

    def serve(self, document: Document, requester: Any, scenes: Any, *inputs: Any) -> None:
        top = pn.Row(self.status, self._back, self.dark, **_WIDE)
        header = pn.Column(top, self.tabs, requester, **_WIDE, styles=_HEADER_STYLE)
        main = pn.Column(
            scenes,
            row(self._above, *inputs),
            self._problems,
            self.body,
            self._below,
            **_WIDE,
            styles={"min-width": "0", "padding": "10px 16px", "gap": "10px"},
        )
        scenes.param.watch(lambda shown: self._leave_room(_SCENES_REM * shown.new), "visible")
        root = pmui.Column(header, main, **_WIDE, theme_config=_THEME)
        # Material UI writes Panel's sum of all the inputs' widths over any style of ours.
        root.stylesheets = [":host, .column { min-width: 0 !important }"]
        root.server_doc(document, title="mpiscope", location=False)
        document.template = _TEMPLATE
        background = _BACKGROUNDS["dark" if self.dark.value else "light"]
        document.template_variables.update(
            background=background, one_view=self._only is not None, save_script=SAVE_SCRIPT
        )

    def _leave_room(self, rem: float) -> None:
        """Makes the plots and tables that fill the window `rem` lower."""
        self.body.styles = self.body.styles | {"--screen": f"calc(100vh - {rem}rem)"}
