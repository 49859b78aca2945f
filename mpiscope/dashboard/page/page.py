"""One browser tab: what its reader has chosen, and the refreshes of whichever view is open."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import panel as pn
from bokeh.document import Document
from markupsafe import Markup
from panel.io.state import set_curdoc

from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.page import changes
from mpiscope.dashboard.page.banner import banner
from mpiscope.dashboard.page.chooser import Chooser
from mpiscope.dashboard.page.feed import Feed
from mpiscope.dashboard.page.filter import Choice, Filter
from mpiscope.dashboard.page.layout import Layout
from mpiscope.dashboard.page.scenes import SceneSwitch, read_stage
from mpiscope.dashboard.page.status_line import Status, status
from mpiscope.dashboard.view import Change, Host, Result, View, row
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets.components import Pulse
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import folded, incomplete, notice
from mpiscope.protocol.demo import Stage
from mpiscope.recording.snapshot import Snapshot

if TYPE_CHECKING:
    from mpiscope.collect.client.hub_client import HubClient


@dataclass(frozen=True)
class _Top:
    """What stands above every view."""

    status: Status
    hang: Markup
    stage: tuple[Stage, str] | None


class Page:
    """Refreshes when its browser asks or a control changes, and one refresh at a time."""

    def __init__(
        self, feed: Feed, control: "HubClient | None", restart: Callable[[int], None] | None = None
    ) -> None:
        assert pn.state.curdoc is not None
        self._document: Document = pn.state.curdoc
        self._feed = feed
        self._control = control
        self._restart = restart
        self._filter = Filter(self._refilter)
        self._chooser = Chooser(self._refresh)
        self._host = Host(
            self._refresh,
            self._filter.set_span,
            self._chooser.pick,
            served=True,
            notify=self._notify,
            change=None if control is None else self._change,
        )
        self._views: dict[str, tuple[View[Any], pn.Row]] = {}
        self._drawn: tuple[Result, Focus] | None = None
        self._refusal = Markup()
        self._run_alerts: tuple[Markup, ...] = ()
        self._ready = self._busy = self._again = self._asked = False
        self._live = True
        self._tasks: set[asyncio.Task[None]] = set()

        self._layout = Layout(self._act)
        self._layout.status.on_pick = self._chooser.pick
        # Panel may call a watcher without the document's lock, which Bokeh's own models need.
        self._layout.dark.param.watch(lambda _: self._later(self._retheme), "value")
        self._layout.tabs.param.watch(lambda _: self._open(), "active")
        self._scenes = SceneSwitch(control, self._filter.set_region, self._layout.open)
        self._pulse = Pulse(self._ask)

    def serve(self) -> None:
        """Put the page into its session's document."""
        self._open()
        controls = self._filter.layout, self._chooser.field
        self._layout.serve(self._document, self._pulse, self._scenes.layout, *controls)
        pn.state.onload(self._loaded)

    @property
    def _view(self) -> View[Any]:
        return self._views[self._layout.view_name][0]

    def _open(self) -> None:
        name = self._layout.view_name
        # A view is built on its first visit and then only hidden, so it keeps its zoom and text.
        if name not in self._views:
            view = VIEWS[name](self._host)
            view.theme_changed(self._layout.dark.value)
            cards = row(*(card.layout(self._chooser.pick) for card in view.cards), gap="12px")
            self._views[name] = (view, cards)
            self._layout.body.append(cards)
        for other, (_, cards) in self._views.items():
            cards.visible = other == name
        self._layout.tell(self._run_alerts, ())
        self._filter.layout.visible = self._view.filtered
        self._drawn, self._refusal = None, Markup()
        self._refresh()

    def _retheme(self) -> None:
        for view, _ in self._views.values():
            view.theme_changed(self._layout.dark.value)

    def _refilter(self) -> None:
        for view, _ in self._views.values():
            view.filter_changed()
        self._refresh()

    def _act(self, data: dict[str, str]) -> None:
        self._layout.open(data.get("view"))
        if self._restart is not None and data.get("action") == "restart":
            self._restart(int(data["generation"]))

    def _ask(self) -> None:
        async def refresh_on_news() -> None:
            await self._feed.news()
            self._asked = True
            self._refresh()

        self._start(refresh_on_news())

    def _loaded(self) -> None:
        self._ready = self._layout.tabs.visible = True
        self._refresh()

    def _refresh(self) -> None:
        # Panel discards changes that are made while the browser is still building the page.
        if not self._ready:
            return
        if self._busy:
            self._again = True
        else:
            self._busy = True
            self._start(self._compute())

    async def _compute(self) -> None:
        self._again = False
        view, once = self._view, self._feed.once
        view.focus = focus = self._chooser.focus
        choice = self._filter.choice if view.filtered else Choice(Selection())
        settings = view.settings()

        def answer(now: Snapshot) -> tuple[_Top, Result | Exception]:
            hang = once(banner, now, self._restart is not None)
            top = _Top(once(status, now), hang, read_stage(now))
            selection = replace(choice.selection(now), ranks=focus.ranks or None)
            try:
                return top, once(view.compute, now, selection, settings)
            except Exception as error:
                return top, error

        try:
            self._later(partial(self._show, view, *await self._feed.run(answer)))
        except Exception as error:
            self._later(partial(self._show, view, None, error))

    def _show(self, view: View[Any], top: _Top | None, outcome: Result | Exception) -> None:
        mistakes = [self._chooser.problem, self._filter.problem if view.filtered else None]
        problems = [self._refusal, *(notice(mistake) for mistake in mistakes if mistake)]
        gaps = Markup()
        try:
            if top is not None:
                self._show_top(top)
            if isinstance(outcome, Exception):
                raise outcome
            if self._drawn is None or outcome is not self._drawn[0] or view.focus != self._drawn[1]:
                view.draw(outcome)
                self._drawn = (outcome, view.focus)
            gaps = incomplete(outcome.gaps)
        except Exception as error:
            summary = f"This view could not be refreshed, so it may be out of date: {error}"
            problems.append(notice(folded(summary, traceback.format_exc()), kind="bad"))
        self._busy = False
        self._layout.tell((*self._run_alerts, gaps), problems)
        if self._asked:
            self._asked = False
            self._pulse.answer(self._live)
        if self._again:
            self._refresh()

    def _show_top(self, top: _Top) -> None:
        self._live, self._chooser.rank_count = top.status.live, top.status.ranks
        self._layout.status.put(top.status.line(self._chooser.focus.chips()))
        self._filter.update(top.status.regions, top.status.now_ns)
        self._run_alerts = top.hang, top.status.silence
        self._scenes.draw(top.stage)

    def _notify(self, refusal: Markup) -> None:
        self._refusal = refusal
        self._refresh()

    def _change(self, change: Change, tell: Callable[[Markup], None]) -> None:
        async def make() -> None:
            assert self._control is not None
            self._later(partial(tell, await changes.make(self._control, self._feed, change)))
            self._refresh()

        self._start(make())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _later(self, change: Callable[[], None]) -> None:
        """Run `change` under the document's lock, and send its effects as one message."""

        def apply() -> None:
            with set_curdoc(self._document), pn.io.hold(self._document):
                change()

        if self._document.session_context is not None:
            self._document.add_next_tick_callback(apply)
