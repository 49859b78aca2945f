"""Each status follows from the recording's present state, whatever was last reported."""

import re
from urllib.parse import parse_qs

import polars as pl
import pytest

from mpiscope.analysis.finding import Site
from mpiscope.analysis.query import activity
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.dashboard.page.address import Address, parse_address
from mpiscope.dashboard.page.filter import Filter, FilterValue
from mpiscope.dashboard.page.scene_switch import SceneSwitch
from mpiscope.dashboard.page.status_line import read_status_line
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.views.base import PageActions
from mpiscope.protocol.demo import TEMPORARY_KEY, CurrentScene
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

S = 10**9
OLD, NEW = {"generation": 0, "rank": 0}, {"generation": 1, "rank": 0}
RESTARTED = [
    OLD | {"state": "failed", "seen_ns": 5 * S},
    NEW | {"state": "idle", "seen_ns": 250 * S},
]


@pytest.fixture
def live(tmp_path):
    """`live(table=rows, ...)` commits at 250 s to the recording in `tmp_path`, and reads it."""
    writer = Writer(tmp_path, {"size": 1}, 2**24)

    def commit(info=None, **tables):
        writer.update_info(info or {})
        for name, rows in tables.items():
            give = writer.replace if TABLES[name].latest else writer.append
            give(name, pl.from_dicts(rows, TABLES[name].columns))
        writer.commit(250 * S)
        return Reader(tmp_path).snapshot()

    commit.close = lambda: writer.close(250 * S)
    yield commit
    commit.close()


def test_the_header_names_the_state_of_the_run(live, tmp_path):
    def state(snapshot, static=False):
        drawn = read_status_line(snapshot).draw("", static)
        return re.search(r'"chip state[^>]*>([^<]*)', drawn)[1]

    assert state(live(ranks=RESTARTED)) == "● Live"
    assert state(live(), static=True) == "Snapshot"
    assert state(live({"restarting": True}, ranks=[OLD | {"state": "dead"}])) == "Restarting"
    assert state(live({"restarting": False})) == "Ranks ended"
    live({"restarting": True, "exit_status": 3})
    live.close()
    finished = Reader(tmp_path).snapshot()
    assert state(finished) == state(finished, static=True) == "Finished"
    assert "0 calls  ·  exit status 3" in read_status_line(finished).summary


def test_a_recording_that_stops_before_its_ranks_is_not_called_finished(live, tmp_path):
    live({"owner_died": True}, ranks=[OLD | {"state": "idle", "seen_ns": S}])
    live.close()
    status = read_status_line(Reader(tmp_path).snapshot())
    assert status.state[0] == "Cut off"
    assert "at least 0 calls" in status.summary


def test_a_recording_that_will_be_removed_is_not_offered(live, tmp_path):
    assert str(tmp_path) in read_status_line(live()).advice
    assert str(tmp_path) not in read_status_line(live({TEMPORARY_KEY: True})).advice


def test_a_region_ends_with_its_rank(live, tmp_path, draw):
    opened = [OLD | {"name": "killed", "start_ns": 2 * S}, NEW | {"name": "new", "start_ns": 9 * S}]
    snapshot = live(ranks=RESTARTED, open_regions=[row | {"index": 0} for row in opened])
    text = draw(tmp_path, "overview").text
    assert "new running for 241 s 1 killed unfinished after 3 s" in text
    assert "killed" not in draw(tmp_path, "overview", Selection(start_ns=240 * S)).text
    assert activity.span(snapshot, Selection(region="killed")) == (2 * S, 5 * S + 1)
    assert activity.span(snapshot, Selection(region="new")) == (9 * S, 250 * S)


def test_sessions_and_subscriptions_end_with_their_rank(live, tmp_path, draw):
    live(
        ranks=[OLD | {"state": "dead", "seen_ns": 5 * S}],
        sessions=[OLD | {"session": 0, "start_ns": S}],
        catalog=[{"kind": "event", "name": "arrived", "provider": "recorder"}],
        watches=[OLD | {"kind": "event", "name": "arrived", "active": True}],
    )
    assert "from 1.000 s to 5.000 s not finalized on rank 0" in draw(tmp_path, "sessions").text
    assert draw(tmp_path, "variables").result.events["ranks"].to_list() == [[]]


def test_an_older_recording_does_not_say_whose_session_it_was(live, tmp_path, draw):
    made = {"generation": 0, "comm": 1, "members": [0], "session": 2, "pset": "mpi://SELF"}
    live(communicators=[made])
    assert "session 2 of one of the members pset mpi://SELF" in draw(tmp_path, "sessions").text


