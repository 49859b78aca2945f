"""What a relay makes of an executor's notes, and which instructions it gives for a command."""

import struct

import pytest

from mpiscope.collect.relay.mpit.link import ExecutorLink
from mpiscope.mpit._abi import MPICH
from mpiscope.protocol import commands
from mpiscope.protocol import executor as notes
from mpiscope.protocol.client_hub import Reply, RunCommand
from mpiscope.protocol.probe_notes import LibraryNote

NONE, LOCAL, COUNTER = MPICH.first_binding, MPICH.first_scope + 2, MPICH.first_class + 6
CHOICES = "Which to use.\nauto  - Decide\nring  - Go round\n"
ENTRIES = [
    notes.Entry("cvar", 0, "MPIR_CVAR_WAY", CHOICES, NONE, LOCAL, 1, ("MPI_INT",), ()),
    notes.Entry("cvar", 2, "MPIR_CVAR_NET", "", NONE, LOCAL, 16, ("MPI_CHAR",), ()),
    notes.Entry("pvar", 0, "sent", "", NONE, COUNTER, 0, ("MPI_UNSIGNED_LONG_LONG",), ()),
    notes.Entry("pvar", 1, "queue", "", NONE + 1, COUNTER, 0, ("MPI_INT",), ()),
]
DONE = notes.ResultNote(1, 0)


def read(link, note):
    return dict(link.read(note, is_first_rank=True))


def value(number, written=False):
    return notes.CvarValuesNote(50, written, [(0, struct.pack("i", number).hex())])


def begin(link, command):
    link.begin(RunCommand(*commands.encode(command), None, 5, id=1), is_engine=False)


def take_unsent(link):
    unsent, link.unsent = link.unsent, b""
    return unsent


def bring_up(link, *environment):
    link.library = LibraryNote("MPICH Version: 5.0.2", "mpich", 2)
    read(link, notes.MonitoringNote(True, list(environment)))
    read(link, notes.CatalogNote(ENTRIES, [], []))
    read(link, value(0))
    return link


@pytest.fixture
def link():
    return bring_up(ExecutorLink(list), "MPICH_NET=ofi")


def test_commands_work_only_while_mpi_is_up():
    link = ExecutorLink(list)
    begin(link, commands.Unsubscribe("event"))
    begin(link, commands.Refresh())
    begin(bring_up(link), commands.CheckCvar("MPIR_CVAR_WAY", 1))
    read(link, notes.MonitoringNote(False, []))
    errors = [reply.error for _, reply in link.replies]
    assert errors == ["MPI is not initialized yet", None, "MPI has been finalized"]


def test_a_choice_is_written_by_its_number_and_recorded_by_its_name(link):
    begin(link, commands.WriteCvar("MPIR_CVAR_WAY", "RING"))
    assert take_unsent(link) == b"!1 write 0 0 x01000000\n"
    assert read(link, value(1, written=True))["cvars"][0]["value"] == "ring"
    read(link, DONE)
    assert link.replies == [(1, Reply("auto"))]
    assert [(row["previous"], row["value"], row["state"]) for row in link.writes] == [
        ("auto", "ring", "written")
    ]


def test_a_value_that_reads_back_differently_is_put_back(link):
    begin(link, commands.WriteCvar("MPIR_CVAR_WAY", "ring"))
    take_unsent(link)
    read(link, value(9, written=True))
    read(link, DONE)
    assert take_unsent(link) == b"!1 write 0 0 x00000000\n"
    read(link, DONE)
    assert link.replies == [
        (1, Reply(error="MPIR_CVAR_WAY read back as '9' after writing 'ring'."))
    ]
    assert link.writes == []


def test_mpichs_strings_are_those_of_the_environment_until_they_are_written(link):
    def text(written):
        note = notes.CvarValuesNote(50, written, [(2, b"ucx".hex())])
        return read(link, note)["cvars"][0]["value"]

    assert [text(False), text(True), text(False)] == ["ofi", "ucx", "ucx"]


@pytest.mark.parametrize(
    ("command", "waits", "refusal"),
    [
        (commands.Watch("queue"), 0, "not known to be safe"),
        (commands.Watch("sent", comm_label="comm 2"), 0, "bound to no communicator"),
        (commands.Watch("sen"), 1, "Did you mean sent"),
        (commands.CheckCvar("MPIR_CVAR_WAY", "tree"), 0, "one of auto, ring"),
        (commands.CheckCvar("MPIR_CVAR_NET", "x" * 16), 0, "at most 15 bytes"),
    ],
)
def test_what_is_refused_never_reaches_the_executor(link, command, waits, refusal):
    begin(link, command)
    read(link, DONE)
    assert link.unsent == b"!1 refresh %d\n" % waits
    assert refusal in link.replies[0][1].error


def test_a_failure_in_the_rank_is_worded(link):
    begin(link, commands.Watch("queue", comm_label="é", comm_keys=["-1", "7"], force=True))
    read(link, DONE)
    assert link.unsent.endswith(b"!1 watch 1 0 xc3a9 18446744073709551615 7\n")
    read(link, notes.ResultNote(1, 65, "pvar_handle_alloc"))
    assert "failed on queue: there are no more handles" in link.replies[0][1].error


def test_samples_of_a_watch_whose_note_was_lost_are_left_out(link):
    sample = notes.PvarValuesNote([(4, 60, [0, 9], struct.pack("QQ", 3, 2**40).hex())])
    assert read(link, sample) == {"pvars": []}
    assert read(link, notes.WatchEndNote(4, 70, 0)) == {}
    read(link, notes.WatchNote(4, 0, 55))
    rows = read(link, sample)["pvars"]
    assert [(row["name"], row["element"], row["value"]) for row in rows] == [
        ("sent", 0, 3),
        ("sent", 9, 2**40),
    ]


def test_names_that_the_launch_could_not_check_are_warned_of():
    link = bring_up(ExecutorLink(list), "MPISCOPE_WATCH=sent:counter,sen", "MPISCOPE_SUBSCRIBE=x")
    assert link.warnings == [
        "--watch: There is no pvar named 'sen'. Did you mean sent?",
        "--subscribe: There is no event named 'x'. This process has none.",
    ]
