"""The switch between the scenes of `mpiscope demo`, above every view.

Page and demo talk through the recording's info: the demo keeps a `Stage` there, and a page writes
its wish beside it. So every page follows, and one with no way to the hub can wish for nothing.
"""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from mpiscope.dashboard.widgets.components import Html
from mpiscope.dashboard.widgets.markup import muted, tag
from mpiscope.protocol.demo import REQUESTED_SCENE_KEY, STAGE_KEY, Stage
from mpiscope.recording.snapshot import Snapshot

if TYPE_CHECKING:
    from mpiscope.collect.client.hub_client import HubClient


def read_stage(snapshot: Snapshot) -> tuple[Stage, str] | None:
    """What a running demo shows, and the scene that was asked for last."""
    if not snapshot.live or STAGE_KEY not in snapshot.info:
        return None
    try:
        stage = msgspec.convert(snapshot.info[STAGE_KEY], Stage)
    except msgspec.ValidationError:
        return None
    wish = snapshot.info.get(REQUESTED_SCENE_KEY)
    return stage, wish if wish in stage.scenes else stage.scene


class SceneSwitch:
    """Hidden unless the run is a demo's. A new scene calls `show_region` and `open_view`."""

    def __init__(
        self,
        control: "HubClient | None",
        show_region: Callable[[str], None],
        open_view: Callable[[str], None],
    ) -> None:
        self._control = control
        self._show_region = show_region
        self._open_view = open_view
        self._stage: Stage | None = None
        self.layout = Html(self._press, visible=False)

    def draw(self, state: tuple[Stage, str] | None) -> None:
        self.layout.visible = state is not None
        if state is None:
            return
        stage, wish = state
        buttons = [
            tag(
                "button",
                scene.capitalize(),
                aria_pressed=str(scene == wish).lower(),
                data_action="scene",
                data_scene=scene,
            )
            for scene in stage.scenes
        ]
        choice = (
            tag("b", wish.capitalize())
            if self._control is None
            else tag("div", *buttons, cls="actions", role="group", aria_label="Scene")
        )
        caption = stage.caption if wish == stage.scene else muted("Changing the scene…")
        self.layout.put(tag("div", choice, tag("p", caption, role="status"), cls="scenes"))
        before, self._stage = self._stage, stage
        if stage != before:
            self._show_region(stage.region)
            # A page that has just loaded keeps the view that its address names.
            if before is not None:
                self._open_view(stage.view)

    def _press(self, data: dict[str, str]) -> None:
        scene = data.get("scene")
        if self._control is not None and self._stage is not None and scene in self._stage.scenes:
            info = {REQUESTED_SCENE_KEY: scene}
            asyncio.get_running_loop().run_in_executor(None, self._control.update_info, info)
