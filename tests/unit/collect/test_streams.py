"""Relays that write their own chunks, and nodes that are left out of the stream."""

import errno
import random
import threading

import polars as pl
import pytest

import mpiscope
from mpiscope.collect.hub import journal, streams
from mpiscope.collect.hub.core import HubState
from mpiscope.collect.hub.streams import NodeStream
from mpiscope.collect.relay import record_files
from mpiscope.collect.relay.record_files import FileState
from mpiscope.protocol.batch import StreamReport
from mpiscope.protocol.client_hub import Stop
from mpiscope.recording import chunk_files, directory, manifest
from mpiscope.recording.reader import Reader

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")
BUSY, QUIET = 10, 1


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(record_files, "_BUSY_RECORDS", 8)
    monkeypatch.setattr(record_files, "_LEAST_RECORDS", 4)
    # The made-up time does not wait for a thread.
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)


def remote_node(run):
    node = run.node(prestarted=False)
    node.files = node.relay._sender.files
    node.files.state = FileState.UNTRIED
    return node


def work(run, ranks, rounds):
    """A round of so many calls on each rank, for each number."""
    for count in rounds:
        for rank in ranks:
            rank.call(count)
        run.wait(0.375)


def finish(run):
    run.request(Stop(20))
    run.wait(3)
    assert run.hub.state is HubState.CLOSED
    listed = Reader(run.path).snapshot().manifest.tables.values()
    names = {chunk.file for table in listed for chunk in table}
    assert {file.name for file in run.path.iterdir()} == {directory.MANIFEST, *names}
    return mpiscope.open(run.path)


def of_relays(recording):
    return [each for each in recording._snapshot().manifest.tables["records"] if each.is_of_relay]


def assert_whole(recording, rank, made):
    assert recording._snapshot().records().filter(rank=rank)["seq"].to_list() == list(range(made))
    assert recording.profile(ranks=rank)["calls"].sum() == made


def test_records_keep_their_order_and_their_lines_whichever_way_they_come(start, tmp_path):
    run = start(2, path=tmp_path)
    first = run.rank(run.node(), 0)
    first.note("frame", frame=2, file="app.py", line=7, function="main")
    first.note("site", site=2, line=2)
    run.wait(0.5)
    rank = run.rank(remote_node(run), 1)
    rounds = [BUSY] * 6 + [QUIET, BUSY, BUSY, QUIET, QUIET, BUSY]
    work(run, [rank], rounds)
    # The relay's second site is the recording's third, and is defined in a round that is written.
    rank.note("frame", frame=2, file="app.py", line=9, function="main")
    rank.note("site", site=1, line=2)
    work(run, [rank], [BUSY])
    recording = finish(run)
    assert_whole(recording, 1, sum(rounds) + BUSY)
    assert recording.calls()["line"].to_list() == [3] * sum(rounds) + [9] * BUSY
    snapshot = recording._snapshot()
    assert snapshot.manifest.tables["records"][-1].is_of_relay
    assert sum(chunk.rows for chunk in of_relays(recording)) >= 6 * BUSY
    assert snapshot.summary("coverage")["calls"].sum() == sum(rounds) + BUSY


@pytest.mark.parametrize("there", ["no such directory", "another directory", "a full disk"])
def test_records_go_through_the_hub_if_the_relay_cannot_write_them(
    start, tmp_path, monkeypatch, there
):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "recording").mkdir()
    (other := tmp_path / "other").mkdir()
    if there == "a full disk":
        monkeypatch.setattr(chunk_files, "write_records", refuse)
    else:
        monkeypatch.setattr(record_files, "_folder", lambda _: other)
    if there == "another directory":
        (other / directory.LOCK).touch()
    before = list(other.iterdir())
    rank = (run := start(path=path)).rank(node := remote_node(run))
    work(run, [rank], [BUSY] * 8)
    assert_whole(recording := finish(run), 0, 8 * BUSY)
    assert (node.files.state, of_relays(recording)) == (FileState.REFUSED, [])
    assert list(other.iterdir()) == before


class Killed(BaseException):
    pass


def test_wherever_hubs_are_killed_each_written_call_is_recorded_once(start, tmp_path, monkeypatch):
    monkeypatch.setattr(journal.Journal, "is_long", lambda self: self._entries >= 9)
    run = start(2, path=tmp_path)
    ranks = [run.rank(remote_node(run), number) for number in (0, 1)]
    work(run, ranks, [BUSY] * 5)
    calls = [(manifest, "write"), (journal.Journal, "append"), (journal.Journal, "rewrite")]
    places = [(*call, after) for call in calls for after in (False, True)]
    random.Random(0).shuffle(places)
    for owner, name, after in places:

        def die(*arguments, function=getattr(owner, name), after=after):  # noqa: B008
            if after:
                function(*arguments)
            raise Killed

        for rank in ranks:
            rank.call(BUSY)
        with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
            patch.setattr(owner, name, die)
            run.wait(60)
        run.replace_hub()
        run.wait(2.5)
    recording = finish(run)
    assert len(of_relays(recording)) >= 2 * len(places)
    for number in (0, 1):
        assert_whole(recording, number, (5 + len(places)) * BUSY)


