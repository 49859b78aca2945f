"""A page's choice of ranks and lines, which all its views share."""

from collections.abc import Callable
from dataclasses import replace

from mpiscope._errors import Error
from mpiscope.dashboard.widgets import controls
from mpiscope.dashboard.widgets.focus import Focus, Pick
from mpiscope.dashboard.widgets.rank_text import parse_ranks, spell_ranks


class Chooser:
    """Takes clicks from the views, and ranks typed into `field`."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.focus = Focus(offers=True)
        self.rank_count = 0
        # Why what was typed could not be chosen.
        self.problem: str | None = None
        self.field = controls.search("Ranks", width=110, placeholder="0 2 4-7")
        self.field.param.watch(lambda _: self._typed(), "value")
        self._on_change = on_change

    def pick(self, pick: Pick) -> None:
        try:
            self.focus, self.problem = self.focus.after(pick, self.rank_count), None
        except Error as error:
            self.problem = str(error)
        else:
            spelled = spell_ranks(self.focus.ranks)
            self.field.param.update(value=spelled, value_input=spelled)
        self._on_change()

    def _typed(self) -> None:
        try:
            ranks, self.problem = parse_ranks(self.field.value, self.rank_count), None
        except Error as error:
            self.problem = str(error)
        else:
            if ranks != self.focus.ranks:
                self.focus = replace(self.focus, ranks=ranks, finding=None)
        self._on_change()
