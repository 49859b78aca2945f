"""From a ring's records to the hub's table, where columns of one value take a shorter way."""

from types import SimpleNamespace

import msgspec
import numpy as np
import polars as pl
import pytest

from mpiscope.collect.clock import Clock
from mpiscope.collect.numbering import Translation
from mpiscope.collect.relay.areas import AreaReader
from mpiscope.collect.relay.batch_builder import pack
from mpiscope.collect.relay.columns import Converter
from mpiscope.collect.relay.rank_state import _spent_ns
from mpiscope.collect.relay.segment import ThreadArea, dtype_of
from mpiscope.collect.unpack import Unpacker, join, new_numbers
from mpiscope.protocol import wire
from mpiscope.protocol.batch import PackedRows
from mpiscope.protocol.relay_hub import TickMapping
from mpiscope.recording.codes import Flag

COUNT = 1100


def converter(rank):
    numbers = {name: Translation() for name in ("sites", "contexts", "comms")}
    notes = SimpleNamespace(**numbers, peers=SimpleNamespace(many=lambda ranks: ranks))
    return Converter({"generation": 0, "rank": rank}, notes, Clock(TickMapping(0, 0, 1.0)), 10)


def table_of(*parts):
    """Each part is one rank's records."""
    columns = [
        converter(rank).records(records, 0, np.array([5, 6], np.uint64), 2 * COUNT)
        for rank, records in enumerate(parts)
    ]
    sent = msgspec.msgpack.decode(wire.encode(pack(columns)), type=PackedRows)
    return join("records", [Unpacker(new_numbers()).unpack("records", sent)])


def alike():
    records = np.zeros(COUNT, dtype_of("record"))
    records["seq"] = np.arange(COUNT)
    records["start"] = 10 * np.arange(1, COUNT + 1)
    records["end"] = records["start"] + 3
    records["repeats"] = 1
    records["detail"] = 7
    records["operation"]["peer"] = -1
    return records


@pytest.mark.parametrize("row", [0, 500, COUNT - 1])
def test_one_record_that_differs_from_all_others_keeps_its_values(row):
    records = alike()
    records["sent_bytes"][row], records["slot"][row], records["error"][row] = 2**40, 1, 3
    records["operation"][row] = (0, 4, 9, 2, 8, Flag.POLL.value, 1)
    table = table_of(records)
    # So few records are converted field by field.
    assert table.equals(pl.concat(table_of(part) for part in np.split(records, 10)))
    columns = ("function", "peer", "request", "sent_bytes", "capacity_bytes", "outside_ns")
    assert table.select(columns).row(row) == (6, 4, 8, 2**40, 0, 7)
    assert table.select(columns).row(row - 1) == (5, None, None, 0, 7, 0)


def test_ranks_whose_columns_each_have_one_value_stay_apart():
    other = alike()
    other["operation"]["tag"] = 1
    counts = table_of(alike(), other).group_by("rank", "tag", "peer", "repeats").len()
    assert sorted(counts.rows()) == [(0, 0, None, 1, COUNT), (1, 1, None, 1, COUNT)]


def test_totals_cover_a_call_that_had_returned_and_was_not_counted_yet():
    header, slots = np.zeros(1, dtype_of("thread_area")), np.zeros(1, dtype_of("slot"))
    area = AreaReader(ThreadArea(header, None, slots, None), 0)
    # It took from 100 to 150, and its thread had lost the core when the relay looked, at 200.
    header["made"] = header["depth"] = header["slots_used"] = 1
    header["current"]["start"], header["current"]["end"] = 100, 150
    area.take_totals(final=False)
    header["made"], header["streamed"], header["depth"] = 2, 2, 0
    sums = {"key": 5, "calls": 2, "ticks": 60, "max_ticks": 50, "last_start": 300}
    for name, value in (sums | {"check": sum(sums.values())}).items():
        slots[name] = value
    totals, _ = converter(0).increments(*area.take_totals(final=False), area, (200, 400))
    assert [totals[name].tolist() for name in ("calls", "after_ns", "last_ns")] == [
        [2],
        [99],
        [300],
    ]


@pytest.mark.parametrize(("last_end_ns", "spent_ns"), [(None, 90), (5, 90), (30, 20)])
def test_a_call_in_flight_counts_only_until_mpi_has_returned(last_end_ns, spent_ns):
    assert _spent_ns({"start_ns": 10, "last_end_ns": last_end_ns}, now_ns=100) == spent_ns
