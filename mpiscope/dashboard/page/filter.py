"""The filter by region or span of time, which all views share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.widgets import inputs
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


@dataclass(frozen=True)
class FilterValue:
    """A fixed selection or, if `recent_ns` is given, that much time before the present."""

    fixed: Selection
    recent_ns: int | None = None

    def selection(self, snapshot: Snapshot) -> Selection:
        if self.recent_ns is None:
            return self.fixed
        return Selection(start_ns=max(0, snapshot.now_ns - self.recent_ns))


class Filter:
    """The Show menu, with the From and To fields of a span."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._menu = inputs.Menu("Show", _STANDARD_OPTIONS, self._on_choice, width=170)
        self._start = inputs.seconds("From (s)")
        self._end = inputs.seconds("To (s)")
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
            return FilterValue(Selection(start_ns=self._span_ns[0], end_ns=self._span_ns[1]))
        return FilterValue(Selection(), _RECENT_NS.get(value))

    @property
    def problem(self) -> str | None:
        if self._menu.value == _SPAN and self._span_ns[0] >= self._span_ns[1]:
            return "The span must end after it starts. Until it does, this shows the whole run."
        return None

    def set_span(self, start_ns: int, end_ns: int) -> None:
        self._start.value = max(start_ns, 0) / 1e9
        self._end.value = max(end_ns, 0) / 1e9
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

    @property
    def _span_ns(self) -> tuple[int, int]:
        return round((self._start.value or 0) * 1e9), round((self._end.value or 0) * 1e9)

    def _on_choice(self) -> None:
        is_span = self._menu.value == _SPAN
        self._start.visible = self._end.visible = is_span
        if is_span and not self._end.value:
            self._end.value = round(self._now_ns / 1e9, 1) + 0.1
        self._on_change()
