"""What every page without a server has: its scripts, and the frame that holds it in a notebook."""

from markupsafe import Markup

from mpiscope.dashboard import static
from mpiscope.dashboard.widgets.markup import tag
from mpiscope.dashboard.widgets.saving import SAVE_SCRIPT

_THEME = static.read("notebook_theme.js") + static.read("theme.js")
HEAD_SCRIPTS = tag("script", Markup(_THEME)) + SAVE_SCRIPT
# A frame that has loaded hides the line above it, and follows the height of its content.
_ON_LOAD = (
    "this.previousSibling.hidden = true;"
    "new ResizeObserver(([{target}]) => {"
    "if (target.offsetHeight) this.style.height = target.offsetHeight + 'px'"
    "}).observe(this.contentDocument.body)"
)


def framed(page: str, label: str) -> Markup:
    """A whole page as the output of a cell."""
    style = "width:100%;height:700px;border:0"
    frame = tag("iframe", srcdoc=page, title=label, style=style, onload=_ON_LOAD)
    # The line is all that is left where a notebook is not trusted, since frames are then removed.
    line = f"Loading {label}… If this line stays, trust this notebook: jupyter trust FILE"
    return tag("div", tag("p", line, role="status"), frame)
