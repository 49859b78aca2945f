"""The views, one to a file, in the order of their tabs."""

from typing import Any

from mpiscope.dashboard.view import View
from mpiscope.dashboard.views.call_sites import CallSites
from mpiscope.dashboard.views.diagnosis import Diagnosis
from mpiscope.dashboard.views.dropped import Dropped
from mpiscope.dashboard.views.messages import Messages
from mpiscope.dashboard.views.overview import Overview
from mpiscope.dashboard.views.sessions import Sessions
from mpiscope.dashboard.views.timeline import Timeline
from mpiscope.dashboard.views.tool_stack import ToolStack
from mpiscope.dashboard.views.variables import Variables
from mpiscope.dashboard.views.waits import Waits

_ORDER: tuple[type[View[Any]], ...] = (
    Overview,
    Timeline,
    Messages,
    CallSites,
    Waits,
    Diagnosis,
    Variables,
    Sessions,
    ToolStack,
    Dropped,
)
VIEWS = {view.name: view for view in _ORDER}
