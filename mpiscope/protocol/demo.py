"""What `mpiscope demo` and its pages tell each other. This module imports no Panel."""

from dataclasses import dataclass

# Keys of the recording's info.
STAGE_KEY = "demo_stage"
REQUESTED_SCENE_KEY = "demo_requested_scene"


@dataclass(frozen=True)
class Stage:
    """The scene that runs now, in its own region, and the view that shows it best."""

    scenes: tuple[str, ...]
    scene: str
    caption: str
    region: str
    view: str
