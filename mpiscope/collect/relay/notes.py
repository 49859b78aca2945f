"""Reads a rank's notes: its definitions, regions, state and tools, and what its MPI_T shows."""

from typing import assert_never

from mpiscope.collect import sources
from mpiscope.collect.clock import Clock
from mpiscope.collect.numbering import Numbering, Translation
from mpiscope.collect.relay.arguments import ArgumentNames
from mpiscope.collect.relay.batch_builder import BatchBuilder
from mpiscope.collect.relay.checkpoint import SavedNotes
from mpiscope.collect.relay.mpit.link import ExecutorLink
from mpiscope.collect.relay.peers import PeerRanks, combined_key
from mpiscope.collect.relay.sites import SiteReader
from mpiscope.probe import files
from mpiscope.protocol import executor, notes, probe_notes
from mpiscope.protocol.batch import Batch, Frame, LibraryInfo, RankReply
from mpiscope.protocol.client_hub import Reply
from mpiscope.protocol.wire import Int31, checked
from mpiscope.recording import Row

_REPLACE_EARLIER = notes.StateNote | notes.RegionsNote | notes.ThreadsNote | probe_notes.StackNote
_DEFINE_NOTHING = (
    notes.ReplyNote
    | probe_notes.SessionNote
    | probe_notes.SignatureNote
    | executor.Reading
    | executor.ResultNote
)


