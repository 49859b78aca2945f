"""One browser tab: the header, the filter, and whichever view is open."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jinja2
import panel as pn
import panel_material_ui as pmui
from bokeh.core.templates import get_env
from bokeh.document import Document
from markupsafe import Markup
from panel.io.state import set_curdoc
from panel_material_ui.template.base import ThemeToggle

from mpiscope._steering import Outcome, Steering
from mpiscope.analysis.selection import Selection
from mpiscope.dashboard import orders, palette, theme
from mpiscope.dashboard.banner import banner
from mpiscope.dashboard.chooser import Chooser
from mpiscope.dashboard.components import STATIC, Html, Pulse
from mpiscope.dashboard.feed import Feed
from mpiscope.dashboard.filter import Choice, Filter
from mpiscope.dashboard.focus import Focus
from mpiscope.dashboard.markup import folded, incomplete, join, notice, tag
from mpiscope.dashboard.scenes import SceneSwitch, read_stage
from mpiscope.dashboard.stage import Stage
from mpiscope.dashboard.status import Status, status
from mpiscope.dashboard.view import Host, Result, View, row
from mpiscope.dashboard.views import VIEWS
from mpiscope.recording.reader import Snapshot

if TYPE_CHECKING:
    from mpiscope.collect.control import Control

_TEMPLATE: jinja2.Template = get_env().from_string(
    (STATIC / "page.html").read_text(encoding="utf-8")
)


@dataclass(frozen=True)
class _Top:
    """What stands above every view."""

    status: Status
    hang: Markup
    stage: tuple[Stage, str] | None


class Page:
    """Refreshes when its browser asks or a control changes, and one refresh at a time."""

    def __init__(
        self, feed: Feed, control: "Control | None", restart: Callable[[int], None] | None = None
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
            command=None if control is None else self._command,
            steer=None if control is None else self._steer,
        )
        self._views: dict[str, tuple[View[Any], pn.Row]] = {}
        self._drawn: tuple[Result, Focus] | None = None
        self._refusal: Markup | None = None
        self._ready = self._busy = self._again = self._asked = False
        self._live = True
        self._tasks: set[asyncio.Task[None]] = set()

        self._status = Html(self._act, align="center", styles={"min-width": "0"})
        self._status.on_pick = self._chooser.pick
        self._reading = Html(align="center", styles={"flex": "1 1 300px"})
        self._banner = Html(self._act, visible=False)
        self._notices = Html(visible=False)
        self._scenes = SceneSwitch(
            control, self._filter.set_region, lambda view: self._act({"view": view})
        )
        self._pulse = Pulse(self._ask)
        self._body = pn.Column(margin=0, sizing_mode="stretch_width", styles={"min-width": "0"})
        dark = _argument("theme") == "dark"
        self._dark: Any = ThemeToggle(value=dark, dark_theme=dark, margin=0, align="center")
        self._dark.param.watch(lambda _: self._retheme(), "value")
        names = list(VIEWS)
        wanted = _argument("view")
        self._tabs = pmui.TabMenu(
            items=[view.title for view in VIEWS.values()],
            active=names.index(wanted) if wanted in names else 0,
            variant="scrollable",
            sizing_mode="stretch_width",
            margin=0,
            sx=theme.TAB_STYLE,
            visible=False,
        )
        self._tabs.param.watch(lambda _: self._open(), "active")

    def serve(self) -> None:
        """Put the page into its session's document."""
        header = pn.Column(
            pn.Row(self._status, self._dark, margin=0, sizing_mode="stretch_width"),
            self._tabs,
            self._pulse,
            margin=0,
            sizing_mode="stretch_width",
            styles={
                "position": "sticky",
                "top": "0",
                "z-index": "100",
                "padding": "4px 16px 0",
                "background": "var(--mui-palette-background-paper)",
                "border-bottom": f"1px solid {palette.IDLE}",
            },
        )
        main = pn.Column(
            self._scenes.layout,
            self._banner,
            row(
                self._reading, self._filter.layout, self._chooser.field, **{"min-height": "2.6rem"}
            ),
            self._notices,
            self._body,
            margin=0,
            sizing_mode="stretch_width",
            styles={"min-width": "0", "padding": "12px 16px", "gap": "10px"},
        )
        self._open()
        root = pmui.Column(
            header, main, margin=0, sizing_mode="stretch_width", theme_config=theme.THEME
        )
        # Material UI writes Panel's sum of all the controls' widths over any style of ours.
        root.stylesheets = [":host, .column { min-width: 0 !important }"]
        root.server_doc(self._document, title="mpiscope", location=False)
        self._document.template = _TEMPLATE
        pn.state.onload(self._loaded)
        background = theme.BACKGROUNDS["dark" if self._dark.value else "light"]
        self._document.template_variables["background"] = background

    @property
    def _view(self) -> View[Any]:
        return self._views[list(VIEWS)[self._tabs.active or 0]][0]

    def _open(self) -> None:
        name = list(VIEWS)[self._tabs.active or 0]
        # A view is built on its first visit and then only hidden, so it keeps its zoom and text.
        if name not in self._views:
            view = VIEWS[name](self._host)
            view.theme_changed(self._dark.value)
            cards = row(*(card.layout(self._chooser.pick) for card in view.cards), gap="12px")
            self._views[name] = (view, cards)
            self._body.append(cards)
        for other, (_, cards) in self._views.items():
            cards.visible = other == name
        self._reading.put(tag("p", self._view.reading, cls="reading"))
        self._filter.layout.visible = self._view.filtered
        self._drawn = self._refusal = None
        self._refresh()

    def _retheme(self) -> None:
        for view, _ in self._views.values():
            view.theme_changed(self._dark.value)

    def _refilter(self) -> None:
        for view, _ in self._views.values():
            view.filter_changed()
        self._refresh()

    def _act(self, data: dict[str, str]) -> None:
        if data.get("view") in VIEWS:
            self._tabs.active = list(VIEWS).index(data["view"])
        if self._restart is not None and data.get("action") == "restart":
            self._restart(int(data["generation"]))

    def _ask(self) -> None:
        async def refresh_on_news() -> None:
            await self._feed.news()
            self._asked = True
            self._refresh()

        self._start(refresh_on_news())

    def _loaded(self) -> None:
        self._ready = self._tabs.visible = True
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
        problems = [self._chooser.problem, self._filter.problem if view.filtered else None]
        notices = [self._refusal, *(notice(problem) for problem in problems if problem)]
        try:
            if top is not None:
                self._show_top(top)
                notices.append(top.status.silence)
            if isinstance(outcome, Exception):
                raise outcome
            if self._drawn is None or outcome is not self._drawn[0] or view.focus != self._drawn[1]:
                view.draw(outcome)
                self._drawn = (outcome, view.focus)
            notices.append(incomplete(outcome.gaps))
        except Exception as error:
            summary = f"This view could not be refreshed, so it may be out of date: {error}"
            notices.append(notice(folded(summary, traceback.format_exc()), kind="bad"))
        self._notices.put(join(notices))
        self._notices.visible = any(notices)
        self._busy = False
        if self._asked:
            self._asked = False
            self._pulse.answer(self._live)
        if self._again:
            self._refresh()

    def _show_top(self, top: _Top) -> None:
        self._live, self._chooser.rank_count = top.status.live, top.status.ranks
        self._status.put(top.status.line(self._chooser.focus.chips()))
        self._filter.update(top.status.regions, top.status.now_ns)
        self._banner.put(top.hang)
        self._banner.visible = bool(top.hang)
        self._scenes.draw(top.stage)

    def _command(self, name: str, args: Mapping[str, Any], ranks: Sequence[int] | None) -> None:
        async def send() -> None:
            assert self._control is not None
            self._refusal = await orders.command(self._control, name, args, ranks)
            self._refresh()

        self._start(send())

    def _steer(self, change: Callable[[Steering], Outcome], tell: Callable[[Markup], None]) -> None:
        async def make() -> None:
            assert self._control is not None
            self._later(partial(tell, await orders.steer(self._control, self._feed, change)))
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


def _argument(name: str) -> str:
    """A parameter of the page's address."""
    values = pn.state.session_args.get(name) or [b""]
    return values[0].decode(errors="replace")
