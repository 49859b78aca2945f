"""Views drawn without a browser, and recordings that need no MPI."""

import html
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mpiscope.analysis.query.names import file_names
from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.recording.reader import Reader
from mpiscope.recording.writer import Writer


@pytest.fixture(scope="session")
def draw():
    """`draw(path, name, selection, focus)` gives the `view`, its `result`, `markup` and `text`."""
    readers = {}

    def drawn(path, name, selection=EVERYTHING, focus=None):
        if path not in readers:
            readers[path] = Reader(path)
        view = VIEWS[name](PageActions())
        snapshot = readers[path].snapshot()
        view.focus = replace(focus or Focus(), file_names=file_names(snapshot))
        selection = replace(selection, ranks=view.focus.ranks or None)
        result = view.compute(snapshot, selection, view.settings())
        view.draw(result)
        cards = (card for card in view.cards if card.layout.visible)
        markup = " ".join(f"{html.escape(card.title)} {card.body.markup}" for card in cards)
        words = html.unescape(re.sub(r"<[^>]*>", " ", markup.replace("</span>,", ","))).split()
        return SimpleNamespace(view=view, result=result, markup=markup, text=" ".join(words))

    return drawn


@pytest.fixture(scope="session")
def released(open_format_1):
    """The real run of tests/fixtures/make_recording.py: 80 steps on two ranks, then a hang."""
    return open_format_1()


@pytest.fixture(scope="session")
def empty(tmp_path_factory):
    """The path of a finished recording in which no rank reported."""
    path = tmp_path_factory.mktemp("empty")
    Writer(path, {}, 2**20).close(0)
    return path
