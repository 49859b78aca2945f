"""The relay's end of one rank's executor: its notes come in, and commands go out in steps."""

from collections.abc import Callable

from mpiscope._errors import Error
from mpiscope._log import log, survive
from mpiscope.collect.relay.mpit.catalog import Catalog
from mpiscope.collect.relay.mpit.policy import Policy, Steps
from mpiscope.collect.relay.mpit.readings import Readings, Rows
from mpiscope.mpit._abi import vendor_of
from mpiscope.protocol import commands, executor
from mpiscope.protocol.client_hub import Reply, RunCommand
from mpiscope.protocol.probe_notes import LibraryNote
from mpiscope.protocol.wire import RankRange
from mpiscope.recording import Row

_FINALIZED = "MPI has been finalized"


class ExecutorLink:
    """`job_ranks` renumbers a process's peers."""

    def __init__(self, job_ranks: Callable[[list[RankRange]], list[RankRange]]) -> None:
        self._job_ranks = job_ranks
        self.library: LibraryNote | None = None
        # There are both exactly while MPI is up.
        self._readings: Readings | None = None
        self._policy: Policy | None = None
        self._why_down = "MPI is not initialized yet"
        self._unchecked_environment: dict[str, str] = {}
        self._catalog_rows: set[str] = set()
        # By request: the commands that wait for a result.
        self._under_way: dict[int, tuple[RunCommand, Steps[object]]] = {}
        # The id and the value of each cvar's deferred write.
        self.pending: dict[str, tuple[str, str]] = {}
        # For the relay to take away.
        self.unsent = b""
        self.replies: list[tuple[int, Reply]] = []
        self.warnings: list[str] = []
        self.writes: list[Row] = []

    def begin(self, command: RunCommand, is_engine: bool) -> None:
        if self._policy is None:
            self._refuse(command, self._why_down)
        else:
            self._under_way[command.id] = command, self._policy.steps(command, is_engine)
            self._go_on(command.id, None)

    def refuse_all(self, why: str) -> None:
        for command, _ in self._under_way.values():
            self._refuse(command, why)
        self._under_way.clear()

    def read(self, note: executor.ExecutorNote, is_first_rank: bool) -> Rows:
        if isinstance(note, executor.MonitoringNote):
            self._on_monitoring(note, is_first_rank)
        elif self._readings is None or self._policy is None:
            return
        elif isinstance(note, executor.ResultNote):
            if note.id in self._under_way:
                self._go_on(note.id, note)
        elif isinstance(note, executor.CatalogNote):
            # A tool that comes back, or a new session, lists the same again.
            rows = {repr(row): row for row in self._readings.catalog.update(note, is_first_rank)}
            yield "catalog", [row for key, row in rows.items() if key not in self._catalog_rows]
            self._catalog_rows.update(rows)
            self.warnings += self._policy.launch_warnings(self._unchecked_environment)
            self._unchecked_environment = {}
        else:
            # A note that found no room is counted as lost, and later ones may refer to it.
            with survive("reading a note of the executor", KeyError):
                yield from self._readings.rows(note)

    def _on_monitoring(self, note: executor.MonitoringNote, is_first_rank: bool) -> None:
        self.refuse_all(_FINALIZED)
        self.pending.clear()
        self._readings, self._policy, self._why_down = None, None, _FINALIZED
        if note.active and (library := self.library) is not None:
            environment = dict(each.split("=", 1) for each in note.environment if "=" in each)
            catalog = Catalog(library.abi, vendor_of(library.version, library.abi))
            self._readings = Readings(catalog, environment, self._job_ranks)
            self._policy = Policy(self._readings, self.pending, library.size)
            # All ranks would warn of the same.
            self._unchecked_environment = environment if is_first_rank else {}

    def _go_on(self, request: int, result: executor.ResultNote | None) -> None:
        assert self._policy is not None
        _, steps = waiting = self._under_way.pop(request)
        try:
            self.unsent += (next(steps) if result is None else steps.send(result)).line(request)
            self._under_way[request] = waiting
        except StopIteration as done:
            self.replies.append((request, Reply(done.value)))
        except Error as error:
            self.replies.append((request, Reply(error=str(error))))
        except Exception as error:
            log.warning("%s has failed", waiting[0], exc_info=True)
            self.replies.append((request, Reply(error=f"{type(error).__name__}: {error}")))
        self.writes += self._policy.writes
        self._policy.writes = []

    def _refuse(self, command: RunCommand, why: str) -> None:
        # Without MPI there is nothing new to report, which is no error.
        is_error = command.name != commands.Refresh.__name__
        self.replies.append((command.id, Reply(error=why if is_error else None)))
