"""The buttons that save a picture as SVG or PNG. `static/save.js` does the work in the browser."""

import re
from collections.abc import Sequence

from markupsafe import Markup

from mpiscope._wording import capitalized, ranks_text
from mpiscope.dashboard import static
from mpiscope.dashboard.widgets.markup import tag

SAVE_SCRIPT = tag("script", Markup(static.read("to_svg.js") + static.read("save.js")))
# The class of the element that the buttons inside it save.
PICTURE = "picture"


def save_buttons(title: str, note: str) -> Markup:
    """The file is named for `title`, and has `note` below the picture."""
    name = "-".join(re.findall(r"\w+", title.lower()))
    buttons = (
        tag("button", kind, title=f"Save as {kind}", aria_label=f"Save as {kind}",
            data_save=f"{name}.{kind.lower()}")
        for kind in ("SVG", "PNG")
    )  # fmt: skip
    return tag("span", *buttons, cls="save", data_note=note)


def saved_note(limits: Sequence[str], ranks: Sequence[int], gaps: Sequence[str]) -> str:
    """What a saved picture must say for itself, away from its page: its limits, and its gaps."""
    chosen = [*limits, *([f"{ranks_text(ranks)} chosen"] if ranks else [])]
    sentences = [f"{capitalized(', '.join(chosen))}."] if chosen else []
    return " ".join([*sentences, *(["Incomplete:", *dict.fromkeys(gaps)] if gaps else [])])
