"""The dashboard of a job that runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope.collect.client.collector import Collector


@contextlib.contextmanager
def serving(path: Path, collector: Collector, close: Callable[[], None]) -> Iterator[None]:
    """A thread prints the address, so that the job need not wait. `close` ends the recording."""
    from mpiscope.dashboard.server.process import DashboardProcess

    def announce() -> None:
        try:
            message = f"The dashboard is at {dashboard.url}"
        except (Error, OSError, ValueError) as error:
            message = f"The program runs on without a dashboard. {error}"
        if not ended.is_set():
            say(message)

    ended = threading.Event()
    try:
        dashboard = DashboardProcess(path, collector.client_address)
    except Error as error:
        say(f"The program runs without a dashboard. {error}")
        yield
        return
    try:
        threading.Thread(target=announce, daemon=True).start()
        yield
    finally:
        ended.set()
        # Pages get their last refresh from the finished recording.
        with contextlib.closing(dashboard):
            close()
