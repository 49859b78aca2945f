"""`mpiscope view`."""

import contextlib
import signal

from mpiscope._log import say
from mpiscope.cli import options
from mpiscope.cli.steps import only_recording
from mpiscope.cli.terminal import interrupt_on_termination


def view(directory: options.Recording) -> None:
    """Serve the dashboard of a recording until Ctrl-C."""
    from mpiscope.dashboard.server.process import DashboardProcess
    from mpiscope.recording.reader import Reader

    if (only := only_recording(directory, "view")) is None:
        return
    directory = only
    interrupt_on_termination()
    # What is no recording is refused here, and not on a page.
    Reader(directory.absolute()).snapshot()
    with (
        contextlib.closing(DashboardProcess(directory)) as dashboard,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(dashboard.url, flush=True)
        say("Open that address in a browser. Ctrl-C stops the dashboard.")
        while True:
            signal.pause()
