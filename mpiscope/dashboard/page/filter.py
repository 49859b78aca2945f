"""The filter by region or span of time, which all views share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from mpiscope._errors import Error
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.widgets import inputs, units
from mpiscope.dashboard.widgets.card import row
from mpiscope.recording.snapshot import Snapshot

_WHOLE = "whole"
_SPAN = "span"
_RECENT_NS = {"last 10": 10 * 10**9, "last 60": 60 * 10**9}
_REGION = "region:"
_STANDARD_OPTIONS = {
    "Whole run": _WHOLE,
    "Last 10 s": "last 10",
    "Last minute": "last 60",
    "A span of time": _SPAN,
}
_TIME = re.compile(r"((?:[0-9]{1,15}\.?[0-9]*|\.[0-9]+)(?:e-?[0-9])?) *([mun]?s)?")
_UNITS_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@dataclass(frozen=True)
class FilterValue:
    """A fixed selection or, if `recent_ns` is given, that much time before the present."""

    fixed: Selection
    recent_ns: int | None = None

    def selection(self, snapshot: Snapshot) -> Selection:
        if self.recent_ns is None:
            return self.fixed
        return Selection(start_ns=max(0, snapshot.now_ns - self.recent_ns))

    def words(self) -> list[str]:
        """A phrase for each limit but the ranks. There is none for the whole run."""
        fixed = self.fixed
        words = [
            None if fixed.region is None else f"region {fixed.region_name}",
            f"run {fixed.region[1]}" if isinstance(fixed.region, tuple) else None,
            None if fixed.start_ns is None else f"from {units.seconds(fixed.start_ns)} s",
            None if fixed.end_ns is None else f"until {units.seconds(fixed.end_ns)} s",
            None if self.recent_ns is None else f"the last {units.seconds(self.recent_ns)} s",
        ]
        return [text for text in words if text is not None]


class Filter:
    """The Show menu, with the From and To fields of a span."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._menu = inputs.Menu("Show", _STANDARD_OPTIONS, self._on_choice, width=170)
        self._start = inputs.seconds("From (s)", "the start")
        self._end = inputs.seconds("To (s)", "the end")
        self._on_change = on_change
        self._now_ns = 0
        self._start.visible = self._end.visible = False
        for field in (self._start, self._end):
            field.param.watch(lambda _: on_change(), "value")
        self.layout = row(
            self._start,
            self._end,
            self._menu.layout,
            flex="0 0 auto",
            width="auto",
            **{"--behind": "var(--mui-palette-background-default)"},
        )
        self.layout.param.update(sizing_mode=None, align="center")

    @property
    def value(self) -> FilterValue:
        value = str(self._menu.value)
        if value.startswith(_REGION):
            return FilterValue(Selection(region=value.removeprefix(_REGION)))
        if value == _SPAN and not self.problem:
            return FilterValue(self._span())
        return FilterValue(Selection(), _RECENT_NS.get(value))

    @property
    def problem(self) -> str | None:
        try:
            if self._menu.value == _SPAN:
                self._span()
        except Error as error:
            return f"{error} Until then, this shows the whole run."
        return None

    def set_value(self, value: FilterValue) -> None:
        if (region := value.fixed.region_name) is not None:
            self.set_region(region)
        elif value.fixed.by_time:
            self.set_span(value.fixed.start_ns or 0, value.fixed.end_ns)
        else:
            recent = (option for option, ns in _RECENT_NS.items() if ns == value.recent_ns)
            self._menu.choose(next(recent, _WHOLE))

    def set_span(self, start_ns: int, end_ns: int | None) -> None:
        _put(self._start, start_ns)
        _put(self._end, end_ns)
        self._menu.choose(_SPAN)

    def set_region(self, name: str) -> None:
        self._menu.set_options({**self._menu.options, f"Region: {name}": _REGION + name})
        self._menu.choose(_REGION + name)

    def update(self, regions: Sequence[str], now_ns: int) -> None:
        """Lists these regions in the menu, and also the chosen one if it is not among them."""
        self._now_ns = now_ns
        options = {f"Region: {name}": _REGION + name for name in regions}
        chosen = str(self._menu.value)
        if chosen.startswith(_REGION):
            options[f"Region: {chosen.removeprefix(_REGION)}"] = chosen
        self._menu.set_options(_STANDARD_OPTIONS | options)

    def _span(self) -> Selection:
        start_ns, end_ns = parse_time(self._start.value) or 0, parse_time(self._end.value)
        if end_ns is not None and start_ns >= end_ns:
            raise Error("The span must end after it starts.")
        return Selection(start_ns=start_ns, end_ns=end_ns)

    def _on_choice(self) -> None:
        is_span = self._menu.value == _SPAN
        self._start.visible = self._end.visible = is_span
        if is_span and not (self._start.value or self._end.value):
            _put(self._start, 0)
            _put(self._end, (self._now_ns // 10**8 + 1) * 10**8)
        self._on_change()


def parse_time(text: str) -> int | None:
    """The nanoseconds of a time in seconds, or in the unit that follows it. None if it is empty."""
    if not text.strip():
        return None
    # Both characters for micro fold to the Greek letter.
    if (time := _TIME.fullmatch(text.strip().casefold().replace("\u03bc", "u"))) is None:
        raise Error(f"Give a time such as 1.5, 20 ms or 350 µs, not “{text}”.")
    return round(Decimal(time[1]) * _UNITS_NS[time[2] or "s"])


def _put(field: Any, time_ns: int | None) -> None:
    text = "" if time_ns is None else units.seconds(max(time_ns, 0))
    field.param.update(value=text, value_input=text)
