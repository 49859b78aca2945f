"""The views, one to a file. `GROUPS` lists their tabs in order, under each group's caption."""

from typing import Any

from mpiscope._errors import Error
from mpiscope.dashboard.views.base import View
from mpiscope.dashboard.views.call_sites import CallSitesView
from mpiscope.dashboard.views.diagnosis import DiagnosisView
from mpiscope.dashboard.views.dropped import DroppedView
from mpiscope.dashboard.views.flame import FlameView
from mpiscope.dashboard.views.messages import MessagesView
from mpiscope.dashboard.views.overview import OverviewView
from mpiscope.dashboard.views.sessions import SessionsView
from mpiscope.dashboard.views.source import SourceView
from mpiscope.dashboard.views.timeline import TimelineView
from mpiscope.dashboard.views.tool_stack import ToolStackView
from mpiscope.dashboard.views.variables import VariablesView
from mpiscope.dashboard.views.waits import WaitsView

GROUPS: dict[str, tuple[type[View[Any]], ...]] = {
    "Start here": (OverviewView, DiagnosisView),
    "Your code": (SourceView, FlameView, CallSitesView),
    "Between ranks": (TimelineView, WaitsView, MessagesView),
    "MPI library and tools": (VariablesView, SessionsView, ToolStackView, DroppedView),
}
VIEWS = {view.name: view for group in GROUPS.values() for view in group}


def find_view(name: str) -> type[View[Any]]:
    """The view that a user means by `name`."""
    view = VIEWS.get(str(name).lower().replace(" ", "_"))
    if view is None:
        raise Error(f"There is no view named {name!r}. Choose one of: {', '.join(VIEWS)}.")
    return view
