"""The ring and the tool stack under ThreadSanitizer. `make test-tsan` builds the probe for it."""

import mpiscope
from mpiscope.probe import files, layout

LAYOUT = {
    "MAX_AREAS": layout.MAX_AREAS,
    "AREAS_OFFSET": layout.AREAS_OFFSET,
    "RING_OFFSET": layout.RING_OFFSET,
    "HEAD_OFFSET": layout.offset_of("thread_area", "head"),
    "RECORD_BYTES": layout.size_of("record"),
}
# MPI is not instrumented, so its own atomics are invisible, and its copies would look like races.
OPTIONS = "ignore_noninstrumented_modules=1 detect_deadlocks=0 handle_segv=0"


def test_no_race_in_the_ring_or_the_stack(mpi, missing):
    if b"__tsan_init" not in files.core_library(mpi.abi).read_bytes():
        missing("needs a probe built for ThreadSanitizer; run `make test-tsan`")
    defines = [f"-D{name}={value}" for name, value in LAYOUT.items()]
    program = mpi.compile(
        "racing.c", flags=["-fsanitize=thread", "-I", mpiscope.get_include(), *defines]
    )
    env = {"TSAN_OPTIONS": OPTIONS, "MPISCOPE_RING_RECORDS": str(1 << 18)}
    # PMIx would map its store at an address that the sanitizer has taken.
    env["PMIX_MCA_gds"] = "hash"
    run = mpi.watch(program, ranks=1, env=env, timeout_s=200)
    assert "ThreadSanitizer" not in run.stderr, run.stderr
    assert run.status == 0, run.stderr
    rounds, hooked, records_read, changes = map(int, run.stdout.split())
    assert hooked > 0
    assert changes > 0
    assert records_read > 11 * rounds
    assert run.recording.profile().filter(function="MPI_Send")["calls"].sum() == 8 * rounds
