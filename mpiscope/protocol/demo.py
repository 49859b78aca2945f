"""The messages between `mpiscope demo` and the dashboard's pages.

Both travel in the recording's info, which every page reads and only the hub writes. So all pages
follow the scene, and a page that has no hub cannot request another.
"""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from mpiscope._log import survive

# True if the recording is removed when the demo ends.
TEMPORARY_KEY = "demo_temporary"
_CURRENT_KEY = "demo_stage"
_REQUEST_KEY = "demo_requested_scene"


class CurrentScene(msgspec.Struct, frozen=True):
    """From the demo: the scene that runs now, its region, and the view that shows it best."""

    # The names of all scenes.
    scenes: tuple[str, ...]
    scene: str
    caption: str
    region: str
    view: str

    def to_info(self) -> dict[str, Any]:
        return {_CURRENT_KEY: msgspec.structs.asdict(self)}

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Self | None:
        if _CURRENT_KEY in info:
            with survive("reading the demo's scene", msgspec.ValidationError):
                return msgspec.convert(info[_CURRENT_KEY], cls)
        return None


class SceneRequest(msgspec.Struct, frozen=True):
    """From a page: the scene whose button was pressed last."""

    scene: str

    def to_info(self) -> dict[str, Any]:
        return {_REQUEST_KEY: self.scene}

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Self | None:
        scene = info.get(_REQUEST_KEY)
        return cls(scene) if isinstance(scene, str) else None
