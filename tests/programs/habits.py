"""Does what programs do besides MPI, and prints what it saw, which watching must not change."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time


def square(number):
    return number * number


def signal_masks():
    """Less signals 32 and 33, which glibc takes for itself with a process's second thread."""
    with open("/proc/thread-self/status") as status:
        lines = [line for line in status if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
    blocked, ignored, caught = (int(line.split()[1], 16) & ~(3 << 31) for line in lines)
    # The probe notes these and passes them on, which tests/mpi/checks/test_endings.py shows.
    fatal = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
    return [blocked, ignored, caught & ~sum(1 << number - 1 for number in fatal)]


def take_signals():
    """A signal goes to any thread that does not block it, so no other thread may be open to it."""
    taken = []
    signal.signal(signal.SIGUSR1, lambda *_: taken.append(threading.current_thread().name))
    os.kill(os.getpid(), signal.SIGUSR1)
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(60)
    except ZeroDivisionError:
        taken.append("alarm")
    return taken


def fork():
    if (child := os.fork()) == 0:
        os._exit(5)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def use_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(square, range(4))


def run_shell():
    """Only what was ours would be at the high descriptors."""
    command = "cat; ls /proc/$$/fd | grep -c '^[0-9][0-9][0-9]'; exit 3"
    done = subprocess.run(
        command, shell=True, input="fed\n", text=True, capture_output=True, close_fds=False
    )
    return done.returncode, done.stdout, done.stderr


def has_children():
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    world.Barrier()
    seen = {
        "main": [__name__, sys.modules["__main__"].__file__, sys.argv, sys.path[0]],
        "input": sys.stdin.readline() if world.rank == 0 else None,
        "masks": signal_masks(),
        "children": has_children(),
        "threads_waited_for": [each.name for each in threading.enumerate() if not each.daemon],
        "hooks": [sys.gettrace(), sys.getprofile(), sys.excepthook is sys.__excepthook__],
        "signals": take_signals(),
        "fork": fork(),
        "pools": [use_pool(method) for method in ("fork", "spawn", "forkserver")],
        "shell": run_shell(),
    }
    everyone = world.gather(seen)
    if world.rank == 0:
        print(json.dumps(everyone), flush=True)
    world.Barrier()