def test_a_file_that_a_killed_relay_never_reported_does_not_count(start, tmp_path):
    rank = (run := start(path=tmp_path)).rank(node := remote_node(run))
    work(run, [rank], [BUSY] * 6)
    before = len(list(tmp_path.glob("records-2*")))
    node.link.cut = True
    work(run, [rank], [BUSY])
    assert len(list(tmp_path.glob("records-2*"))) == before + 1
    node.killed = True
    rank.join(remote_node(run))
    run.wait(0.5)
    work(run, [rank], [BUSY] * 6)
    assert_whole(recording := finish(run), 0, 13 * BUSY)
    assert {directory.writer_of(chunk.file) for chunk in of_relays(recording)} == {2, 3}


def test_a_chunk_that_is_not_there_costs_only_its_node(start, tmp_path, monkeypatch, capsys):
    def write_and_lose(path, *arguments, write=chunk_files.write_records):
        (path / (chunk := write(path, *arguments)).file).unlink()
        return chunk

    monkeypatch.setattr(chunk_files, "write_records", write_and_lose)
    run = start(2, path=tmp_path)
    work(run, [run.rank(run.node(), 0), run.rank(remote_node(run), 1)], [BUSY] * 8)
    assert "is not in the recording as it says" in capsys.readouterr().err
    assert run.column("ranks", "state") == ["computing", "unreachable"]
    assert run.column("records", "seq", rank=0) == list(range(8 * BUSY))


def assert_counted(run, made):
    """Rank 1's calls are each in the stream or in `drops`, as of any commit."""
    recording = mpiscope.open(run.path)
    snapshot = recording._snapshot()
    kept = snapshot.records().filter(rank=1)["seq"]
    dropped = recording.drops()["count"].sum()
    assert (kept.n_unique(), len(kept) + dropped) == (len(kept), made)
    counts = recording.ranks().filter(rank=1).select("made", "kept", "dropped", "in_flight")
    assert counts.rows() == [(made, len(kept), dropped, 0)]
    assert recording.profile()["calls"].to_list() == [made, made]
    return dropped


def test_past_the_rate_a_node_is_only_counted_until_the_job_slows_down(start, tmp_path):
    run = start(2, path=tmp_path)
    run.hub._stream_rate = 156
    ranks = [run.rank(node, number) for number, node in enumerate([run.node(), run.node(False)])]
    work(run, ranks, [QUIET] * 4)
    run.wait(0.25)
    assert assert_counted(run, 4 * QUIET) == 0
    work(run, ranks, [BUSY] * 8)
    assert mpiscope.open(tmp_path).drops().select("rank", "stage").rows() == [(1, "rate")]

    run.nodes[1].killed = True
    ranks[1].join(run.node(prestarted=False))
    run.replace_hub()
    run.wait(2.5)
    assert assert_counted(run, 4 * QUIET + 8 * BUSY) >= 5 * BUSY
    work(run, ranks, [QUIET] * 4)
    recording = finish(run)
    assert assert_counted(run, made := 8 * QUIET + 8 * BUSY) == recording.drops()["count"].item()
    assert recording.calls(ranks=0).height == made
    with pytest.warns(mpiscope.IncompleteWarning, match="Rank 1 lost .* only some nodes"):
        assert recording.calls(ranks=1)["seq"][-1] == made - 1
    with pytest.warns(mpiscope.IncompleteWarning, match="only some nodes were streamed"):
        assert recording.scan_calls().select(pl.len()).collect().item() < 2 * made


def chosen(nodes, rates, writes=False):
    for node, rate in zip(nodes, rates, strict=True):
        node.report = StreamReport(rate, wants_to_write=writes)
    streams.choose(reversed(nodes), records_per_s=1232, ranks=4)
    return [node.first_rank for node in nodes if node.most_records != 0]


def test_the_lowest_ranks_that_fit_are_streamed_and_the_choice_is_steady():
    nodes = [NodeStream(2 + rank, first_rank=rank, ranks=1) for rank in range(4)]
    assert chosen(nodes, [250] * 4) == [0, 1, 2, 3]
    assert chosen(nodes, [400, 400, 400, 100]) == [0, 1, 3]
    assert chosen(nodes, [300, 300, 300, 100]) == [0, 1, 3]
    assert chosen(nodes, [5000, 0, 1, 1]) == [0, 1]
    assert chosen(nodes, [1000] * 4, writes=True) == [0, 1, 2, 3]
    assert chosen(nodes, [2500] * 4, writes=True) == [0, 1]
    assert chosen(nodes, [0] * 4) == [0, 1, 2, 3]
    assert [node.most_records for node in nodes] == [None, 1540, 1540, 1540]
