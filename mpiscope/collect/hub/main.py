"""The hub's process: it writes the recording, and passes clients' requests on to the relays."""

import shutil
import time

from mpiscope import _processes
from mpiscope.collect.clock import calibrate
from mpiscope.collect.hub.core import HubState
from mpiscope.collect.hub.sockets import HubSockets
from mpiscope.collect.hub.start import start_hub


def main() -> None:
    _processes.prepare_to_collect()
    settings = _processes.read_settings()
    # The reaper ends the ranks of an owner that has died, but attached engines run on.
    await_ranks = not settings["info"].get("attached")
    try:
        hub = start_hub(settings, calibrate(settings["origin_ns"]))
        sockets = HubSockets(settings["for_clients"], settings["for_relays"])
        if network := settings["network"]:
            sockets.open_to_network(**network)
        while hub is not None and hub.state is not HubState.CLOSED:
            messages = sockets.receive(hub.timeout_s(time.monotonic()))
            if hub.state is HubState.RECORDING and not _processes.owner_alive():
                hub.lose_owner(await_ranks, time.monotonic())
            hub.step(messages, time.monotonic())
        sockets.close()
    finally:
        # The owner may be gone, and nobody else knows of the directory.
        if not _processes.owner_alive():
            shutil.rmtree(settings["run_directory"], ignore_errors=True)


if __name__ == "__main__":
    main()
