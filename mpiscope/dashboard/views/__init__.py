"""The views, one to a file. `_TABS` lists them in the order of their tabs."""

from typing import Any

from mpiscope.dashboard.views.base import View
from mpiscope.dashboard.views.call_sites import CallSitesView
from mpiscope.dashboard.views.diagnosis import DiagnosisView
from mpiscope.dashboard.views.dropped import DroppedView
from mpiscope.dashboard.views.messages import MessagesView
from mpiscope.dashboard.views.overview import OverviewView
from mpiscope.dashboard.views.sessions import SessionsView
from mpiscope.dashboard.views.timeline import TimelineView
from mpiscope.dashboard.views.tool_stack import ToolStackView
from mpiscope.dashboard.views.variables import VariablesView
from mpiscope.dashboard.views.waits import WaitsView

_TABS: tuple[type[View[Any]], ...] = (
    OverviewView,
    TimelineView,
    MessagesView,
    CallSitesView,
    WaitsView,
    DiagnosisView,
    VariablesView,
    SessionsView,
    ToolStackView,
    DroppedView,
)
VIEWS = {view.name: view for view in _TABS}
