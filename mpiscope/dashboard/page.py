"""One browser tab: the header, the filter, and whichever view is open."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine, Mapping, Sequence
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
from mpiscope.analysis.wording import ranks_text
from mpiscope.dashboard import palette
from mpiscope.dashboard.banner import banner
from mpiscope.dashboard.components import STATIC, Html, Pulse
from mpiscope.dashboard.feed import Feed
from mpiscope.dashboard.filter import Choice, Filter
from mpiscope.dashboard.markup import folded, incomplete, join, notice, tag
from mpiscope.dashboard.scenes import SceneSwitch, read_stage
from mpiscope.dashboard.status import Status, status
from mpiscope.dashboard.view import Host, Result, View, row
from mpiscope.dashboard.views import VIEWS
from mpiscope.recording.reader import Snapshot

if TYPE_CHECKING:
    from mpiscope.collect.control import Control

_TEMPLATE: jinja2.Template = get_env().from_string(
    (STATIC / "page.html").read_text(encoding="utf-8")
)
_BACKGROUNDS = {"light": "#f4f5f8", "dark": "#101318"}
_THEME = {
    "light": {
        "palette": {
            "primary": {"main": "#5646c0"},
            "background": {"default": _BACKGROUNDS["light"], "paper": "#ffffff"},
        }
    },
    "dark": {
        "palette": {
            "primary": {"main": "#b0a6f5"},
            "background": {"default": _BACKGROUNDS["dark"], "paper": "#1a1e26"},
        }
    },
}
_TAB_STYLE = {
    "minHeight": "38px",
    "& .MuiTab-root": {
        "textTransform": "none",
        "fontSize": "15px",
        "minWidth": 0,
        "minHeight": "38px",
        "padding": "6px 13px",
        "letterSpacing": 0,
        "@media (max-width: 1100px)": {"fontSize": "14px", "padding": "6px 9px"},
    },
}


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
        self._host = Host(
            self._refresh,
            lambda start_ns, end_ns: self._filter.set_span(start_ns, end_ns),
            served=True,
            command=None if control is None else self._command,
            steer=None if control is None else self._steer,
        )
        self._views: dict[str, tuple[View[Any], pn.Row]] = {}
        self._drawn: Result | None = None
        self._refusal: Markup | None = None
        self._ready = self._busy = self._again = self._asked = False
        self._live = True
        self._tasks: set[asyncio.Task[None]] = set()

        self._status = Html(self._act, align="center", styles={"min-width": "0"})
        self._reading = Html(align="center", styles={"flex": "1 1 300px"})
        self._banner = Html(self._act, visible=False)
        self._notices = Html(visible=False)
        self._filter = Filter(self._refilter)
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
            sx=_TAB_STYLE,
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
            row(self._reading, self._filter.layout, **{"min-height": "40px"}),
            self._notices,
            self._body,
            margin=0,
            sizing_mode="stretch_width",
            styles={"min-width": "0", "padding": "12px 16px", "gap": "10px"},
        )
        self._open()
        root = pmui.Column(header, main, margin=0, sizing_mode="stretch_width", theme_config=_THEME)
        # Material UI writes Panel's sum of all the controls' widths over any style of ours.
        root.stylesheets = [":host, .column { min-width: 0 !important }"]
        root.server_doc(self._document, title="mpiscope", location=False)
        self._document.template = _TEMPLATE
        pn.state.onload(self._loaded)
        theme = "dark" if self._dark.value else "light"
        self._document.template_variables["background"] = _BACKGROUNDS[theme]

    @property
    def _view(self) -> View[Any]:
        return self._views[list(VIEWS)[self._tabs.active or 0]][0]

    def _open(self) -> None:
        name = list(VIEWS)[self._tabs.active or 0]
        # A view is built on its first visit and then only hidden, so it keeps its zoom and text.
        if name not in self._views:
            view = VIEWS[name](self._host)
            view.theme_changed(self._dark.value)
            cards = row(*(card.layout() for card in view.cards), gap="12px")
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
        self._asked = True
        self._refresh()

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
        view = self._view
        top: Status | None = None
        hang = Markup()
        outcome: Result | Exception
        try:
            choice = self._filter.choice if view.filtered else Choice(Selection())
            settings = view.settings()

            def answer(snapshot: Snapshot) -> Any:
                return self._feed.once(view.compute, snapshot, choice.selection(snapshot), settings)

            top = await self._feed.run(partial(self._feed.once, status))
            restarts = self._restart is not None
            hang = await self._feed.run(lambda now: self._feed.once(banner, now, restarts))
            stage = await self._feed.run(read_stage)
            self._later(partial(self._scenes.draw, stage))
            outcome = await self._feed.run(answer)
        except Exception as error:
            outcome = error
        self._later(partial(self._show, view, top, hang, outcome))

    def _show(
        self, view: View[Any], top: Status | None, hang: Markup, outcome: Result | Exception
    ) -> None:
        self._banner.put(hang)
        self._banner.visible = bool(hang)
        notices: list[Markup | None] = [self._refusal]
        try:
            if top is not None:
                self._live = top.live
                self._status.put(top.markup)
                self._filter.update(top.regions, top.now_ns)
            if isinstance(outcome, Exception):
                raise outcome
            if outcome is not self._drawn:
                view.draw(outcome)
                self._drawn = outcome
            if view.filtered and self._filter.problem:
                notices.append(notice(self._filter.problem))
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

    def _command(self, name: str, args: Mapping[str, Any], ranks: Sequence[int] | None) -> None:
        self._start(self._send(name, dict(args), ranks))

    async def _send(self, name: str, args: dict[str, Any], ranks: Sequence[int] | None) -> None:
        assert self._control is not None
        failed: dict[str, list[int]] = {}
        try:
            replies = await asyncio.to_thread(self._control.command, name, args, ranks)
        except Exception as error:
            self._refusal = notice(f"The change was not sent: {error}", kind="bad")
        else:
            for rank, reply in replies.items():
                if reply.error is not None:
                    failed.setdefault(reply.error, []).append(rank)
            self._refusal = join(
                notice(f"Not done on {ranks_text(where)}: {why}", kind="bad")
                for why, where in failed.items()
            )
        self._refresh()

    def _steer(self, change: Callable[[Steering], Outcome], tell: Callable[[Markup], None]) -> None:
        async def make() -> None:
            assert self._control is not None
            try:
                snapshot = await self._feed.run(lambda now: now)
                outcome = await asyncio.to_thread(change, Steering(self._control, lambda: snapshot))
                told = join(notice(note) for note in outcome.notes)
                if outcome.state == "written":
                    told = notice("Written, and read back.", kind="good") + told
            except Exception as error:
                told = notice(str(error), kind="bad")
            self._later(partial(tell, told))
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
