"""One view of the running dashboard, for a notebook's cell."""

from collections.abc import Callable
from dataclasses import replace

from mpiscope._errors import Error
from mpiscope.analysis.query.selection import BoundSelection, Selection
from mpiscope.dashboard.page.address import Address
from mpiscope.dashboard.page.filter import FilterValue
from mpiscope.dashboard.views import find_view
from mpiscope.dashboard.widgets.focus import format_ranks, of_all_ranks
from mpiscope.recording.snapshot import Snapshot


class LiveView:
    """A view that follows the run. `frame` gives the dashboard's HTML for a query and a title."""

    def __init__(
        self,
        snapshot: Snapshot,
        name: str,
        selection: Selection,
        frame: Callable[[str, str], str],
    ) -> None:
        view = find_view(name)
        self._title, self._frame = view.title, frame
        show, ranks = _filter_value(snapshot, selection), format_ranks(selection.ranks or ())
        self._query = Address(show=show, ranks=ranks, only=view.name).query()

    def _repr_html_(self) -> str:
        return self._frame(self._query, f"{self._title} view")

    def __repr__(self) -> str:
        return f"<mpiscope live view: {self._title}>"


def _filter_value(snapshot: Snapshot, selection: Selection) -> FilterValue:
    """The selection as a choice in the Show menu, which offers a region or a span."""
    selected = BoundSelection(snapshot, selection)
    if selection.region is not None and selection.by_time:
        raise Error(
            "A live view shows all runs of a region, or a span of time. Give the region's name "
            "alone, or start_ns and end_ns alone, or leave out live=True."
        )
    if not selection.by_time:
        return FilterValue(of_all_ranks(selection))
    start_ns = max(selected.start_ns, 0)
    if selected.end_ns <= start_ns:
        raise Error(f"The span is empty. Give an end_ns above {start_ns}, not {selected.end_ns}.")
    return FilterValue(replace(selection, ranks=None, start_ns=start_ns))
