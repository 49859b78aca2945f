"""Turns the notes of a rank's executor into rows, and keeps its present values and watches."""

import ctypes
import json
import math
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, assert_never

from mpiscope import mpit
from mpiscope.collect.relay.mpit.catalog import Catalog
from mpiscope.mpit import _abi, _cvars, _vendors
from mpiscope.mpit._values import spell
from mpiscope.protocol import executor as notes
from mpiscope.protocol.wire import RankRange, expand
from mpiscope.recording import Row

# A table, and rows for it. A key X_ticks becomes the column X_ns.
Rows = Iterator[tuple[str, list[Row]]]


class CvarValue(NamedTuple):
    raw: bytes
    text: str


class Watched(NamedTuple):
    variable: mpit.Pvar
    # Of its communicator.
    label: str | None

    @property
    def columns(self) -> Row:
        variable = self.variable
        bound_to = f"window on {self.label}" if variable.binding == "win" else self.label
        return {"name": variable.name, "var_class": variable.var_class, "object": bound_to}


class Readings:
    """Lasts from MPI's coming up to its going down. `job_ranks` renumbers a process's peers."""

    def __init__(
        self,
        catalog: Catalog,
        environment: dict[str, str],
        job_ranks: Callable[[list[RankRange]], list[RankRange]],
    ) -> None:
        self.catalog, self._environment, self._job_ranks = catalog, environment, job_ranks
        self.values: dict[str, CvarValue] = {}
        # For each cvar that has been written: its value before the last write, and when that was.
        self.last_writes: dict[str, tuple[CvarValue, int]] = {}
        self.watches: dict[int, Watched] = {}

    def rows(
        self, note: notes.CvarValuesNote | notes.WatchNote | notes.WatchEndNote | notes.Reading
    ) -> Rows:
        match note:
            case notes.CvarValuesNote():
                yield "cvars", list(self._cvar_rows(note))
            case notes.WatchNote():
                yield "watches", [self._begin_watch(note)]
            case notes.WatchEndNote():
                yield "watches", [self._end_watch(note)]
            case notes.PvarValuesNote():
                yield "pvars", list(self._pvar_rows(note))
            case notes.SubscriptionNote():
                yield "watches", [_subscription_row(note)]
            case notes.OccurrencesNote():
                yield "events", list(self._event_rows(note))
            case notes.EventLossNote():
                yield from _loss_rows(note)
            case notes.PsetNote():
                members = None if note.members is None else expand(self._job_ranks(note.members))
                yield "psets", [vars(note) | {"members": members}]
            case _:
                assert_never(note)

    def text_of(self, name: str) -> str | None:
        return self.values[name].text if name in self.values else None

    def _cvar_rows(self, note: notes.CvarValuesNote) -> Iterator[Row]:
        for index, digits in note.values:
            variable = self.catalog.cvars.get(index)
            if variable is None or variable.datatype == "unknown":
                continue
            name, raw = variable.name, bytes.fromhex(digits)
            if note.written:
                self.last_writes[name] = self.values[name], note.ticks
            self.values[name] = CvarValue(raw, text := self._spell(variable, raw))
            yield {"time_ticks": note.ticks, "name": name, "value": text}

    def _spell(self, variable: mpit.Cvar, raw: bytes) -> str:
        """The value in force. Where MPI_T has only an unused copy, that is the environment's."""
        is_copy = _vendors.is_unused_copy(variable.provider, variable.datatype)
        if is_copy and variable.name not in self.last_writes:
            for each in _cvars.environment_names(variable):
                if each in self._environment:
                    return self._environment[each]
        return spell(_cvars.codec_of(variable).decode_bytes(raw))

    def _begin_watch(self, note: notes.WatchNote) -> Row:
        variable = self.catalog.pvars[note.index]
        watch = self.watches[note.watch] = Watched(variable, note.label)
        is_per_peer = note.peers and _vendors.is_per_peer(variable.provider, variable.name)
        peers = expand(self._job_ranks(note.peers)) if note.peers and is_per_peer else None
        remark = None if variable.safe else "Not known to be safe."
        if variable.datatype == "MPI_CHAR":
            remark = "It holds text, so it has no samples."
        return _watch_row("pvar", note.ticks, True, remark) | watch.columns | {"peers": peers}

    def _end_watch(self, note: notes.WatchEndNote) -> Row:
        watch, why = self.watches.pop(note.watch), None
        if note.problem == "freed":
            why = (
                f"Its {'window' if watch.variable.binding == 'win' else 'communicator'} was freed."
            )
        elif note.problem is not None:
            why = str(self.catalog.failure(note.problem, note.number, watch.variable.name))
        return _watch_row("pvar", note.ticks, False, why) | watch.columns

    def _pvar_rows(self, note: notes.PvarValuesNote) -> Iterator[Row]:
        for number, ticks, elements, digits in note.samples:
            watch = self.watches.get(number)
            if watch is None or watch.variable.datatype == "unknown":
                continue
            columns = watch.columns | {"time_ticks": ticks}
            values = struct.iter_unpack(
                _struct_code(watch.variable.datatype), bytes.fromhex(digits)
            )
            for element, (value,) in zip(elements, values, strict=True):
                yield columns | {"element": element, "value": float(value)}

    def _event_rows(self, note: notes.OccurrencesNote) -> Iterator[Row]:
        event = self.catalog.events_ever[note.event]
        entry = "QQ" + "".join(f"{_struct_code(each)}0Q" for each in event.fields.values())
        for ticks, source, *values in struct.iter_unpack(entry, bytes.fromhex(note.entries)):
            # JSON has no number for "nan" and "inf".
            values = [
                str(v) if isinstance(v, float) and not math.isfinite(v) else v for v in values
            ]
            fields = json.dumps(dict(zip(event.fields, values, strict=True)))
            origin = self.catalog.sources.get(source)
            yield {"name": event.name, "origin": origin, "time_ticks": ticks, "fields": fields}


def _struct_code(datatype: str) -> str:
    """The struct module's code for a datatype, with a character as a number."""
    c_type = _abi.DATATYPES[datatype][0] if datatype in _abi.DATATYPES else ctypes.c_uint64
    return str(vars(c_type)["_type_"]).replace("c", "b")


def _watch_row(kind: str, ticks: int, active: bool, remark: str | None) -> Row:
    return {"kind": kind, "time_ticks": ticks, "active": active, "note": remark}


def _subscription_row(note: notes.SubscriptionNote) -> Row:
    remark = "Its tool was removed." if note.is_gone else None
    if note.safety is not None:
        remark = f"At {mpit.Safety(note.safety).name}."
    return _watch_row("event", note.ticks, note.safety is not None, remark) | {"name": note.name}


def _loss_rows(note: notes.EventLossNote) -> Rows:
    row: Row = {"name": note.name, "origin": note.origin, "time_ticks": note.end_ticks}
    row |= {"dropped": note.dropped, "reported": note.reported, "reason": "buffer"}
    if note.demanded >= 0:
        row |= {"reason": "safety", "demanded": mpit.Safety(note.demanded).name}
    yield "event_drops", [row]
    if note.dropped:
        span = {"start_ticks": note.start_ticks, "end_ticks": note.end_ticks}
        yield "drops", [{"stage": "event", "name": note.name, "count": note.dropped, **span}]
