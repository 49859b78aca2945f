"""A hub is killed, and another carries on with the same recording. Or its owner dies."""

import errno
import random

import pytest

import mpiscope
from mpiscope.collect.hub import journal
from mpiscope.collect.hub.core import HubState
from mpiscope.collect.relay.core import RelayState
from mpiscope.protocol.client_hub import Response, Stop, Sync, Update
from mpiscope.recording import directory, manifest

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")


class Killed(BaseException):
    pass


def finish(run):
    run.request(Stop(20))
    run.wait(3)
    assert run.hub.state is HubState.CLOSED
    return mpiscope.open(run.path)


def kill_within(run, owner, name, after):
    """Kills the hub just before or after it next calls that function."""
    function = getattr(owner, name)

    def die(*arguments):
        if after:
            function(*arguments)
        raise Killed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, die)
        with pytest.raises(Killed):
            run.wait(60)


@pytest.mark.parametrize("most_entries", [3, 20])
def test_wherever_hubs_are_killed_each_call_is_recorded_once(
    start, tmp_path, monkeypatch, most_entries
):
    monkeypatch.setattr(journal.Journal, "is_long", lambda self: self._entries >= most_entries)
    run, made = start(2, path=tmp_path), [0, 0]
    ranks = [run.rank(run.node(prestarted=not number), number) for number in (0, 1)]
    calls = [(manifest, "write"), (journal.Journal, "append"), (journal.Journal, "rewrite")]
    places = [(*call, after) for call in calls for after in (False, True)] * 2
    chance = random.Random(most_entries)
    chance.shuffle(places)
    for turn, place in enumerate(places):
        run.request(Update(sources={f"cell {turn}": ("label", "text")}))
        for number, rank in enumerate(ranks):
            rank.call(count := chance.randint(1, 5))
            rank.note("regions", open=[], ended=["step", turn, 1, 2, 0, 0])
            made[number] += count
        kill_within(run, *place)
        run.replace_hub()
        run.wait(2.5 if turn % 2 else 0)
    recording = finish(run)
    snapshot = recording._snapshot()
    for number, count in enumerate(made):
        assert snapshot.records().filter(rank=number)["seq"].to_list() == list(range(count))
        assert snapshot.table("totals").filter(rank=number)["calls"].sum() == count
        regions = snapshot.table("regions").filter(rank=number)
        assert regions["index"].to_list() == list(range(len(places)))
    assert recording.drops().is_empty()
    assert recording.ranks()["made"].to_list() == made
    assert snapshot.table("sites")["line"].to_list() == [3]
    assert snapshot.table("functions")["function"].is_unique().all()
    listed = {chunk.file for table in snapshot.manifest.tables.values() for chunk in table}
    assert {file.name for file in tmp_path.iterdir()} == {directory.MANIFEST, *listed}


def test_a_successor_has_what_was_acknowledged_to_a_relay_that_has_ended(start, tmp_path):
    run = start(path=tmp_path)
    rank = run.rank(node := run.node(prestarted=False))
    run.wait(0.5)
    rank.call(3)
    rank.end()
    run.request(Update(info={"told": 1}, generation=0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "write", lambda *_: None)
        run.wait(0.5)
    assert node.relay.state is RelayState.ENDED
    run.replace_hub()
    recording = finish(run)
    assert recording.ranks().select("state", "made").rows() == [("finished", 3)]
    assert (run.column("records", "seq"), recording.info()["told"]) == ([0, 1, 2], 1)


def test_a_sync_waits_for_a_relay_that_has_yet_to_call_the_successor(start, tmp_path):
    run = start(path=tmp_path)
    rank = run.rank(node := run.node())
    run.wait(0.5)
    node.link.cut = True
    run.replace_hub()
    rank.call(2)
    responses = run.request(Sync(5))
    run.wait(1)
    assert responses == []
    node.link.cut = False
    run.wait(2)
    assert (responses, run.column("records", "seq")) == ([Response()], [0, 1])


def test_a_recording_that_is_closed_stays_so(start, tmp_path):
    before = finish(run := start(path=tmp_path))._snapshot().manifest
    run.replace_hub()
    assert run.hub is None
    assert mpiscope.open(tmp_path)._snapshot().manifest == before


@pytest.mark.parametrize("refusing", ["the journal", "the recording"])
def test_no_hub_carries_on_if_rows_would_go_missing(start, tmp_path, monkeypatch, refusing):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    rank = (run := start(path=tmp_path)).rank(run.node())
    run.wait(0.5)
    if refusing == "the journal":
        monkeypatch.setattr(journal.pickle, "dump", refuse)
    else:
        monkeypatch.setattr(manifest, "write", refuse)
        monkeypatch.setattr(journal.Journal, "is_long", lambda _: True)
    rank.call()
    run.wait(0.5)
    with pytest.raises(mpiscope.Error, match="no other can carry on"):
        run.replace_hub()


def test_an_entry_that_is_cut_short_is_left_out_and_written_over(tmp_path):
    with open(tmp_path / "a", "w+b") as first, open(tmp_path / "b", "w+b") as second:
        files = [first.fileno(), second.fileno()]
        entries = [journal.Entry(number, 0.0, False, [b"x" * 9]) for number in range(3)]
        for cut in range(1, 40):
            (killed := journal.Journal(files)).rewrite(7, "state")
            for entry in entries[:2]:
                killed.append(entry)
            second.truncate((tmp_path / "b").stat().st_size - cut)
            (successor := journal.Journal(files)).recover()
            successor.append(entries[2])
            assert journal.Journal(files).recover() == (7, "state", entries[::2])


def orphaned(start, path, await_ranks):
    run = start(path=path)
    rank = run.rank(node := run.node())
    rank.call(2)
    run.wait(0.5)
    node.relay.end_with_ranks()
    run.hub.lose_owner(await_ranks, run.now)
    run.wait(7)
    rank.call(3)
    rank.end()
    run.wait(0.5)
    assert (run.hub.state, node.relay.state) == (HubState.CLOSED, RelayState.ENDED)
    return mpiscope.open(path)


def test_without_an_owner_the_recording_goes_on_until_the_ranks_have_ended(start, tmp_path):
    recording = orphaned(start, tmp_path, await_ranks=True)
    assert recording.profile()["calls"].to_list() == [5]
    assert recording.ranks()["state"].to_list() == ["finished"]


def test_the_recording_of_engines_that_outlive_its_owner_says_so(start, tmp_path):
    recording = orphaned(start, tmp_path, await_ranks=False)
    with pytest.warns(mpiscope.IncompleteWarning, match="before the end of rank 0"):
        assert recording.profile()["calls"].to_list() == [2]
    with pytest.warns(mpiscope.IncompleteWarning, match="before the end of rank 0"):
        recording.ranks()
