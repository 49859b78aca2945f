"""The Ranks field, and the page's `Focus`, which all its views share."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from mpiscope._errors import Error
from mpiscope.dashboard.widgets import inputs
from mpiscope.dashboard.widgets.focus import Focus, Pick, format_ranks, parse_ranks


class FocusInput:
    """Updates `focus` from clicks in the views, and from ranks typed into `field`."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.focus = Focus(clickable=True)
        self.rank_count = 0
        # Why the last ranks that were typed or clicked are refused.
        self.problem: str | None = None
        self.field = inputs.text("Ranks", width=110, placeholder="0 2 4-7")
        self.field.param.watch(lambda _: self._on_typed(), "value")
        self._on_change = on_change

    def pick(self, pick: Pick) -> None:
        try:
            self.focus, self.problem = self.focus.with_pick(pick, self.rank_count), None
        except Error as error:
            self.problem = str(error)
        else:
            text = format_ranks(self.focus.ranks)
            self.field.param.update(value=text, value_input=text)
        self._on_change()

    def name_files(self, names: Mapping[str, str]) -> None:
        self.focus = replace(self.focus, file_names=names)

    def _on_typed(self) -> None:
        try:
            ranks, self.problem = parse_ranks(self.field.value, self.rank_count), None
        except Error as error:
            self.problem = str(error)
        else:
            if ranks != self.focus.ranks:
                self.focus = replace(self.focus, ranks=ranks, finding=None)
        self._on_change()
