"""A program may write to stray addresses. That must cost no more than its own rank's recording."""

import contextlib
import ctypes
import mmap
import os
import random
import signal
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

from mpiscope.collect.clock import Clock, calibrate
from mpiscope.collect.hub.ingest import Ingester
from mpiscope.collect.relay.checkpoint import Checkpoint
from mpiscope.collect.relay.listener import RankProcess
from mpiscope.collect.relay.node_ranks import NodeRanks
from mpiscope.collect.relay.segment import BadSegmentError, Segment
from mpiscope.collect.unpack import join
from mpiscope.probe import layout
from mpiscope.protocol.batch import decode_batch, encode_batch
from mpiscope.protocol.relay_hub import RankAssignment
from mpiscope.recording.writer import Writer

pytestmark = pytest.mark.any_mpi

ROUNDS = int(os.environ.get("MPISCOPE_FUZZ_ROUNDS", "80"))
SEED = int(os.environ.get("MPISCOPE_FUZZ_SEED", "1"))
PAGE = 4096
# Not every build of Python has it in `os`.
memfd_create = ctypes.CDLL(None).memfd_create


@pytest.fixture(scope="module")
def sample(mpi, wait_until):
    """The size and the used pages of a real rank's segment, of which nothing has been read."""
    with mpi.start("nodes/ring.py", ranks=1, env={"MPISCOPE_RING_RECORDS": "64"}) as run:
        run.collector._relay.send_signal(signal.SIGSTOP)
        try:
            wait_until((run.path.parent / "turn").exists, 60)
            family = psutil.Process(run.process.pid).children(recursive=True)
            files = [file for each in family for file in Path(f"/proc/{each.pid}/fd").iterdir()]
            (file,) = (each for each in files if "memfd:mpiscope " in os.path.realpath(each))
            data = file.read_bytes()
        finally:
            run.collector._relay.send_signal(signal.SIGCONT)
            (run.path.parent / "stop").touch()
    pages = {start: data[start : start + PAGE] for start in range(0, len(data), PAGE)}
    return len(data), {start: page for start, page in pages.items() if page != bytes(PAGE)}


def spoil(chance, memory, pages):
    for _ in range(chance.randint(1, 6)):
        notes = chance.random() < 0.3
        start = chance.choice([each for each in pages if notes == is_notes(each)])
        used = np.flatnonzero(np.frombuffer(pages[start], np.uint8))
        place = start + int(chance.choice(used)) + chance.choice([0, 0, 1, 3, 7])
        if notes and (digit := memory.find(b'":1', place, start + PAGE)) > 0:
            # Still JSON, which gets further.
            place, stray = digit + 2, chance.choice([b"9", b"0", b"-9", b"9" * 30, b"[]", b"1e99"])
            end = memory.find(b"\n", place)
            memory[place : end + 1] = (stray + memory[place + 1 : end])[: end - place - 1] + b"}\n"
        else:
            stray = chance.choice([b"\xff" * 8, b"\x7f", bytes(4), chance.randbytes(4)])
            memory[place : place + len(stray)] = stray


def is_notes(offset):
    return layout.NOTES_OFFSET <= offset < layout.PENDING_OFFSET


def add_rank(ranks, sample, change, clock, rank):
    size, pages = sample
    file = memfd_create(b"copy", 0)
    os.ftruncate(file, size)
    with mmap.mmap(file, size) as memory:
        for start, page in pages.items():
            memory[start : start + len(page)] = page
        memory[layout.offset_of("header", "rank")] = rank
        memory[layout.offset_of("header", "start_ticks")] = rank
        change(memory, pages)
    with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(BadSegmentError):
        process = RankProcess(link, os.getpid())
        process.take_memory(Segment(file), Checkpoint(memfd_create(b"checkpoint", 0)))
        ranks.candidates.append(process)
    for claim in ranks.claims():
        ranks.assign(RankAssignment(claim.segment, rank), clock)


def test_the_relay_and_the_hub_go_on_with_the_nodes_other_ranks(sample, tmp_path):
    chance, clock = random.Random(SEED), Clock(calibrate())
    writer = Writer(tmp_path, {}, 10**8)
    ingester, abandoned = Ingester(writer, 2), 0
    for number in range(ROUNDS):
        ranks, node = NodeRanks(), ingester.add_node()
        add_rank(ranks, sample, lambda *_: None, clock, rank=0)
        add_rank(ranks, sample, lambda *where: spoil(chance, *where), clock, rank=1)
        # The second round finds the ranks standing still, and reads more.
        for _ in range(2):
            for out in ranks.read(clock, full=True, loss_stage="ring"):
                ingester.ingest(node, decode_batch(encode_batch(out.finish())))
                abandoned += len(out.batch.warnings)
        sound = join("ranks", [node.latest["ranks"]]).row(0, named=True)
        assert sound["state"] != "unreachable"
        assert sound["kept"] > 0
        for process in ranks.open_processes():
            process.close()
        if number % 50 == 0:
            ingester.publish()
            writer.commit(clock.now_ns())
    writer.close(clock.now_ns())
    assert 0 < abandoned < ROUNDS
