"""The card in which one control variable is written."""

from dataclasses import dataclass

import polars as pl
from markupsafe import Markup

from mpiscope._errors import Error
from mpiscope._wording import ranks_text
from mpiscope.control.job import JobControl
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.widgets import inputs, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import parse_ranks
from mpiscope.dashboard.widgets.markup import muted, notice, tag
from mpiscope.recording import Row

_OUTCOMES = {
    "written": ("Written, and read back.", "good"),
    "pending": ("The write is pending.", "warn"),
    "cancelled": ("The write was cancelled.", "warn"),
    "failed": ("The write failed.", "bad"),
}


@dataclass
class _Attempt:
    """One press of Write."""

    # The time of the cvar's last write before it.
    after_ns: int
    # None until the ranks have answered, and empty if none refused.
    refusal: Markup | None = None


class CvarEditor:
    """Shows what has become of a write from the recording's log, until the fields are changed."""

    def __init__(self, page: PageActions) -> None:
        self._page = page
        self._cvar: Row | None = None
        self._attempt: _Attempt | None = None
        self._times_opened = 0
        self._writes: list[Row] = []
        self._rank_count = 0
        self._choice = inputs.Menu("New value", {}, self._forget_attempt, width=260)
        self._text = inputs.text("New value")
        self._ranks = inputs.text("Ranks, such as 0 2; all if empty")
        for field in (self._text, self._ranks):
            field.param.watch(lambda _: self._forget_attempt(), "value_input")
            field.param.watch(lambda _: self._write(), "enter_pressed")
        write = inputs.button("Write", on_click=lambda _: self._write())
        close = inputs.button("Close", on_click=lambda _: self.close())
        self.card = Card(
            "Write", inputs=[self._choice.layout, self._text, self._ranks, write, close]
        )
        self.card.layout.visible = False

    @property
    def name(self) -> str | None:
        """That of the cvar which it is open for."""
        return None if self._cvar is None else str(self._cvar["name"])

    def open(self, cvar: Row) -> None:
        self._cvar = cvar
        self._times_opened += 1
        current = cvar["values"][0]["value"] if cvar["values"] else ""
        choices = cvar["choices"] or []
        # A mask of several choices, or a number between them, needs free text.
        self._choice.layout.visible = current in choices and cvar["datatype"] != "MPI_UNSIGNED"
        self._text.visible = not self._choice.layout.visible
        self._ranks.visible = cvar["scope"] == "local"
        if self._choice.layout.visible:
            self._choice.set_options({choice: choice for choice in choices})
            self._choice.choose(current)
        self._text.param.update(value=current, value_input=current)
        self._ranks.param.update(value="", value_input="")
        self.card.layout.visible = True
        self._forget_attempt()

    def close(self) -> None:
        self._cvar, self._attempt, self.card.layout.visible = None, None, False

    def draw(self, writes: pl.DataFrame, rank_count: int) -> None:
        """`writes` is the log, with the latest first."""
        self._writes = writes.unique("name", keep="first", maintain_order=True).to_dicts()
        self._rank_count = rank_count
        self._show()

    @property
    def _last_write(self) -> Row | None:
        return next((write for write in self._writes if write["name"] == self.name), None)

    def _forget_attempt(self) -> None:
        self._attempt = None
        self._show()

    def _show(self) -> None:
        if (cvar := self._cvar) is not None:
            together = "All ranks write it together, between cells." * (cvar["scope"] != "local")
            name = tag("code", cvar["name"]), " ", muted(together)
            self.card.show(tag("div", *name, data_reveal=self._times_opened) + self._outcome())

    def _outcome(self) -> Markup:
        attempt, write = self._attempt, self._last_write
        if attempt is None:
            return Markup()
        if attempt.refusal:
            return attempt.refusal
        if attempt.refusal is None or write is None or write["time_ns"] <= attempt.after_ns:
            return notice("Writing…", tone="accent")
        heading, tone = _OUTCOMES[write["state"]]
        where = f" on {ranks_text(write['ranks'])}, at {units.timestamp(write['time_ns'])}. "
        value = tag("code", write["value"] or '""')
        return notice(tag("b", heading), " ", value, where, write["note"], tone=tone)

    def _write(self) -> None:
        if (name := self.name) is None or self._page.change is None:
            return
        value = self._choice.value if self._choice.layout.visible else self._text.value_input
        last = self._last_write
        attempt = self._attempt = _Attempt(-1 if last is None else last["time_ns"])

        def set_cvar(job: JobControl) -> None:
            # Its warnings are in the log too, where they stay up to date.
            job.set_cvar(name, value, ranks)

        try:
            ranks = list(parse_ranks(self._ranks.value_input or "", self._rank_count)) or None
        except Error as error:
            attempt.refusal = notice(str(error), tone="bad")
        else:
            self._page.change(set_cvar, lambda refusal: setattr(attempt, "refusal", refusal))
        self._show()
