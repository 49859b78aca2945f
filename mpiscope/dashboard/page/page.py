"""One browser tab: what its user has chosen, and the refreshes of whichever view is open."""

import asyncio
import contextlib
import enum
import logging
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import panel as pn
from bokeh.document import Document
from markupsafe import Markup
from panel.io.state import set_curdoc

from mpiscope._errors import Error
from mpiscope._log import log
from mpiscope.analysis.query.names import file_names
from mpiscope.analysis.query.selection import Selection
from mpiscope.collect.client.hub_client import HubClient
from mpiscope.control.job import JobControl
from mpiscope.dashboard.page.address import Address, parse_address
from mpiscope.dashboard.page.banner import error_banner, hang_banner
from mpiscope.dashboard.page.cleared_notice import ClearedNotice
from mpiscope.dashboard.page.filter import Filter, FilterValue
from mpiscope.dashboard.page.focus_input import FocusInput
from mpiscope.dashboard.page.layout import Layout
from mpiscope.dashboard.page.scene_switch import SceneSwitch, read_scenes
from mpiscope.dashboard.page.shared_reader import SharedReader
from mpiscope.dashboard.page.status_line import StatusLine, read_status_line
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.views.base import Change, PageActions, View, ViewData
from mpiscope.dashboard.widgets.card import row
from mpiscope.dashboard.widgets.components import RefreshRequester
from mpiscope.dashboard.widgets.focus import Focus, Pick, format_ranks
from mpiscope.dashboard.widgets.markup import folded, incomplete, join, notice
from mpiscope.dashboard.widgets.saving import saved_note
from mpiscope.protocol.demo import CurrentScene
from mpiscope.recording.snapshot import Snapshot

# How long a browser has to confirm its last refresh. One that is asleep gets it when it wakes.
_CONFIRM_S = 2.0


@dataclass(frozen=True)
class _Header:
    """What a page shows above every view."""

    status: StatusLine
    # The banner of a hang, the notice that one has cleared, or else an error's banner.
    hang: Markup
    scenes: tuple[CurrentScene, str] | None
    file_names: dict[str, str]


class _RefreshState(enum.Enum):
    # The browser is still building the page, and Panel would discard any change.
    LOADING = enum.auto()
    IDLE = enum.auto()
    RUNNING = enum.auto()
    # Another refresh was wanted meanwhile, and follows the one that runs.
    RUNNING_STALE = enum.auto()


