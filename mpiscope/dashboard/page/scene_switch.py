"""The buttons that switch between the scenes of `mpiscope demo`, above every view."""

from collections.abc import Callable

from mpiscope.dashboard.page.address import Address
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.widgets.components import Html
from mpiscope.dashboard.widgets.inputs import group_button
from mpiscope.dashboard.widgets.markup import muted, tag
from mpiscope.protocol.demo import CurrentScene, SceneRequest
from mpiscope.recording.snapshot import Snapshot


def read_scenes(snapshot: Snapshot) -> tuple[CurrentScene, str] | None:
    """The scene that a running demo shows, and the name of the one that was requested last."""
    if not snapshot.live or (current := CurrentScene.from_info(snapshot.info)) is None:
        return None
    request = SceneRequest.from_info(snapshot.info)
    return current, request.scene if request and request.scene in current.scenes else current.scene


class SceneSwitch:
    """Hidden unless the run is a demo's. A new scene calls `show_region` and `open_view`."""

    def __init__(
        self,
        page: PageActions,
        show_region: Callable[[str], None],
        open_view: Callable[[str], None],
        opened_at: Address,
    ) -> None:
        self._page = page
        self._opened_at = opened_at
        self._show_region = show_region
        self._open_view = open_view
        self._current: CurrentScene | None = None
        self.layout = Html(self._on_button, visible=False)

    @property
    def region(self) -> str | None:
        """That of the scene which the page has followed last."""
        return self._opened_at.scene if self._current is None else self._current.region

    def draw(self, state: tuple[CurrentScene, str] | None) -> None:
        self.layout.visible = state is not None
        if state is None:
            return
        current, requested = state
        buttons = (
            group_button(scene.capitalize(), scene == requested, data_scene=scene)
            for scene in current.scenes
        )
        choice = (
            tag("b", requested.capitalize())
            if self._page.change is None
            else tag("div", *buttons, cls="actions", role="group", aria_label="Scene")
        )
        caption = current.caption if requested == current.scene else muted("Changing the scene…")
        self.layout.put(tag("div", choice, tag("p", caption, role="status"), cls="scenes"))
        # An address from a page names the scene that it had followed. One that was typed has none.
        typed = self.region is None
        is_new, self._current = current.region != self.region, current
        if is_new and not (typed and self._opened_at.show != Address().show):
            self._show_region(current.region)
        if is_new and not (typed and self._opened_at.view):
            self._open_view(current.view)

    def _on_button(self, data: dict[str, str]) -> None:
        scene = data.get("scene", "")
        if self._page.change and self._current and scene in self._current.scenes:
            self._page.change(lambda job: job.request_scene(scene), self._page.notify)
