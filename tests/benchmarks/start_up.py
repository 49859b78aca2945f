"""How long starting takes: engines against a bare ipyparallel cluster, the import, and --help."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import print_heading, print_row

from mpiscope.launch.mpi.launcher import find_launcher

ENGINES = 4
PAIRS = int(os.environ.get("MPISCOPE_BENCH_PAIRS", "5"))
COMMAND_RUNS = 11
RATIO_TARGET = 1.2
COMMAND_TARGET_S = 0.3

# Both count their imports, and end once every engine has answered a first cell.
TIMED = """
import time
began = time.perf_counter()
{start}
client[:].execute("from mpi4py import MPI; assert MPI.COMM_WORLD.size == {engines}").get(60)
print(time.perf_counter() - began)
{stop}
"""
BARE = TIMED.format(
    engines=ENGINES,
    start=f"""import ipyparallel
cluster = ipyparallel.Cluster(engines="mpi", n={ENGINES}, log_level=50)
client = cluster.start_and_connect_sync()""",
    # Killed ranks would leave MPI's files in /dev/shm.
    stop="client.shutdown(block=True); cluster.engine_set._wait_thread.join(10)",
)
WATCHED = TIMED.format(
    engines=ENGINES,
    start=f"import mpiscope\nscope = mpiscope.start({ENGINES})\nclient = scope.client",
    stop=f"assert scope.ranks().height == {ENGINES}; scope.close()",
)


def start_s(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.splitlines()[-1])


def command_s(command, **options):
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True, **options)
    return time.perf_counter() - began


def show(measure, figures, unit, most=None):
    median, spread = statistics.median(figures), f"{min(figures):.2f} to {max(figures):.2f}"
    target = () if most is None else (f"at most {most} {unit}", median <= most)
    print_row(measure, f"{median:.2f} {unit}", spread, *target)


def main():
    launcher = find_launcher(ENGINES)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{Path(launcher.command[0]).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, **launcher.environment, "PATH": path, "IPYTHONDIR": folder}
        # An installed package has its bytecode. The first round writes it, and is not counted.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        options = {"env": env, "cwd": folder}
        pairs = [(start_s(BARE, **options), start_s(WATCHED, **options)) for _ in range(PAIRS + 1)]
        commands = {
            "import mpiscope": [sys.executable, "-c", "import mpiscope"],
            "mpiscope --help": [sys.executable, "-m", "mpiscope", "--help"],
        }
        times = {
            name: [command_s(command, **options) for _ in range(COMMAND_RUNS + 1)][1:]
            for name, command in commands.items()
        }
    print_heading(f"Starting, in a new Python on {launcher.mpi}: median and range")
    show(f"bare cluster of {ENGINES}", [bare for bare, _ in pairs[1:]], "s")
    show(f"mpiscope.start({ENGINES})", [watched for _, watched in pairs[1:]], "s")
    ratios = [watched / bare for bare, watched in pairs[1:]]
    show(f"ratio in {PAIRS} pairs", ratios, "times", RATIO_TARGET)
    for name, figures in times.items():
        show(name, figures, "s", COMMAND_TARGET_S)


if __name__ == "__main__":
    main()
