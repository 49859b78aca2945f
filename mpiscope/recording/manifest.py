"""The file that says what a recording holds. Replacing it is what commits."""

import os
import stat
from pathlib import Path
from typing import Annotated, Any

import msgspec

from mpiscope._errors import Error
from mpiscope.recording import steps
from mpiscope.recording.directory import CHUNK_NAME, FILES_A_WRITER, FIRST_RELAY, MANIFEST
from mpiscope.recording.schema import SUMMARY, TABLES

MAGIC = "mpiscope recording"
FORMAT = 2

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Time = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
# A file can be sparse, so its size costs its maker nothing.
_LARGEST_MANIFEST_BYTES = 2**28
_LARGEST_CHUNK_BYTES = 2**31
_MOST_RANKS = 2**22


class Chunk(msgspec.Struct, frozen=True, omit_defaults=True):
    """One file of a table, holding the rows that commits `first` to `last` added."""

    file: Annotated[str, msgspec.Meta(pattern=rf"\A{CHUNK_NAME}\Z")]
    rows: _Count
    bytes: Annotated[int, msgspec.Meta(ge=0, le=_LARGEST_CHUNK_BYTES)]
    crc32: _Count
    first: _Count
    last: _Count
    # How many times its rows have been merged. In a summary, its scale.
    tier: _Count = 0
    # The time that it spans, if its table has a `span`.
    start_ns: _Time = 0
    end_ns: _Time = 0
    # Its rows with an MPI error, so that finding those does not mean reading every chunk.
    errors: _Count = 0

    @property
    def table(self) -> str:
        return self.file.partition("-")[0]

    @property
    def number(self) -> int:
        return int(self.file.partition("-")[2].partition(".")[0])

    @property
    def is_of_relay(self) -> bool:
        return self.number >= FIRST_RELAY * FILES_A_WRITER


class Manifest(msgspec.Struct, frozen=True):
    magic: str
    format: int
    version: _Count
    now_ns: _Time
    closed: bool
    host: str
    info: dict[str, Any]
    tables: dict[str, list[Chunk]]


class _Info(msgspec.Struct):
    """The keys of `info` that readers compute with. Others are only shown."""

    size: Annotated[int, msgspec.Meta(ge=0, le=_MOST_RANKS)] | None = None
    reserved: Annotated[int, msgspec.Meta(ge=0, le=_MOST_RANKS)] = 0
    hang_after_s: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0
    exit_status: int | None = None
    abi: str | None = None
    cvars: dict[str, str] | None = None
    refused_cvars: dict[str, list[str]] | None = None


def read_file(path: Path, most_bytes: int) -> bytes:
    """Reads a regular file. A link or a device could lead out of someone else's recording."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "Not a regular file")
        if status.st_size > most_bytes:
            raise OSError(0, f"Larger than {most_bytes:,} bytes")
        return file.read()


def write_file(path: Path, data: bytes) -> None:
    """Makes a file that only this user can read appear whole, or not at all."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def write(directory: Path, manifest: Manifest) -> None:
    write_file(directory / MANIFEST, msgspec.json.encode(manifest, enc_hook=str))


def read_text(directory: Path) -> bytes:
    """The manifest's JSON, or an error that says why `directory` is no recording."""
    try:
        return read_file(directory / MANIFEST, _LARGEST_MANIFEST_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        if found := steps.recordings_in(directory):
            raise Error(
                f"{directory} holds a job script's recordings, one for each step. Give one of "
                f"them, such as {found[0]}."
            ) from None
        reason = f"it has no {MANIFEST}" if directory.exists() else "it does not exist"
        raise Error(
            f"{directory} is not an mpiscope recording: {reason}. Give the directory that "
            "`mpiscope run` named, or a Scope's `path`."
        ) from None
    except OSError as error:
        raise Error(
            f"Cannot read {directory / MANIFEST}: {error.strerror}. "
            "It must be a regular file that you may read."
        ) from None


def parse(directory: Path, text: bytes) -> Manifest:
    """The manifest, without the tables that this version of mpiscope does not know."""
    try:
        given = msgspec.json.decode(text)
        if not isinstance(given, dict) or given.get("magic") != MAGIC:
            raise msgspec.ValidationError("another program wrote it")
        if (number := msgspec.convert(given.get("format"), int)) > FORMAT:
            raise Error(
                f"{directory} has recording format {number}, and this mpiscope reads up "
                f"to format {FORMAT}. Upgrade mpiscope to open it."
            )
        if isinstance(tables := given.get("tables"), dict):
            known = {*TABLES, *(name + SUMMARY for name in TABLES if TABLES[name].summary)}
            given["tables"] = {name: tables[name] for name in tables if name in known}
        manifest = msgspec.convert(given, Manifest)
        msgspec.convert(manifest.info, _Info)
        _check_names(manifest)
        return manifest
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Error(
            f"{directory} is not an mpiscope recording, or its {MANIFEST} is damaged ({error}). "
            "Check the path, or copy the recording again."
        ) from None


def _check_names(manifest: Manifest) -> None:
    """A file that is listed twice would count twice, or be taken for another table's."""
    for table, listed in manifest.tables.items():
        files = {chunk.file for chunk in listed if chunk.table == table}
        if len(files) < len(listed):
            raise msgspec.ValidationError(f"{table!r} lists a file twice, or another table's")
