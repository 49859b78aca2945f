"""Runs the benchmarks that are named, or all. The machine should be otherwise idle."""

import sys

import audience
import call_cost
import freed_comms
import long_recording
import many_ranks
import peers
import questions
import sample_error
import solver
import start_up
import stream
import tuning
import waits_error

BENCHMARKS = {
    "call_cost": call_cost.main,
    "solver": solver.main,
    "peers": peers.main,
    "stream": stream.main,
    "start_up": start_up.main,
    "audience": audience.main,
    "freed_comms": freed_comms.main,
    "long_recording": long_recording.main,
    "questions": questions.main,
    "many_ranks": many_ranks.main,
    "waits_error": waits_error.main,
    "sample_error": sample_error.main,
    "tuning": tuning.main,
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from {', '.join(BENCHMARKS)}.")
    for name in names:
        BENCHMARKS[name]()