class NoteReader:
    """What one rank's notes have said so far. Each row starts with the columns in `identity`."""

    def __init__(
        self, identity: Row, peers: PeerRanks, clock: Clock, numbering: Numbering, started_ns: int
    ) -> None:
        self.peers = peers
        self._identity = identity
        self._clock = clock
        self._numbering = numbering
        self.comms, self.contexts = Translation(), Translation(-1)
        self._comm_keys: dict[int, int] = {}
        self._sources = sources.PythonSources(started_ns)
        self._sites = SiteReader(numbering, self._sources)
        self.sites = self._sites.numbers

        self.executor = ExecutorLink(peers.ranges)
        self.arguments = ArgumentNames()
        # They wait for the sites of their reading to be defined.
        self._signatures: list[probe_notes.SignatureNote] = []

        self.count = 0
        # Of the notes that replace an earlier one, the last on each subject.
        self._last_lines: dict[str, str] = {}

        self.has_agent = False
        self.ready_ns: int | None = None
        self.state: notes.PythonState | None = None
        self.state_ns = 0
        self.is_engine = False
        self._idle_ns = 0
        self.error: Row = {}
        self.latest: dict[str, list[Row]] = {}
        self.tools: dict[int, Row] = {}
        self.layers: list[tuple[int, bool]] = []

    @property
    def is_between_cells(self) -> bool:
        return self.is_engine and self.state != "busy"

    @property
    def exit_ns(self) -> int | None:
        has_ended = not self.is_engine and self.state in ("exiting", "failed")
        return self.state_ns if has_ended else None

    def idle_ns(self, now_ns: int) -> int:
        return self._idle_ns + (max(now_ns - self.state_ns, 0) if self.is_between_cells else 0)

    def read(self, lines: list[str], out: BatchBuilder) -> list[str]:
        """Gives the lines that define something, which a later relay would have to read again."""
        definitions = []
        self.count += len(lines)
        for line in lines:
            note = probe_notes.decode(line)
            if isinstance(note, _REPLACE_EARLIER):
                self._last_lines[note.kind] = line
            elif not isinstance(note, _DEFINE_NOTHING):
                definitions.append(line)
            if isinstance(note, executor.ExecutorNote):
                for table, rows in self.executor.read(note, self._identity["rank"] == 0):
                    self._append(out, table, rows)
            else:
                self._handle(note, out)
        self._sites.define(out.batch)
        if self._signatures:
            out.append("signatures", [self._signature_row(note) for note in self._signatures])
            self._signatures = []
        return definitions

    def save(self, tail: int) -> SavedNotes:
        lines = list(self._last_lines.values())
        return SavedNotes(
            tail, self.count, 0, lines, self._idle_ns, self.is_engine, self.executor.pending
        )

    def resume(self, definitions: list[str], saved: SavedNotes, out: BatchBuilder) -> None:
        self.read(definitions + saved.last_lines, out.without_rows())
        self.count, self._idle_ns, self.is_engine = saved.count, saved.idle_ns, saved.is_engine
        self.executor.pending.update(saved.pending_writes)

    def report_writes(self, out: BatchBuilder) -> None:
        """Those that commands have made, deferred or given up."""
        writes, self.executor.writes = self.executor.writes, []
        self._append(out, "cvar_writes", [{"time_ns": out.batch.now_ns} | row for row in writes])

    def _append(self, out: BatchBuilder, table: str, rows: list[Row]) -> None:
        if rows:
            out.append(table, [self._row(row) for row in rows])

    def _handle(self, note: probe_notes.RecorderNote, out: BatchBuilder) -> None:
        match note:
            case notes.AgentNote():
                self.has_agent = True
            case probe_notes.ReadyNote():
                self.ready_ns = self.ready_ns or self._clock.time_ns(note.ticks)
            case notes.SourceNote() | notes.ImportNote():
                self._sources.take(note)
            case notes.ContextNote():
                self.contexts.define(note.context, self._numbering.context(out.batch, note.names))
            case notes.RegionsNote():
                self._on_regions(note, out)
            case notes.StateNote():
                self._on_state(note)
            case notes.ThreadsNote():
                self.latest["samples"] = [self._row(row) for row in note.rows]
                out.changed.add("samples")
            case notes.ReplyNote():
                reply = note.id, self._identity["rank"], Reply(note.value, note.error)
                out.replies.append(checked(reply, RankReply))
            case notes.ToolErrorNote():
                if (tool := self.tools.get(note.tool)) is not None:
                    tool["errors"] += 1
                    tool["traceback"] = self._with_labels(note.traceback)
            case probe_notes.AbiNote():
                self.arguments.abi = note.abi
            case probe_notes.HandleNote():
                self.arguments.name_handle(note.handle, note.name)
            case probe_notes.SignatureNote():
                self._signatures.append(note)
            case probe_notes.LibraryNote():
                self.executor.library = note
                self.arguments.abi = note.abi
                if not self.peers.first_rank:
                    lines = (" ".join(line.split()) for line in note.version.strip().splitlines())
                    out.batch.library = checked(LibraryInfo("\n".join(lines), note.abi, note.size))
            case probe_notes.FrameNote() | probe_notes.SiteNote():
                self._sites.take(note)
            case probe_notes.CommNote():
                self._on_comm(note, out.batch)
                if note.session is not None:
                    origin = {"session": note.session, "pset": note.pset}
                    comm = self.comms.one(note.comm)
                    out.append("comm_sessions", [self._row({"comm": comm, **origin})])
            case probe_notes.CommFreedNote():
                self._on_comm_freed(note.comm, out)
            case probe_notes.CommNameNote():
                if (key := self._comm_keys.get(note.comm)) is not None:
                    generation = self._identity["generation"]
                    self._numbering.comm(out.batch, generation, key, name=note.name)
            case probe_notes.NeighborsNote():
                self._on_neighbors(note, out.batch)
            case probe_notes.SessionNote():
                level = note.thread_level.removeprefix("MPI_THREAD_").lower() or None
                out.append("sessions", [self._row(vars(note) | {"thread_level": level})])
            case probe_notes.ToolNote():
                self._on_tool(note)
            case probe_notes.StackNote():
                self._on_stack(note, out)
            case _ if isinstance(note, probe_notes.SpawnNote):
                pass  # PeerRanks.resolve has seen it, before any other note of this reading.
            case _:
                assert_never(note)

    def _row(self, fields: Row) -> Row:
        row = dict(self._identity)
        for name, value in fields.items():
            if name.endswith("_ticks"):
                name = name.removesuffix("ticks") + "ns"
                value = None if value is None else self._clock.time_ns(value)
            row[name] = value
        return row

    def _signature_row(self, note: probe_notes.SignatureNote) -> Row:
        row: Row = {"signature": note.signature, "op": note.op, "reduction": note.reduction}
        row |= {"function": note.function, "site": self.sites.one(note.site)}
        for name, side in (("send", note.send), ("receive", note.receive)):
            if side is not None:
                row |= {f"{name}_types": side.types, f"{name}_bytes": side.bytes}
                row[f"{name}_layout"] = side.layout
        return self._row(row | {"root": self.peers.one(note.root), "time_ticks": note.ticks})

    def call(self, key: int, prefix: str = "") -> Row:
        """The `function` and the `site` in a slot's key, which may be 0."""
        function = key & 0xFFFF if key and key & 0xFFFF < len(files.functions()) else None
        return {f"{prefix}function": function, f"{prefix}site": self.sites.one(key >> 32)}

    def python_frame(
        self, file: str, line: int | None, function: str, caller: Frame | None = None
    ) -> Frame:
        """Names a frame of this rank by its code object's `co_filename` and `co_qualname`.

        Text that is run by `exec` counts as the code of its `caller`, as it does in the probe.
        """
        return self._sources.frame(file, line, function, caller)

    def _on_comm(self, note: probe_notes.CommNote, batch: Batch) -> None:
        key, rival, generation = note.key, note.rival, self._identity["generation"]
        members = self.peers.ranges(note.members)
        remote = None if note.remote is None else self.peers.ranges(note.remote)
        if note.key_lacks:
            parent = self._comm_keys.get(note.parent) if note.key_lacks == "parent" else None
            key = combined_key(key, parent, sorted(filter(None, [members, remote])))
        elif first_rank := self.peers.first_rank:
            key, rival = combined_key(key, first_rank), rival and combined_key(rival, first_rank)
        ranges = members + (remote or [])
        known = all(min(first, first + (count - 1) * step) >= 0 for first, count, step in ranges)
        facts: Row = {"name": note.name, "made_by": note.made_by, "verified": known and not rival}
        facts |= {"pset": note.pset, "session": note.session, "members": members, "remote": remote}
        facts["parent"] = self.comms.one(note.parent)
        self._comm_keys[note.comm] = key
        self.comms.define(note.comm, self._numbering.comm(batch, generation, key, **facts))
        if rival:
            self._numbering.comm(batch, generation, rival, verified=False)
        # The key of any other may come again, as a rival's or a parent's.
        if note.made_by and not note.key_lacks:
            self._numbering.hold_comm(generation, key)

    def _on_comm_freed(self, comm: int, out: BatchBuilder) -> None:
        if (key := self._comm_keys.get(comm)) is not None:
            generation = self._identity["generation"]
            self._numbering.comm(out.batch, generation, key, freed=True)
            out.comm_frees[generation, key] += 1
            if self._numbering.release_comm(generation, key):
                del self._comm_keys[comm]

    def _on_neighbors(self, note: probe_notes.NeighborsNote, batch: Batch) -> None:
        if (key := self._comm_keys.get(note.comm)) is not None:
            neighbors = set(map(self.peers.one, note.ranks))
            edges = [(self._identity["rank"], each) for each in neighbors if each is not None]
            edges = checked(edges, list[tuple[Int31, Int31]])
            self._numbering.edges(batch, self._identity["generation"], key, edges)

    def _on_regions(self, note: notes.RegionsNote, out: BatchBuilder) -> None:
        self.latest["open_regions"] = [
            self._row({"name": name, "index": index, "start_ticks": start})
            for name, index, start in note.open
        ]
        out.changed.add("open_regions")
        if note.ended is not None:
            name, index, start, end, calls, mpi_ticks = note.ended
            row = self._row({"name": name, "index": index, "start_ticks": start, "end_ticks": end})
            mpi_ns = self._clock.duration_ns(mpi_ticks)
            out.append("regions", [row | {"calls": calls, "mpi_ns": mpi_ns}])

    def _on_state(self, note: notes.StateNote) -> None:
        time_ns = self._clock.time_ns(note.ticks)
        self._idle_ns = self.idle_ns(time_ns)
        self.is_engine |= note.state == "idle"
        self.state, self.state_ns = note.state, time_ns
        # An engine exits long after its last cell, whose exception may be why the others hung.
        if note.state != "exiting":
            self.error = {
                "error": note.error,
                "error_file": self._sources.labels.get(note.error_file or "", note.error_file),
                "error_line": note.error_line,
                "traceback": self._with_labels(note.traceback),
            }

    def _with_labels(self, traceback: str | None) -> str | None:
        for file, label in self._sources.labels.items():
            traceback = traceback and traceback.replace(f'File "{file}"', f'File "{label}"')
        return traceback

    def _on_tool(self, note: probe_notes.ToolNote) -> None:
        options = {each.name: each.value for each in note.options if each.name != "name"}
        self.tools[note.tool] = {
            "tool": note.name,
            "kind": note.tool_kind,
            "options": " ".join(f"{name}={value}" for name, value in options.items()),
            "origin": note.origin,
            "added_ns": self._clock.time_ns(note.ticks),
            "functions": sorted({files.functions()[each].name for each in note.functions}),
            "errors": 0,
            "serves": note.serves,
        }

    def _on_stack(self, note: probe_notes.StackNote, out: BatchBuilder) -> None:
        self.layers = [(number, on) for number, on in note.layers if number in self.tools]
        numbers, change = [number for number, _ in note.layers], note.change
        if change in ("added", "moved"):
            change += f" {'at' if change == 'added' else 'to'} {numbers.index(note.tool) + 1}"
        tool = self.tools.get(note.tool, {}).get("tool")
        row = self._row({"time_ticks": note.ticks, "tool": tool, "change": change})
        out.append("stack_changes", [row])