def variables(view, snapshot):
    view.draw(view.compute(snapshot, EVERYTHING, view.settings()))
    return "".join(card.body.markup for card in view.cards)


def owners_view():
    return VIEWS["variables"](PageActions(change=lambda change, on_outcome: None))


def test_what_a_removed_tool_added_is_neither_opened_on_nor_offered(live):
    pvars = {"mine": "counter", "mpiscope_mpi_time": "recorder"}
    catalog = [{"kind": "pvar", "name": name, "provider": tool} for name, tool in pvars.items()]
    own = {"provider": "counter", "scope": "local", "category": "counter"}
    catalog += [own | {"kind": "cvar", "name": "step"}, own | {"kind": "event", "name": "passed"}]
    level, layer = {"var_class": "level"}, OLD | {"position": 0, "tool": "recorder"}
    samples = [OLD | level | {"name": "mine", "time_ns": n * S, "value": n} for n in (1, 2)]
    with_tool = live(
        ranks=[OLD | {"state": "idle"}],
        stacks=[layer, layer | {"position": 1, "tool": "counter"}],
        catalog=[row | level for row in catalog],
        watches=[OLD | level | {"kind": "pvar", "name": "mine", "time_ns": 0, "active": True}],
        pvars=samples,
    )
    view = owners_view()
    drawn = variables(view, with_tool)
    assert all(text in drawn for text in ("<code>mine (level)", ">Change<", ">Subscribe<"))
    for each in (view, owners_view()):
        drawn = variables(each, live(stacks=[layer]))
        assert "<code>mpiscope_mpi_time (level)" in drawn
        assert not any(text in drawn for text in (">Change<", ">Subscribe<"))
        assert drawn.count("tool removed") == 2


@pytest.mark.parametrize(
    ("cvar", "engines", "offered"),
    [
        ({"scope": "all_eq"}, True, True),
        ({"scope": "all_eq"}, False, False),
        ({"scope": "local"}, False, True),
        ({"scope": "readonly"}, True, False),
        ({"scope": "local", "datatype": "MPI_CHAR"}, True, False),
    ],
)
def test_a_cvar_that_is_set_at_launch_only_has_no_editor(live, cvar, engines, offered):
    described = {"kind": "cvar", "name": "size", "provider": "MPICH", "category": "all", **cvar}
    sample = OLD | {"time_ns": S, "calls": 0, "mpi_ns": 0, "idle_ns": int(engines)}
    drawn = variables(owners_view(), live(catalog=[described], activity=[sample]))
    assert (">Change<" in drawn, "at launch only" in drawn) == (offered, not offered)


def parsed(query):
    return parse_address({k: [v.encode() for v in vs] for k, vs in parse_qs(query).items()})


@pytest.mark.parametrize(
    "address",
    [
        Address(),
        Address("waits", "dark", FilterValue(Selection(region="a&b=<c> é")), "0 4-7", scene="x"),
        Address(show=FilterValue(Selection(start_ns=1, end_ns=100 * S))),
        Address(show=FilterValue(EVERYTHING, 60 * S), lines=(Site("a:b.py", 7), Site("c", None))),
    ],
)
def test_an_address_holds_all_that_was_chosen(address):
    assert parsed(address.query()) == address


@pytest.mark.parametrize("query", ["", "from=0.000001&to=2", "from=3", "last=60", "region=a"])
def test_the_filter_opens_as_its_address_says(query):
    opened = Filter(lambda: None)
    opened.set_value(parsed(query).show)
    assert Address(show=opened.value).query() == query


def test_what_makes_no_sense_in_an_address_is_left_out():
    assert parsed("view=none&theme=blue&from=nan&to=1e999&last=-1&line=7") == Address()


@pytest.mark.parametrize(
    ("query", "followed"),
    [
        ("", ["take 2", "waits"]),
        ("view=dropped", ["take 2"]),
        ("last=10", ["waits"]),
        ("view=dropped&scene=take+2", []),
        ("view=dropped&region=take+1&scene=take+1", ["take 2", "waits"]),
    ],
)
def test_a_page_that_is_opened_during_a_scene_follows_it(query, followed):
    calls = []
    switch = SceneSwitch(PageActions(), calls.append, calls.append, parsed(query))
    for _ in range(2):
        switch.draw((CurrentScene(("one",), "one", "", "take 2", "waits"), "one"))
    assert calls == followed
