"""Two components that Panel lacks. Their JavaScript is in `static/`."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import param
from markupsafe import Markup
from panel.custom import JSComponent
from panel.io.state import state

from mpiscope._log import survive
from mpiscope.dashboard import static
from mpiscope.dashboard.widgets.focus import Pick

STYLE = static.read("style.css")


class Html(JSComponent):
    """Markup that is updated in place, so that scrolling, focus and selected text survive.

    A click on an element with `data-action` calls `on_action` with its `data-` attributes. One
    on a rank or line that a `Focus` drew calls `on_pick`.
    """

    markup = param.String("")

    _esm = static.read("html.js")
    _stylesheets = [STYLE]  # noqa: RUF012 (Panel's own declaration)

    def __init__(
        self, on_action: Callable[[dict[str, str]], None] | None = None, **params: Any
    ) -> None:
        params = {"margin": 0, "sizing_mode": "stretch_width", **params}
        super().__init__(**params)  # type: ignore[no-untyped-call]
        self._on_action = on_action
        self.on_pick: Callable[[Pick], None] = lambda pick: None

    def put(self, content: Markup | str) -> None:
        """Plain strings are shown as text; only `Markup` is taken as HTML."""
        # Most markup stays the same from one refresh to the next, and setting a parameter is slow.
        if (markup := str(Markup.escape(content))) != self.markup:
            self.markup = markup

    def _handle_msg(self, data: Any) -> None:
        # Panel may call this without the document's lock, which Bokeh's own models need.
        state.execute(partial(self._dispatch, data), schedule=True)

    def _dispatch(self, data: Any) -> None:
        if "pick" in data:
            with survive("decoding a click", msgspec.DecodeError, level=logging.WARNING):
                self.on_pick(msgspec.json.decode(data["pick"], type=Pick))
        elif self._on_action is not None:
            self._on_action(data)


class RefreshRequester(JSComponent):
    """Has the browser request each refresh, and tell the user when the server is gone or silent.

    It asks again after `answer()` or a long silence, and not while its tab is hidden. So a slow
    browser builds no backlog, and a closed one leaves no timer behind in the server.
    """

    # The query of the page's address.
    query = param.String("")
    # HTML that says where the recording is, for when the page stands still.
    advice = param.String("")
    # No refresh follows. The browser confirms that, which calls `on_closed`.
    closing = param.Boolean(False)
    # The theme to which the notebook around the page was last switched.
    notebook_theme = param.String("")

    _esm = static.read("refresh.js")
    _stylesheets = [STYLE]  # noqa: RUF012 (Panel's own declaration)

    def __init__(self, on_request: Callable[[], None], on_closed: Callable[[], None]) -> None:
        super().__init__(margin=0, sizing_mode="stretch_width")  # type: ignore[no-untyped-call]
        self._on_request, self._on_closed = on_request, on_closed

    def answer(self, live: bool) -> None:
        self._send_msg({"live": live})

    def _handle_msg(self, data: Any) -> None:
        if "closed" in data:
            self._on_closed()
        else:
            self._on_request()
