"""The look of Material UI's inputs, to match `static/style.css`."""

from typing import Any

from mpiscope.dashboard.widgets import palette

BACKGROUNDS = {"light": "#f4f5f8", "dark": "#101318"}

_FOCUS_RING = {"outline": f"2px solid {palette.MPI}", "outlineOffset": "-2px"}
THEME: dict[str, Any] = {
    name: {
        "palette": {
            "primary": {"main": main},
            "background": {
                "default": BACKGROUNDS[name],
                "paper": palette.PAPER_COLORS[name == "dark"],
            },
        },
        "components": {
            "MuiButtonBase": {"styleOverrides": {"root": {"&.Mui-focusVisible": _FOCUS_RING}}}
        },
    }
    for name, main in (("light", "#5646c0"), ("dark", "#b0a6f5"))
}
TAB_STYLE = {
    "minHeight": "38px",
    # They come and go with the width, which shifts the tabs. The arrow keys scroll anyway.
    "& .MuiTabs-scrollButtons": {"display": "none"},
    "& .MuiTab-root": {
        "textTransform": "none",
        "fontSize": "0.94rem",
        "minWidth": 0,
        "minHeight": "38px",
        "padding": "6px 0.9em",
        "letterSpacing": 0,
        "@media (max-width: 1100px)": {"fontSize": "14px", "padding": "6px 9px"},
    },
}
