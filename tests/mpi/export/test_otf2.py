"""OTF2 archives, checked by otf2-print and read back by the otf2 package."""

import shutil
import subprocess
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

import mpiscope

pytestmark = [pytest.mark.any_mpi, pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")]


@pytest.fixture(scope="module")
def read(export, otf2, missing):
    """`read(recording)` exports it, and gives the archive's `spans` and its other `events`."""
    if not shutil.which("otf2-print"):
        missing("no otf2-print on PATH; on Debian, `apt-get install otf2-tools`")

    def export_and_read(recording):
        path, gaps = export(recording, "otf2")
        anchor = str(path / "traces.otf2")
        printed = subprocess.run(
            ["otf2-print", "-Werror", "-A", anchor], capture_output=True, text=True
        )
        assert (printed.returncode, printed.stderr) == (0, "")
        assert "INVALID" not in printed.stdout
        spans, events, stacks = [], [], defaultdict(list)
        with otf2.reader.open(anchor) as reader:
            for location, event in reader.events:
                stack = stacks[location]
                event.kind, event.process = type(event).__name__, location.group.name
                event.location, event.inside = location.name, [e.region.name for e in stack]
                if event.kind == "Enter":
                    event.values = {a.name: value for a, value in (event.attributes or {}).items()}
                    stack.append(event)
                    spans.append(event)
                elif event.kind == "Leave":
                    assert stack[-1].region is event.region
                    stack.pop().end_ns = event.time
                else:
                    events.append(event)
            comms = {comm.name: comm for comm in reader.definitions.comms}
        assert not any(stacks.values())
        return SimpleNamespace(
            spans=spans, events=events, comms=comms, gaps=gaps, printed=printed.stdout
        )

    return export_and_read


@pytest.fixture(scope="module")
def archive(read, every_operation):
    return read(every_operation)


def process(event, rank):
    return event.communicator.location(rank).group.name


def messages(archive):
    """Source, dest, tag, bytes and both times, paired by their order as other tools do."""
    sends, receives, posted = defaultdict(list), defaultdict(list), {}
    for number, event in enumerate(archive.events):
        if event.kind in ("MpiSend", "MpiIsend"):
            ends = event.process, process(event, event.receiver)
            sends[*ends, event.msg_tag, event.communicator].append(event)
        elif event.kind == "MpiIrecvRequest":
            posted[event.process, event.request_id] = number
        elif event.kind in ("MpiRecv", "MpiIrecv"):
            if event.kind == "MpiIrecv":
                number = posted.pop((event.process, event.request_id))
            ends = process(event, event.sender), event.process
            receives[*ends, event.msg_tag, event.communicator].append((number, event))
    assert (sends.keys(), posted) == (receives.keys(), {})
    found = []
    for channel, sent in sends.items():
        for send, (_, receive) in zip(sent, sorted(receives[channel]), strict=True):
            assert send.msg_length == receive.msg_length
            found.append((*channel[:3], send.msg_length, send.time, receive.time))
    return sorted(found)


def recorded_messages(recording):
    rows = recording.messages().drop_nulls(["sent_ns", "received_ns"])
    rows = rows["source", "dest", "tag", "bytes", "sent_ns", "received_ns"].rows()
    return sorted((f"rank {source}", f"rank {dest}", *rest) for source, dest, *rest in rows)


def collectives(archive, op):
    return [each for each in archive.events if str(getattr(each, "collective_op", "")).endswith(op)]


def test_calls_are_the_recordings(archive, every_operation):
    assert not archive.gaps
    found = []
    for span in archive.spans:
        if str(span.region.paradigm) == "Paradigm.MPI":
            place = span.values.get("SOURCE_CODE_LOCATION")
            facts = span.region.name, span.values.get("repeats", 1), place and place.line_number
            found.append((span.process, span.location, span.time, span.end_ns, *facts))
    columns = "rank", "thread", "start_ns", "end_ns", "function", "repeats", "line"
    rows = every_operation.calls()[columns].rows()
    assert Counter(found) == Counter((f"rank {r}", f"thread {t}", *rest) for r, t, *rest in rows)
    assert {span.inside[-1] for span in archive.spans if span.region.name == "MPI_Barrier"} == {
        "MPI_Comm_free"
    }


def test_messages_pair_as_in_the_recording(archive, every_operation):
    assert messages(archive) == recorded_messages(every_operation)
    assert len(messages(archive)) == 25
    requests = {
        kind: sorted((e.process, e.request_id) for e in archive.events if e.kind == kind)
        for kind in ("MpiIsend", "MpiIsendComplete")
    }
    assert requests["MpiIsend"] == requests["MpiIsendComplete"] != []


def test_collectives_have_their_roots_and_bytes(archive):
    def facts(event):
        size = event.size_sent or -event.size_received
        return event.inside[-1], process(event, event.root), event.process, size

    assert sorted(map(facts, collectives(archive, "BCAST"))) == [
        ("MPI_Bcast", "rank 2", "rank 0", -7),
        ("MPI_Bcast", "rank 2", "rank 0", -3),
        ("MPI_Bcast", "rank 2", "rank 1", -7),
        ("MPI_Bcast", "rank 2", "rank 1", 0),
        ("MPI_Bcast", "rank 2", "rank 2", 3),
        ("MPI_Bcast", "rank 2", "rank 2", 7),
        ("MPI_Wait", "rank 0", "rank 0", 5),
        ("MPI_Wait", "rank 0", "rank 1", -5),
        ("MPI_Wait", "rank 0", "rank 2", -5),
    ]
    reductions = collectives(archive, "ALLREDUCE")
    assert [(each.size_sent, each.size_received) for each in reductions] == [(8, 8)] * 3
    kinds = Counter(event.kind for event in archive.events)
    assert kinds["MpiCollectiveBegin"] == kinds["MpiCollectiveEnd"]
    assert kinds["NonBlockingCollectiveRequest"] == kinds["NonBlockingCollectiveComplete"] == 6


def test_a_communicator_has_its_name_parent_and_order(archive):
    mirror = archive.comms["=mirror é"]
    assert [member.group.name for member in mirror.group.members] == ["rank 2", "rank 1", "rank 0"]
    assert mirror.parent.name == "MPI_COMM_WORLD"


def test_regions_enclose_calls_where_they_can(archive, every_operation):
    regions = [span for span in archive.spans if str(span.region.paradigm) == "Paradigm.USER"]
    rows = every_operation.regions()["rank", "name", "start_ns", "end_ns"].rows()
    assert sorted((r.process, r.region.name, r.time, r.end_ns) for r in regions) == sorted(
        (f"rank {rank}", *rest) for rank, *rest in rows
    )
    assert {(region.region.name, region.location) for region in regions} == {
        *((name, "thread 0") for name in ("ring", '=HYPERLINK("x")', "first")),
        ("second", "thread 0 (2)"),
        ("aside", "regions"),
    }
    starts = [span.inside for span in archive.spans if span.region.name == "MPI_Startall"]
    assert starts == [["ring", '=HYPERLINK("x")']] * 6


def test_a_hung_run_with_losses_says_so(read, format_1):
    archive = read(format_1)
    assert messages(archive) == recorded_messages(format_1) != []
    assert any("lost 5,712 call records" in gap for gap in archive.gaps)
    assert all(f"Incomplete: {gap}" in archive.printed for gap in archive.gaps)
    lost = [span.values["count"] for span in archive.spans if span.region.name == "lost calls"]
    assert sum(lost) == 5712
    [blocked] = (span for span in archive.spans if span.region.name == "MPI_Recv, not yet ended")
    assert (blocked.process, blocked.end_ns) == ("rank 0", format_1.ranks()["seen_ns"][0])
    assert f"Date: {format_1.info()['started'][:4]}" in archive.printed


def test_a_loss_shifts_no_pair_and_generations_stay_apart(read, restarted):
    archive = read(restarted)
    first, second = ("rank 0", "rank 1"), ("rank 0, generation 1", "rank 1, generation 1")
    assert [(message[:2], message[3]) for message in messages(archive)] == [
        *((first, size) for size in (1, 2, 3)),
        *((second, size) for size in (2, 3)),
    ]
    barriers = Counter(event.process for event in collectives(archive, "BARRIER"))
    assert barriers == dict.fromkeys(first, 3) | dict.fromkeys(second, 2)
    assert len([span for span in archive.spans if span.region.name.startswith("MPI_")]) == 22
    assert "no arrow for 1 receive with" in archive.printed
    assert "no collective operation for 1 call " in archive.printed


def test_a_recording_without_ranks_is_refused(read, recording_of):
    with pytest.raises(mpiscope.Error, match="No rank has reported"):
        read(recording_of())
