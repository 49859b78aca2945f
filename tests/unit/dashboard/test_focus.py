"""A chosen rank, line or finding in each view, without a browser."""

import re

import pytest

import mpiscope
from mpiscope.analysis import timeline
from mpiscope.analysis.finding import Site
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets.focus import Focus, Pick, format_ranks, parse_ranks
from mpiscope.recording.schema import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")

RANK_1 = Focus((1,), clickable=True)
BARRIER = Site("cell 2", 6)
LAST_STEPS = Selection(start_ns=24_500_000_000, end_ns=25_000_000_000)


def marked(shown):
    chosen = re.findall(r'<button class="pick on"[^>]*>(.*?)</button>', shown.markup)
    return [re.sub("<[^>]*>", "", label) for label in chosen]


@pytest.mark.parametrize(
    ("typed", "ranks", "spelled"),
    [
        ("", (), ""),
        (" 3, 1 1", (1, 3), "1 3"),
        ("6 - 4 0,7", (0, 4, 5, 6, 7), "0 4-7"),
        ("1 to 3", (1, 2, 3), "1-3"),
        ("1..2; 4\u20135", (1, 2, 4, 5), "1-2 4-5"),
        ("Ranks 0, 2 and 4 to 7", (0, 2, 4, 5, 6, 7), "0 2 4-7"),
    ],
)
def test_typed_ranks(typed, ranks, spelled):
    assert parse_ranks(typed, 8) == ranks
    assert format_ranks(ranks) == spelled


@pytest.mark.parametrize(
    ("typed", "error"),
    [
        ("-1", "such as 0 2"),
        ("one", "not “one”"),
        ("1 to", "not “1 to”"),
        ("rank", "not “rank”"),
        ("0-999999999", "no rank 999999999.*0 to 7"),
    ],
)
def test_ranks_that_cannot_be_chosen(typed, error):
    with pytest.raises(mpiscope.Error, match=error):
        parse_ranks(typed, 8)


def test_a_second_pick_clears_its_part_and_leaves_the_rest():
    lines = (Site("a.py", 3),)
    found = Focus().with_pick(Pick("0-1", lines, "Deadlock"), 4)
    assert found == Focus((0, 1), lines, "Deadlock")
    assert found.with_pick(Pick("0-1", lines, "Deadlock"), 4) == Focus()
    assert found.with_pick(Pick("2"), 4) == Focus((2,), lines)
    assert found.with_pick(Pick("0-1"), 4) == Focus((), lines)
    assert found.with_pick(Pick(lines=lines), 4) == Focus((0, 1))


def test_a_rank_limits_the_sums_and_is_marked(released, draw):
    overview = draw(released.path, "overview", focus=RANK_1)
    assert f"{released.profile(ranks=[1])['calls'].sum():,} MPI calls" in overview.text
    assert "720 B sent" in overview.text
    assert "summed over rank 1" in overview.text
    assert marked(overview) == ["1"]

    messages = draw(released.path, "messages", focus=RANK_1)
    assert "Sizes sent by rank 1 80 messages" in messages.text
    assert messages.result.matrix.messages.tolist() == [[0, 80], [80, 0]]
    sites = draw(released.path, "call_sites", focus=RANK_1).result.table
    assert sites.filter(call="MPI_Sendrecv")["calls"].to_list() == [80]
    # Rank 0 came late to this call, and did not wait there itself.
    assert "COMM_WORLD.Dup()" in draw(released.path, "waits", focus=Focus((0,))).text


@pytest.mark.parametrize("name", [name for name in VIEWS if name not in ("timeline", "diagnosis")])
def test_a_view_names_the_chosen_rank(released, draw, name):
    shown = draw(released.path, name, focus=RANK_1).text.lower()
    assert "rank 1" in shown
    assert shown != draw(released.path, name).text.lower()


@pytest.mark.parametrize("name", ["call_sites", "waits"])
def test_a_line_is_marked_or_said_to_be_missing(released, draw, name):
    shown = draw(released.path, name, focus=Focus(lines=(BARRIER, Site("b.py", 1)), clickable=True))
    assert marked(shown) == ["cell 2, line 6"]
    assert "Not here: b.py, line 1." in shown.text


@pytest.mark.parametrize("most_calls", [timeline.MOST_CALLS, 0], ids=["boxes", "columns"])
def test_the_timeline_colours_the_chosen_line_only(released, draw, monkeypatch, most_calls):
    monkeypatch.setattr(timeline, "MOST_CALLS", most_calls)
    shown = draw(released.path, "timeline", LAST_STEPS, Focus(lines=(BARRIER,)))
    assert shown.text.endswith(". collective other lines critical path records dropped")
    shares = shown.result.window.by_family
    assert (shares is None) == (most_calls > 0)
    if shares is not None:
        assert shares[FAMILIES.index("collective")].any()
        assert not shares[FAMILIES.index("send")].any()


def test_a_static_view_says_what_it_is_limited_to_and_offers_no_button(released):
    page = released.view("call_sites", ranks=[1], region="step", end_ns=10**12)._html
    chips = re.findall('<span class="chip accent">(.*?)</span>', page)
    assert chips == ["rank 1", "region step", "until 1000 s"]
    assert "<button" not in page
