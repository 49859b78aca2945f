"""Turns shares of time into the timeline's image. A pixel is an index into `COLORS`."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis.query.activity import Floats
from mpiscope.dashboard.widgets import palette
from mpiscope.recording.schema import FAMILIES

# The part of its lane that a rank's calls fill.
FILL = 0.75
# More lanes are too thin to hold bars.
MOST_LANES_WITH_BARS = 16
# A kind is the index of a family, or one of these: a call from a line that is not chosen, and a
# call whose family is not known.
OTHER_LINES = len(FAMILIES)
ANY_CALL = OTHER_LINES + 1

_PIXELS_PER_LANE = 32
_SHADES = 20
_BLANK = 0
COLORS = [
    "#00000000",
    *(
        f"{color[:7]}{round(int(color[7:] or 'ff', 16) * shade / _SHADES):02x}"
        for color in (*map(palette.family_color, FAMILIES), palette.OTHER_LINES, palette.MPI)
        for shade in range(1, _SHADES + 1)
    ),
]


def shade(kind: pl.Expr, opacity: pl.Expr) -> pl.Expr:
    """The index into `COLORS` of a kind's colour at this opacity."""
    return kind * _SHADES + (opacity * _SHADES).round()


def paint(shares: Floats, first_kind: int = 0) -> NDArray[np.uint8]:
    """An image of shares by (kind, lane, bin). Any time at all leaves a mark."""
    if shares.shape[1] <= MOST_LANES_WITH_BARS:
        return _bars(shares, first_kind)
    total = shares.sum(axis=0)
    strength = np.rint(total * _SHADES).clip(1, _SHADES)
    strongest = (first_kind + shares.argmax(axis=0)) * _SHADES + strength
    return np.where(total > 0, strongest, _BLANK).astype(np.uint8)


def _bars(shares: Floats, first_kind: int) -> NDArray[np.uint8]:
    """Each bin of each lane as a small stacked bar."""
    kinds, lanes, bins = shares.shape
    levels = round(_PIXELS_PER_LANE * FILL)
    margin = (_PIXELS_PER_LANE - levels) // 2
    tops = shares.cumsum(axis=0)
    # Threads can cover a bin more than once.
    total = np.maximum(tops[-1], 1e-12)
    tops *= total.clip(1 / levels, 1) / total
    heights = (np.arange(levels)[::-1] + 0.5) / levels
    pixels = np.full((lanes, _PIXELS_PER_LANE, bins), _BLANK, np.uint8)
    bars = pixels[:, margin : margin + levels]
    for kind in reversed(range(kinds)):
        bars[tops[kind][:, None, :] > heights[:, None]] = (first_kind + kind + 1) * _SHADES
    return pixels.reshape(lanes * _PIXELS_PER_LANE, bins)