class Page:
    """Refreshes when its browser asks or an input changes, and one refresh at a time."""

    def __init__(
        self,
        reader: SharedReader,
        hub: HubClient | None,
        restart: Callable[[int], None] | None = None,
        tune: Callable[[str | None], None] | None = None,
    ) -> None:
        assert pn.state.curdoc is not None
        self._document: Document = pn.state.curdoc
        self._reader = reader
        self._hub = hub
        self._restart = restart
        self._opened_at = parse_address(pn.state.session_args)
        self._theme = self._opened_at.theme
        # It is made once the number of ranks is known.
        self._first_pick: Pick | None = None
        if self._opened_at.ranks or self._opened_at.lines:
            self._first_pick = Pick(self._opened_at.ranks, self._opened_at.lines)
        self._cleared = ClearedNotice()
        self._closing = False
        self._last_drawn, self._last_received = asyncio.Event(), asyncio.Event()
        self._filter = Filter(self._on_filter_change)
        self._focus_input = FocusInput(self._refresh)
        self._actions = PageActions(
            self._refresh,
            self._filter.set_span,
            self._pick,
            notify=self._notify,
            change=None if hub is None else self._change,
            tune=tune,
        )
        self._views: dict[str, tuple[View[Any], pn.Row]] = {}
        self._drawn: tuple[ViewData, Focus] | None = None
        self._notice = Markup()
        self._run_alerts: tuple[Markup, ...] = ()
        self._state = _RefreshState.LOADING
        self._browser_waits = False
        self._logged_error = ""
        self._live = True
        self._tasks: set[asyncio.Task[None]] = set()

        self._layout = Layout(self._on_action, self._opened_at)
        self._layout.status.on_pick = self._pick
        # Panel may call a watcher without the document's lock, which Bokeh's own models need.
        self._layout.dark.param.watch(lambda _: self._with_lock(self._on_theme_change), "value")
        self._layout.tabs.param.watch(lambda _: self._open_view(), "active")
        self._scenes = SceneSwitch(
            self._actions, self._filter.set_region, self._layout.open, self._opened_at
        )
        self._requester = RefreshRequester(self._on_refresh_request, self._last_received.set)
        self._requester.param.watch(
            lambda theme: self._layout.dark.param.update(value=theme.new == "dark"),
            "notebook_theme",
        )

    def serve(self) -> None:
        """Puts the page into its session's document."""
        self._filter.set_value(self._opened_at.show)
        self._open_view()
        inputs = self._filter.layout, self._focus_input.field
        self._layout.serve(self._document, self._requester, self._scenes.layout, *inputs)
        pn.state.onload(self._on_load)

    @property
    def is_open(self) -> bool:
        """Whether a browser shows it. A session outlasts its tab for a while."""
        session = getattr(self._document.session_context, "session", None)
        loaded = self._state is not _RefreshState.LOADING
        return loaded and session is not None and session.connection_count > 0

    def withdraw_restart(self) -> None:
        self._restart = None
        self._refresh()

    async def close(self) -> None:
        """Refreshes a last time, in a hidden tab too, and tells the browser that it was that."""
        self._closing = True
        self._refresh()
        await self._last_drawn.wait()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._last_received.wait(), _CONFIRM_S)

    @property
    def _view(self) -> View[Any]:
        return self._views[self._layout.view_name][0]

    def _open_view(self) -> None:
        name = self._layout.view_name
        # A view is built on its first visit and then only hidden, so it keeps its zoom and text.
        if name not in self._views:
            view = VIEWS[name](self._actions)
            view.theme_changed(self._layout.dark.value)
            for card in view.cards:
                card.body.on_pick = self._pick
            cards = row(*(card.layout for card in view.cards), gap="12px")
            self._views[name] = (view, cards)
            self._layout.body.append(cards)
        for other, (_, cards) in self._views.items():
            cards.visible = other == name
        self._layout.show_notices(self._run_alerts, ())
        self._filter.layout.visible = self._view.filtered
        self._drawn, self._notice = None, Markup()
        self._refresh()

    def _pick(self, pick: Pick) -> None:
        self._focus_input.pick(pick)
        self._layout.open(pick.view)

    def _on_theme_change(self) -> None:
        for view, _ in self._views.values():
            view.theme_changed(self._layout.dark.value)
        self._theme = "dark" if self._layout.dark.value else "light"
        self._update_address()

    def _update_address(self) -> None:
        if self._state is _RefreshState.LOADING or self._first_pick is not None:
            return
        focus = self._focus_input.focus
        self._requester.query = Address(
            self._layout.view_name, self._theme, self._filter.value, format_ranks(focus.ranks),
            focus.lines, self._scenes.region, self._opened_at.only,
        ).query()  # fmt: skip

    def _on_filter_change(self) -> None:
        for view, _ in self._views.values():
            view.filter_changed()
        self._refresh()

    def _on_action(self, data: dict[str, str]) -> None:
        self._layout.open(data.get("view"))
        if self._restart is not None and data.get("action") == "restart":
            self._restart(int(data["generation"]))

    def _on_refresh_request(self) -> None:
        async def refresh_in_next_round() -> None:
            await self._reader.next_round()
            self._browser_waits = True
            self._refresh()

        self._start_task(refresh_in_next_round())

    def _on_load(self) -> None:
        self._layout.show_tabs()
        self._state = _RefreshState.IDLE
        self._refresh()

    def _refresh(self) -> None:
        self._update_address()
        if self._state is _RefreshState.IDLE:
            self._state = _RefreshState.RUNNING
            self._start_task(self._compute())
        elif self._state is _RefreshState.RUNNING:
            self._state = _RefreshState.RUNNING_STALE

    async def _compute(self) -> None:
        # The inputs are read only now, so this refresh serves all that were wanted so far.
        self._state = _RefreshState.RUNNING
        view, cached = self._view, self._reader.cached
        view.focus = focus = self._focus_input.focus
        limits = self._filter.value if view.filtered else FilterValue(Selection())
        settings = view.settings()

        def compute(now: Snapshot) -> tuple[_Header, ViewData | Exception]:
            hang = cached(hang_banner, self._restart is not None)
            hang = hang + self._cleared.update(now) or cached(error_banner)
            header = _Header(cached(read_status_line), hang, read_scenes(now), file_names(now))
            selection = replace(limits.selection(now), ranks=focus.ranks or None)
            try:
                return header, cached(view.compute, selection, settings)
            except Exception as error:
                return header, error

        try:
            self._with_lock(partial(self._show, view, limits, *await self._reader.run(compute)))
        except Exception as error:
            self._with_lock(partial(self._show, view, limits, None, error))

    def _show(
        self,
        view: View[Any],
        limits: FilterValue,
        header: _Header | None,
        outcome: ViewData | Exception,
    ) -> None:
        mistakes = [self._focus_input.problem, self._filter.problem if view.filtered else None]
        problems = [self._notice, *(notice(mistake) for mistake in mistakes if mistake)]
        gaps = Markup()
        try:
            if header is not None:
                view.focus = replace(view.focus, file_names=header.file_names)
                self._focus_input.name_files(header.file_names)
                self._show_header(header)
            if isinstance(outcome, Exception):
                raise outcome
            if self._drawn is None or outcome is not self._drawn[0] or view.focus != self._drawn[1]:
                view.draw(outcome)
                self._drawn = (outcome, view.focus)
            gaps = incomplete(outcome.gaps)
            for card in view.cards:
                card.set_note(saved_note(limits.words(), view.focus.ranks, outcome.gaps))
        except Exception as error:
            summary = f"This view could not be refreshed, so it may be out of date: {error}"
            problems.append(notice(folded(summary, traceback.format_exc()), tone="bad"))
            # A fault that stays would be logged at every refresh.
            if summary != self._logged_error:
                log.warning("The view %s could not be refreshed", view.name, exc_info=True)
                self._logged_error = summary
        stale = self._state is _RefreshState.RUNNING_STALE
        self._state = _RefreshState.IDLE
        self._layout.show_notices((*self._run_alerts, gaps), problems)
        if self._browser_waits:
            self._browser_waits = False
            self._requester.answer(self._live)
        if stale:
            self._refresh()
        elif self._closing:
            # Without a header, the recording could not be read.
            advice = "" if header is None else self._requester.advice
            self._requester.param.update(advice=advice, closing=True)
            self._last_drawn.set()

    def _show_header(self, header: _Header) -> None:
        self._live, self._focus_input.rank_count = header.status.live, header.status.ranks
        if (pick := self._first_pick) is not None:
            self._first_pick = None
            self._focus_input.pick(pick)
        self._requester.advice = str(header.status.advice)
        self._layout.status.put(header.status.draw(self._focus_input.focus.chips()))
        self._filter.update(header.status.regions, header.status.now_ns)
        self._run_alerts = header.hang, header.status.no_contact
        self._scenes.draw(header.scenes)
        self._update_address()

    def _notify(self, message: Markup) -> None:
        self._notice = message

    def _change(self, change: Change, on_outcome: Callable[[Markup], None]) -> None:
        def finish(outcome: Markup) -> None:
            on_outcome(outcome)
            self._drawn = None
            self._refresh()

        async def change_and_finish() -> None:
            self._with_lock(partial(finish, await self._apply(change)))

        self._start_task(change_and_finish())

    async def _apply(self, change: Change) -> Markup:
        """Changes the job on another thread, and returns what to tell the user."""
        assert self._hub is not None
        try:
            snapshot = await self._reader.run(lambda now: now)
            outcome = await asyncio.to_thread(change, JobControl(self._hub, lambda: snapshot))
        except Exception as error:
            level = logging.DEBUG if isinstance(error, Error) else logging.WARNING
            log.log(level, "A page's change to the job failed", exc_info=True)
            return notice(str(error), tone="bad")
        return Markup() if outcome is None else join(map(notice, outcome.warnings))

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _with_lock(self, change: Callable[[], None]) -> None:
        """Runs `change` under the document's lock, and sends its effects as one message."""

        def apply() -> None:
            with set_curdoc(self._document), pn.io.hold(self._document):
                change()

        if self._document.session_context is not None:
            self._document.add_next_tick_callback(apply)
