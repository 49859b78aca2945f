"""A Python stack or traceback, with the frames that are not the user's folded away."""

import itertools
import re

from markupsafe import Markup

from mpiscope._wording import frames_text
from mpiscope.dashboard.widgets.markup import folded, tag

# A frame with its code, as Python or the agent prints it, or else any one line.
_PART = re.compile(
    r'  (?:File ")?(?P<file>[^\s|].*?)"?, line \w+, in (?P<function>.+)\n?(?:    .*\n?)*|.+\n?|\n'
)
_PACKAGE = re.compile(
    r"(?:.*/(?:site-packages|dist-packages|lib(?:64)?/python3\.\w+)/|<frozen )(\w+)"
)


def draw(text: str) -> Markup:
    runs = itertools.groupby(_PART.finditer(text), lambda part: _package(part) is None)
    parts = (_text(list(run)) if own else _fold(list(run)) for own, run in runs)
    return tag("pre", *parts, cls="frames")


def _package(part: re.Match[str]) -> str | None:
    """The installed or standard package that a frame is in."""
    found = _PACKAGE.match(part["file"] or "")
    return found[1] if found else None


def _text(parts: list[re.Match[str]]) -> str:
    return "".join(part[0] for part in parts)


def _fold(frames: list[re.Match[str]]) -> Markup:
    packages = filter(None, map(_package, frames))
    return folded(frames_text(len(frames), packages, frames[-1]["function"]), _text(frames))
