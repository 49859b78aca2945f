"""Follows a rank's notes: its definitions, regions, state and tools, and its agent's rows."""

import json
from collections import defaultdict
from typing import Any

from mpiscope.collect import sources
from mpiscope.collect.clock import Clock
from mpiscope.collect.relay.checkpoint import Present
from mpiscope.collect.relay.numbering import Numbering, Translation
from mpiscope.collect.relay.outbox import Outbox
from mpiscope.collect.relay.peers import KINDS_OF_SPAWNING, Peers, combined_key
from mpiscope.probe import files
from mpiscope.protocol.wire import Library, Reply, Site, checked
from mpiscope.recording import Row

_ERROR_COLUMNS = ("error", "error_file", "error_line", "traceback")
_GROWING_TABLES = {"catalog", "cvars", "cvar_writes", "pvars", "watches", "psets"}
_GROWING_TABLES |= {"events", "event_drops", "drops"}
# Each note of these tables replaces the rank's rows.
_LATEST_TABLES = ("samples",)
# Notes of which only the last one matters afterwards, and those of which none does.
_REPLACING = ("state", "regions", "stack", *_LATEST_TABLES)
_PASSING = ("rows", "session", "reply")

Note = dict[str, Any]


class Notes:
    """`identity` has the rank's generation and rank, which every row starts with."""

    def __init__(self, identity: Row, peers: Peers, clock: Clock, numbering: Numbering) -> None:
        self.peers = peers
        self._identity = identity
        self._clock = clock
        self._numbering = numbering
        self.sites, self.comms, self.contexts = Translation(), Translation(), Translation(-1)
        self._comm_keys: dict[int, int] = {}
        self._addresses: dict[str, dict[int, int]] = defaultdict(dict)
        self._texts: dict[str, str] = {}
        self._labels: dict[str, str] = {}

        self.count = 0
        self._last_lines: dict[str, str] = {}

        self.has_agent = False
        # What Python has said: "busy", "idle", "failed" or "exiting".
        self.state: str | None = None
        self.state_ns = 0
        self.is_engine = False
        self._idle_ns = 0
        self.error: Row = {}
        self.latest: dict[str, list[Row]] = {}
        self.tools: dict[int, Row] = {}
        self.layers: list[tuple[int, bool]] = []

    def idle_ns(self, now_ns: int) -> int:
        idle = self.is_engine and self.state != "busy"
        return self._idle_ns + (max(now_ns - self.state_ns, 0) if idle else 0)

    def read(self, lines: list[str], out: Outbox) -> list[str]:
        """Gives those that define something, which a later relay would have to read again."""
        definitions = []
        self.count += len(lines)
        for line in lines:
            note = json.loads(line)
            kind = note.pop("kind")
            subject = note["table"] if kind == "rows" else kind
            if subject in _REPLACING:
                self._last_lines[subject] = line
            elif kind not in _PASSING:
                definitions.append(line)
            if kind not in KINDS_OF_SPAWNING:
                getattr(self, f"_on_{kind}")(note, out)
        while self._addresses:
            library, offsets = self._addresses.popitem()
            found = sources.native_sites(library, list(offsets.values()))
            for number, site in zip(offsets, found, strict=True):
                self.sites.define(number, self._numbering.site(out.batch, site))
        return definitions

    def present(self, tail: int) -> Present:
        lines = list(self._last_lines.values())
        return Present(tail, self.count, 0, lines, self._idle_ns, self.is_engine)

    def resume(self, definitions: list[str], present: Present, out: Outbox) -> None:
        self.read(definitions + present.lines, out.for_definitions())
        self.count, self._idle_ns = present.notes, present.idle_ns
        self.is_engine = present.is_engine

    def _row(self, fields: Note) -> Row:
        row = dict(self._identity)
        for name, value in fields.items():
            if name.endswith("_ticks"):
                name = name.removesuffix("ticks") + "ns"
                value = None if value is None else self._clock.time_ns(value)
            row[name] = value
        return row

    def _on_agent(self, note: Note, out: Outbox) -> None:
        self.has_agent = True

    def _on_library(self, note: Note, out: Outbox) -> None:
        if not self.peers.first_rank:
            version = "\n".join(
                " ".join(line.split()) for line in note["version"].strip().splitlines()
            )
            out.batch.library = checked(Library(version, note["abi"], note["size"]))

    def _on_source(self, note: Note, out: Outbox) -> None:
        self._texts[note["file"]] = note["text"]
        self._labels[note["file"]] = note["label"]

    def _on_site(self, note: Note, out: Outbox) -> None:
        if "object" in note:
            self._addresses[note["object"]][note["site"]] = note["offset"]
            return
        file, line = note["file"], note["line"] if note["line"] > 0 else None
        text = self._texts.get(file)
        code = sources.line_in_file(file, line) if text is None else sources.line_of(text, line)
        site = Site(note.get("label", file), line, note["caller"], code)
        self.sites.define(note["site"], self._numbering.site(out.batch, site))

    def _on_context(self, note: Note, out: Outbox) -> None:
        self.contexts.define(note["context"], self._numbering.context(out.batch, note["names"]))

    def _on_comm(self, note: Note, out: Outbox) -> None:
        number, key, rival = note.pop("comm"), note.pop("key"), note.pop("rival")
        sides = [side for side in ("members", "remote") if side in note]
        for side in sides:
            note[side] = self.peers.runs(note[side])
        if lacks := note.pop("key_lacks", None):
            parent = self._comm_keys.get(note["parent"]) if lacks == "parent" else None
            key = combined_key(key, parent, sorted(note[side] for side in sides))
        elif first_rank := self.peers.first_rank:
            key, rival = combined_key(key, first_rank), rival and combined_key(rival, first_rank)
        runs = note["members"] + note.get("remote", [])
        all_known = all(min(first, first + (count - 1) * step) >= 0 for first, count, step in runs)
        note |= {"parent": self.comms.one(note["parent"]), "verified": all_known and not rival}
        generation = self._identity["generation"]
        self._comm_keys[number] = key
        self.comms.define(number, self._numbering.comm(out.batch, generation, key, **note).number)
        if rival:
            self._numbering.comm(out.batch, generation, rival, verified=False)

    def _on_comm_name(self, note: Note, out: Outbox) -> None:
        if (key := self._comm_keys.get(note["comm"])) is not None:
            self._numbering.comm(out.batch, self._identity["generation"], key, name=note["name"])

    def _on_session(self, note: Note, out: Outbox) -> None:
        level = note["thread_level"].removeprefix("MPI_THREAD_").lower() or None
        out.append("sessions", [self._row(note | {"thread_level": level})])

    def _on_regions(self, note: Note, out: Outbox) -> None:
        self.latest["open_regions"] = [
            self._row({"name": name, "index": index, "start_ticks": start})
            for name, index, start in note["open"]
        ]
        out.changed.add("open_regions")
        if note["ended"] is not None:
            name, index, start, end, calls, mpi_ticks = note["ended"]
            row = self._row({"name": name, "index": index, "start_ticks": start, "end_ticks": end})
            mpi_ns = self._clock.duration_ns(mpi_ticks)
            out.append("regions", [row | {"calls": calls, "mpi_ns": mpi_ns}])

    def _on_state(self, note: Note, out: Outbox) -> None:
        time_ns = self._clock.time_ns(note["ticks"])
        self._idle_ns = self.idle_ns(time_ns)
        self.is_engine |= note["state"] == "idle"
        self.state, self.state_ns = note["state"], time_ns
        # An engine exits long after its last cell, whose exception may be why the others hung.
        if self.state == "exiting":
            return
        self.error = {name: note.get(name) for name in _ERROR_COLUMNS}
        file = self.error["error_file"]
        self.error["error_file"] = self._labels.get(file, file)
        self.error["traceback"] = self._with_labels(self.error["traceback"])

    def _with_labels(self, traceback: str | None) -> str | None:
        for file, label in self._labels.items():
            traceback = traceback and traceback.replace(f'File "{file}"', f'File "{label}"')
        return traceback

    def _on_rows(self, note: Note, out: Outbox) -> None:
        table, rows = note["table"], [self._row(row) for row in note["rows"]]
        for row in rows if table == "psets" and self.peers.first_rank else ():
            row["members"] = row["members"] and [self.peers.one(each) for each in row["members"]]
        if table in _LATEST_TABLES:
            self.latest[table] = rows
            out.changed.add(table)
        elif table in _GROWING_TABLES:
            out.append(table, rows)
        else:
            raise ValueError(f"an agent reports no table {table!r}")

    def _on_reply(self, note: Note, out: Outbox) -> None:
        reply = Reply(note["value"], note["error"])
        out.replies.append(
            checked((note["id"], self._identity["rank"], reply), tuple[int, int, Reply])
        )

    def _on_tool(self, note: Note, out: Outbox) -> None:
        options = {each["name"]: each["value"] for each in note["options"]}
        self.tools[note["tool"]] = {
            "tool": note["name"],
            "kind": note["tool_kind"],
            "options": " ".join(f"{name}={options[name]}" for name in options if name != "name"),
            "origin": note["origin"],
            "added_ns": self._clock.time_ns(note["ticks"]),
            "functions": sorted({files.functions()[each].name for each in note["functions"]}),
            "errors": 0,
        }

    def _on_tool_error(self, note: Note, out: Outbox) -> None:
        if (tool := self.tools.get(note["tool"])) is not None:
            tool["errors"] += 1
            tool["traceback"] = self._with_labels(note["traceback"])

    def _on_stack(self, note: Note, out: Outbox) -> None:
        self.layers = [(number, on) for number, on in note["layers"] if number in self.tools]
        numbers = [number for number, _ in note["layers"]]
        change = note["change"]
        if change in ("added", "moved"):
            change += f" {'at' if change == 'added' else 'to'} {numbers.index(note['tool']) + 1}"
        tool = self.tools.get(note["tool"], {}).get("tool")
        row = self._row({"time_ticks": note["ticks"], "tool": tool, "change": change})
        out.append("stack_changes", [row])
