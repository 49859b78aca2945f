"""What the views show of the released recording, and of an empty one."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

import mpiscope
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.plots import raster
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets import palette
from mpiscope.recording.schema import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")


@pytest.mark.parametrize("name", VIEWS)
def test_every_card_of_an_empty_recording_says_something(empty, name, draw):
    for card in draw(empty, name).view.cards:
        assert not card.layout.visible or re.search(r">[^<]+<", card.body.markup)


@pytest.mark.parametrize("view", VIEWS.values())
def test_one_sentence_says_how_to_read_a_view(view):
    assert view.help_text.endswith(".")
    assert view.help_text.count(".") == 1


def test_overview_has_the_totals_and_the_regions(released, draw):
    shown = draw(released.path, "overview").text
    assert f"{released.profile()['calls'].sum():,} MPI calls" in shown
    assert "1.33 KiB sent" in shown
    assert " step 80 " in shown


def test_messages_has_each_pair(released, draw):
    shown = draw(released.path, "messages")
    assert shown.result.matrix.messages.tolist() == [[0, 80], [80, 0]]
    assert shown.result.matrix.bytes.tolist() == [[0, 80 * 8], [80 * 9, 0]]
    assert "160 messages, 1.33 KiB in all" in shown.text


def test_call_sites_follow_the_filter(released, draw):
    assert "request.Test()" in draw(released.path, "call_sites").text
    shown = draw(released.path, "call_sites", Selection(region="step"))
    assert "request.Test()" not in shown.text
    site = shown.result.table.row(0, named=True)
    assert (site["call"], site["calls"], site["ranks"]) == ("MPI_Sendrecv", 160, 2)
    assert site["least_ns"] + site["most_ns"] == site["total_ns"]


def test_a_column_is_as_high_as_its_share():
    shares = np.array([[[0.5, 0, 1e-6, 2]], [[0.25, 0, 0, 2]]])
    colors = np.array(raster.COLORS)[raster.paint(shares)]
    send, receive = (palette.FAMILY_COLORS[family] for family in FAMILIES[:2])
    assert (colors == f"{send}ff").sum(axis=0).tolist() == [12, 0, 1, 12]
    assert (colors == f"{receive}ff").sum(axis=0).tolist() == [6, 0, 0, 12]

    thin = np.array(raster.COLORS)[raster.paint(shares.repeat(100, axis=1))]
    assert thin[0].tolist() == [f"{send}bf", "#00000000", f"{send}0d", f"{send}ff"]


@pytest.fixture(scope="module")
def static_views(released):
    return {name: released.view(name)._html for name in VIEWS}


def test_loss_is_counted_shaded_and_marked(released, draw, static_views):
    lost = released.drops().filter(name="calls")["count"].sum()
    assert lost == 5712
    assert "5,712 dropped" in draw(released.path, "dropped").text
    assert draw(released.path, "timeline").result.window.holes["count"].sum() == lost
    assert "5,712 calls dropped" in static_views["timeline"]
    assert "<b>Incomplete. </b>Ranks 0 and 1 lost 5,712 call records" in static_views["timeline"]
    # Totals lose nothing.
    assert "call records" not in static_views["call_sites"]


@pytest.mark.parametrize("name", VIEWS)
def test_a_static_view_links_to_nothing(static_views, name):
    attributes = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda _, pairs: attributes.update(dict(pairs))
    parser.feed(static_views[name])
    assert attributes & {"class", "src", "href"} == {"class"}


def test_an_unknown_view_lists_the_known_ones(released):
    with pytest.raises(mpiscope.Error, match=r"no view named 'matrix'.*overview, diagnosis"):
        released.view("matrix")


@pytest.mark.parametrize("name", VIEWS)
def test_a_static_view_asks_for_nothing_that_needs_a_server(static_views, name):
    body = re.sub(r"(?s)<(script|style).*?</\1>", "", static_views[name])
    assert not re.search(r"\b(click|choose one|search for|Zoom in|Filter to|start_ns)\b", body)
