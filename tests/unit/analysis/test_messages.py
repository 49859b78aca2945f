"""`messages()` pairs a batch at a time, and must not depend on where the batches end."""

import polars as pl
import pytest

from mpiscope.analysis.matching import messages
from mpiscope.recording.codes import Flag, Op
from mpiscope.recording.snapshot import Snapshot

from .test_waits import COMPLETES, MS, POSTS, Stream

SEND, RECEIVE = {"op": int(Op.SEND), "peer": 1}, {"op": int(Op.RECEIVE), "peer": 0}


@pytest.fixture(params=[1, 2, 3, 100], autouse=True)
def rows_a_batch(request, monkeypatch):
    whole = Snapshot.record_batches
    monkeypatch.setattr(messages, "_BATCH_ROWS", -100)
    monkeypatch.setattr(
        Snapshot,
        "record_batches",
        lambda *given: pl.concat(whole(*given)).iter_slices(request.param),
    )


def sent_and_received(job):
    with job.snapshot() as snapshot:
        table, gaps = messages.messages(snapshot)
    return table.select("tag", pl.col("sent_ns", "received_ns") // MS).rows(), gaps


def test_later_rows_cancel_a_send_and_number_a_receive():
    job, cancelled = Stream(2), COMPLETES | int(Flag.CANCELLED)
    job.call(1, "Irecv", 0, 1, flags=POSTS, request=1, **RECEIVE)
    job.call(0, "Isend", 1, 2, flags=POSTS, request=1, tag=0, ordinal=1, **SEND)
    job.call(0, "Send", 3, 4, flags=POSTS | COMPLETES, tag=1, ordinal=1, **SEND)
    job.call(1, "Wait", 4, 5, flags=COMPLETES, request=1, tag=1, **RECEIVE)
    job.call(0, "Wait", 5, 6, flags=cancelled, request=1, tag=0, **SEND)
    job.call(1, "Wait", 6, 7, flags=int(Flag.NUMBERS), request=1, ordinal=1, **RECEIVE)
    job.call(1, "Recv", 7, 10, flags=POSTS | COMPLETES, request=2, tag=2, ordinal=1, **RECEIVE)
    job.call(0, "Isend", 8, 9, flags=POSTS, request=2, tag=2, ordinal=1, **SEND)
    job.call(0, "Send", 11, 12, flags=POSTS | COMPLETES, tag=1, ordinal=2, **SEND)
    assert sent_and_received(job) == ([(1, 3, 5), (2, 8, 10), (1, 11, None)], ())


def test_a_channel_that_proves_shifted_loses_its_earlier_pairs():
    job = Stream(2)
    job[1].has(late=True)
    for ordinal, (sent, received) in enumerate([(0, 2), (9, 5)], 1):
        message = {"flags": POSTS | COMPLETES, "tag": 0, "ordinal": ordinal}
        job.call(0, "Send", sent, sent + 1, **message, **SEND)
        job.call(1, "Recv", received - 1, received, request=ordinal, **message, **RECEIVE)
    found, gaps = sent_and_received(job)
    assert found == [(0, 0, None), (0, 9, None)]
    assert gaps[-1].startswith("2 messages could not be paired")


def test_a_receive_that_raced_leaves_its_channels_open_sends_in_doubt():
    job, raced = Stream(2), POSTS | COMPLETES | int(Flag.UNCERTAIN)
    job.call(1, "Recv", 0, 3, flags=raced, request=1, tag=0, ordinal=1, **RECEIVE)
    job.call(0, "Send", 1, 2, flags=POSTS | COMPLETES, tag=0, ordinal=1, **SEND)
    found, gaps = sent_and_received(job)
    assert found == [(0, 1, None)]
    assert gaps[-1].startswith("1 message could not be paired")
