"""What is said of a cell whose engines have gone."""

from types import SimpleNamespace

import ipyparallel as ipp
import pytest

from mpiscope.launch.ipyparallel.endings import EndingReporter
from mpiscope.launch.ipyparallel.launchers import output_tail

OUTPUT = """\
mpi_rank = 0
2026-01-01 05:08:56.389 [IPEngine.0.0] Completed registration with id 0
2026-01-01 05:08:57.910 [IPEngine.0.0] Handling execute_request: a_5
-----------
rank 1 exited on signal 11
 2026-01-01 05:08:58.010 [KernelNanny.1] Pipe closed

"""


def lost(request):
    return ipp.RemoteError("EngineError", f"Engine 0 died while running task {request!r}", "")


def of_px(*errors):
    with pytest.raises(ipp.CompositeError) as caught:
        ipp.error.collect_exceptions(list(errors))
    return ipp.error.AlreadyDisplayedError(caught.value)


def explain(error, engines_left, attached=False):
    client = SimpleNamespace(ids=[0, 1])
    cluster = SimpleNamespace(stopped_requests={"stopped"}, output_tail=lambda: output_tail(OUTPUT))
    reporter = EndingReporter(client, None if attached else cluster, print)
    reporter.close()
    client.ids = client.ids[:engines_left]
    return reporter.explain(error)


@pytest.mark.parametrize("engines_left", [0, 2])
def test_a_restart_is_no_crash(engines_left):
    error = of_px(ipp.RemoteError("ValueError", "x", ""), lost("stopped"))
    assert explain(error, engines_left).startswith("A restart ended this cell")


@pytest.mark.parametrize("error", [lost("a"), of_px(lost("a"), lost("b"))])
def test_a_crash_quotes_the_launcher_without_the_engines_log(error):
    assert "ends with:\nrank 1 exited on signal 11\nThe scope's restart()" in explain(error, 0)
    assert explain(error, 1, attached=True).startswith("An engine ended during this cell")
    assert explain(error, 2) is None


@pytest.mark.parametrize("error", [None, ValueError(), ipp.RemoteError("ValueError", "x", "")])
def test_other_errors_need_no_words(error):
    assert explain(error, 0) is None
