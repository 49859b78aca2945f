"""Making a run's first hub, or one that carries on where a killed one left off."""

from pathlib import Path
from typing import Any

from mpiscope._errors import Error
from mpiscope.collect.hub.core import Hub
from mpiscope.collect.hub.journal import Journal
from mpiscope.protocol.relay_hub import STREAM_RATE, TickMapping
from mpiscope.recording import directory, manifest
from mpiscope.recording.writer import Writer


def start_hub(settings: dict[str, Any], mapping: TickMapping) -> Hub | None:
    """None if an earlier hub has closed the recording. A successor keeps the first `mapping`."""
    path, journal = Path(settings["path"]), Journal(settings["journal"])
    exists = (path / directory.MANIFEST).exists()
    earlier = manifest.parse(path, manifest.read_text(path)) if exists else None
    if earlier is not None and earlier.closed:
        listed = {chunk.file for table in earlier.tables.values() for chunk in table}
        directory.remove_files(path, keep={directory.MANIFEST, *listed})
        return None
    saved = journal.recover()
    if saved is None and (earlier is None or not earlier.tables):
        writer = Writer(path, settings["info"], settings["budget_bytes"], settings["lock"])
        rate = settings["info"].get("stream_rate", STREAM_RATE)
        return Hub(writer, journal, settings["size"], mapping, bool(settings["network"]), rate)
    if saved is None or earlier is None or earlier.version <= saved.version:
        raise Error(
            "The hub was killed after a disk had refused its data, so no other can carry on."
        )
    writer = Writer(path, earlier.info, settings["budget_bytes"], settings["lock"], earlier)
    hub: Hub = saved.state
    hub.resume(writer, journal, saved.entries)
    return hub
