"""Past a limit the program runs on, the loss is counted, and what remains is marked."""

import warnings

import pytest

import mpiscope
from mpiscope.probe import layout

pytestmark = pytest.mark.any_mpi

EXCESS = 10
PROGRAM = f"""
import threading
from mpi4py import MPI
comm = MPI.COMM_SELF

requests = [comm.Isend(b"", MPI.PROC_NULL) for _ in range({layout.MAX_PENDING + EXCESS})]
MPI.Request.Waitall(requests)

for tag in range({layout.MAX_CHANNELS + EXCESS}):
    comm.Sendrecv(b"", 0, tag, bytearray(), 0, tag)

together = threading.Barrier({layout.MAX_AREAS + EXCESS})
threads = [
    threading.Thread(target=lambda: (MPI.Wtick(), together.wait())) for _ in range(together.parties)
]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()

# Five functions a line, so that the totals overflow even if a slow relay loses most of the lines.
code = compile("comm.Barrier(); comm.bcast(0)", "made", "exec")
for number in range({layout.MAX_SITES + EXCESS}):
    exec(code.replace(co_filename=f"made {{number}}"))
"""


@pytest.fixture(scope="module")
def run(mpi):
    return mpi.record(mpi.script(PROGRAM), ranks=1)


def test_each_limit_counts_its_loss(run):
    drops = run.drops()
    assert set(drops["name"]) >= {"requests", "channels", "threads", "sites", "totals"}
    assert drops.filter(name="requests")["count"].sum() == EXCESS
    # The main thread has an area too.
    assert drops.filter(name="threads")["count"].sum() == EXCESS + 1


def test_the_totals_still_add_up_and_say_what_they_lack(run):
    with pytest.warns(mpiscope.IncompleteWarning, match="passed the limit"):
        profile = run.profile()
    calls = dict(profile.select("function", "calls").group_by("function").sum().rows())
    assert calls["MPI_Isend"] == layout.MAX_PENDING + EXCESS
    assert calls["MPI_Sendrecv"] == layout.MAX_CHANNELS + EXCESS
    assert calls["MPI_Barrier"] == layout.MAX_SITES + EXCESS
    with warnings.catch_warnings(action="ignore"):
        (counts,) = run.ranks().rows(named=True)
    assert counts["made"] == profile["calls"].sum() + EXCESS + 1
    assert counts["made"] == counts["kept"] + counts["filtered"] + counts["dropped"]
