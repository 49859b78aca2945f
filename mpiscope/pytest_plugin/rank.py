"""The hooks that run in each rank of `pytest --mpiscope`."""

import contextlib
import os
import shutil
import sys
import zlib
from collections import Counter
from collections.abc import Generator
from multiprocessing.connection import Client
from typing import TypeVar

import msgspec
import pytest

from mpiscope._errors import Error
from mpiscope._log import hint
from mpiscope.launch.mpi import rank_variables
from mpiscope.protocol.test_runs import (
    SERVER_VARIABLE,
    CountTraffic,
    PhaseEnded,
    Totals,
    Traffic,
    Verdict,
)
from mpiscope.rank import probe, regions
from mpiscope.recording.directory import LOCK
from mpiscope.run import owner, rendezvous
from mpiscope.run.settings import RunSettings

_KEPT_RECORDINGS = 3
_LONGEST_FAILURE = 5000
_Answer = TypeVar("_Answer", Verdict, Totals)


class WatchedRank:
    """Making one joins the launch's recording, and brings the probe into this process."""

    def __init__(self, config: pytest.Config, check: bool) -> None:
        if probe.current() is not None or "MPISCOPE_RELAY" in os.environ:
            raise Error("This job is watched already. Use `mpiscope run` or --mpiscope, not both.")
        launch, self._rank = rank_variables.this_launch(), rank_variables.this_rank()
        if launch.spans_nodes or launch.size is None:
            raise Error("--mpiscope needs all ranks on one node. On more, use `mpiscope run`.")
        folder = config.rootpath / ".pytest_cache" / "mpiscope"
        path = folder / f"run-{zlib.crc32(launch.name.encode()):08x}"
        self._owner = None
        if (added := rendezvous.claim_or_join(path, launch.name)) is None:
            settings = RunSettings(output=str(path), check=check)
            capture = config.pluginmanager.getplugin("capturemanager")
            # The owner needs the real standard error.
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                self._owner, added = owner.start(f"{__package__}.server", sys.orig_argv, settings)
            for old in sorted(folder.glob("run-*"), key=os.path.getmtime)[:-_KEPT_RECORDINGS]:
                if not (old / LOCK).exists():
                    shutil.rmtree(old, ignore_errors=True)
        # Another plugin may have initialized MPI, as mpi-pytest does, but has sent nothing.
        probe.attach(added).declare_nothing_missed()
        self._server = Client(added[SERVER_VARIABLE])
        self._before: Totals | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with regions.region(item.nodeid):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if "mpi_traffic" in getattr(item, "fixturenames", ()):
            self._before = self._ask(CountTraffic(self._rank), Totals)
        try:
            return (yield)
        finally:
            self._before = None

    # Inside the wrapper that turns a failure into an expected one, so that xfail covers our errors.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        failure = report.longreprtext[-_LONGEST_FAILURE:] if report.failed else None
        failure = failure and failure.encode(errors="replace").decode()
        ended = PhaseEnded(self._rank, item.nodeid, call.when, failure, regions.count_calls())
        verdict = self._ask(ended, Verdict)
        if verdict.must_exit:
            # MPI_Finalize would wait for the others. The launcher ends them once this rank is gone.
            os._exit(pytest.ExitCode.TESTS_FAILED)
        if verdict.errors and report.failed:
            report.sections.append(("mpiscope", "\n".join(verdict.errors)))
        elif verdict.errors:
            report.outcome, report.longrepr = "failed", "\n".join(verdict.errors)
            call.excinfo = _as_exception(report.longrepr)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        probe.detach()
        self._server.close()
        if self._owner is not None:
            self._owner.wait()

    def traffic(self) -> Traffic:
        if (before := self._before) is None:
            raise Error("Call mpi_traffic() in the test itself, and not in a fixture.")
        now = self._ask(CountTraffic(self._rank), Totals)
        if gaps := before.gaps + now.gaps:
            raise Error(f"This test's traffic is not known. {' '.join(dict.fromkeys(gaps))}")
        new, old = now.traffic, before.traffic
        return Traffic(
            Counter(new.calls) - Counter(old.calls),
            new.collectives - old.collectives,
            new.messages - old.messages,
            new.sent_bytes - old.sent_bytes,
        )

    def _ask(self, question: PhaseEnded | CountTraffic, answer: type[_Answer]) -> _Answer:
        try:
            self._server.send_bytes(msgspec.json.encode(question))
            return msgspec.json.decode(self._server.recv_bytes(), type=answer)
        except (EOFError, OSError):
            pytest.exit(f"mpiscope has stopped, so tests cannot be checked. {hint()}", 3)


def _as_exception(text: str) -> pytest.ExceptionInfo[BaseException]:
    try:
        raise Error(text)
    except Error as error:
        return pytest.ExceptionInfo.from_exception(error)
