"""The hub's process: it writes the recording, and passes clients' requests on to the relays."""

import shutil
import time
from pathlib import Path

from mpiscope import _processes
from mpiscope.collect.clock import calibrate
from mpiscope.collect.hub.core import Hub, HubState
from mpiscope.collect.hub.sockets import HubSockets
from mpiscope.protocol.client_hub import Stop
from mpiscope.recording.writer import Writer

# How long a hub whose owner has died waits for a silent relay.
_ORPHAN_TIMEOUT_S = 5.0


def main() -> None:
    _processes.prepare_to_collect()
    settings = _processes.read_settings()
    try:
        sockets = HubSockets(settings["client_address"], settings["relay_address"])
        if network := settings["network"]:
            sockets.open_to_network(**network)
        mapping = calibrate(settings["origin_ns"])
        writer = Writer(Path(settings["path"]), settings["info"], settings["budget_bytes"])
        hub = Hub(writer, settings["size"], mapping, networked=bool(network))
        while hub.state is not HubState.CLOSED:
            messages = sockets.receive(hub.timeout_s(time.monotonic()))
            if hub.state is HubState.RECORDING and not _processes.owner_alive():
                hub.stop(Stop(_ORPHAN_TIMEOUT_S), time.monotonic())
            hub.step(messages, time.monotonic())
        sockets.close()
    finally:
        # The owner may be gone, and nobody else knows of the directory.
        if not _processes.owner_alive():
            shutil.rmtree(settings["run_directory"], ignore_errors=True)


if __name__ == "__main__":
    main()
