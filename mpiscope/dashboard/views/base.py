"""What a view is. To add one, subclass `View` in a file beside this, and list it in `__init__`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from markupsafe import Markup

from mpiscope.analysis.query.selection import Selection
from mpiscope.control.job import JobControl, Outcome
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import Focus, Pick
from mpiscope.recording.snapshot import Snapshot

Change = Callable[[JobControl], Outcome | None]


class ViewData(Protocol):
    """What a view's `compute` returns, and its `draw` shows."""

    @property
    def gaps(self) -> tuple[str, ...]:
        """Why it is incomplete; the page says so above the view."""


R = TypeVar("R", bound=ViewData)


@dataclass(frozen=True)
class PageActions:
    """What a view may ask of the page. A static view has the defaults, which do nothing."""

    refresh: Callable[[], None] = lambda: None
    filter_span: Callable[[int, int], None] = lambda start_ns, end_ns: None
    # Chooses ranks or lines. None in a static view, which has no server to handle a click.
    pick: Callable[[Pick], None] | None = None
    # A callback for `change` that shows the outcome above the view.
    notify: Callable[[Markup], None] = lambda notice: None
    # Changes the job on another thread, passes what to tell the user to the callback, and draws
    # the view again. None where the page may change nothing.
    change: Callable[[Change, Callable[[Markup], None]], None] | None = None
    # Has the engines' owner tune a cell or, with None, stop. None where there is no such owner.
    tune: Callable[[str | None], None] | None = None

    @property
    def static(self) -> bool:
        return self.pick is None


class View(ABC, Generic[R]):
    """One tab. Each page has its own instance, and all pages share `compute`'s results."""

    # For `Recording.view` and the page's address.
    name: ClassVar[str]
    title: ClassVar[str]
    # One sentence on how to read it.
    help_text: ClassVar[str]
    # Takes its place in a static view and a report, if it asks for what needs a server.
    static_help_text: ClassVar[str | None] = None
    # Whether the filter by region or time applies.
    filtered: ClassVar[bool] = True

    cards: Sequence[Card]

    def __init__(self, page: PageActions) -> None:
        self.page = page
        # What the user has chosen. Its ranks are also those of the selection that is computed.
        self.focus = Focus()

    def settings(self) -> Hashable:
        """The values of the view's own inputs, which `compute` is given."""
        return None

    @staticmethod
    @abstractmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: Any) -> R:
        """Queries the recording. This runs on another thread, and must touch no widget."""

    @abstractmethod
    def draw(self, result: R) -> None:
        """Changes the cards in place. `result` is shared, and must be left as it is."""

    def theme_changed(self, dark: bool) -> None:
        """Recolours what CSS does not reach, such as a plot's marks."""

    def filter_changed(self) -> None:
        """Resets what made sense only under the previous filter, such as a zoom."""
