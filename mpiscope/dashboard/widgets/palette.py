"""Colours that mean the same in every view, on light and on dark."""

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
FAMILY_COLORS = {
    "send": "#0072b2",
    "receive": "#56b4e9",
    "completion": "#e69f00",
    "collective": "#009e73",
    "one_sided": "#cc79a7",
    "io": "#f0e442",
    "communicator": "#d55e00",
    "other": "#8c8c8c",
}

# MPI of any family; the program's own work; an engine between cells.
MPI = "#7b6cdb"
COMPUTE = "#94a3b8"
IDLE = "#94a3b833"
# The part of the time in MPI that is spent waiting for another rank.
WAITING = "#e69f00"
# Where a rank takes more time than the others, and less.
MORE, LESS = "#d55e00", "#56b4e9"
PATH = "#e0218a"
# Always hatched or worded too, so that it never rests on colour alone.
LOSS = "#e5484d"
# For marks that are drawn on both themes' backgrounds.
NEUTRAL = "#7d8590"
# Behind the marks of a lane or a cell.
TRACK = "#8888881a"
# Around what the user has chosen, and for calls from the other lines.
CHOSEN = "#a78bfa"
OTHER_LINES = "#94a3b84d"
# By whether the theme is dark.
PAPER_COLORS = {False: "#ffffff", True: "#1a1e26"}
TEXT_COLORS = {False: "#1c1f26", True: "#e8eaf0"}


def hatched(color: str, degrees: int) -> str:
    """A CSS background, for the key to a hatched mark."""
    return f"repeating-linear-gradient({degrees}deg, {color} 0 2px, transparent 2px 4px)"


def family_color(family: str | None) -> str:
    return FAMILY_COLORS.get(family or "", FAMILY_COLORS["other"])
