"""Clean installations outside the checkout, and a container's limits to use them under."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = ROOT / ".venv" / "builder" / "bin" / "uv"
LESSONS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))

# Namespaces with no network but loopback, and the shared memory that Docker gives by default.
CONFINED = [
    *("unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])),
    *("sh", "-ec", 'ip link set lo up; mount -t tmpfs -o size=64m shm /dev/shm; exec "$@"', "sh"),
]


class Laptop:
    """A home folder with its own environment, `env`, and nothing of the checkout on its paths."""

    def __init__(self, home, wait_until):
        self.home, self.bin = home, home / "env" / "bin"
        self.token, self._wait_until = secrets.token_hex(), wait_until
        ours = ("PYTHON", "JUPYTER", "MPI", "VIRTUAL_ENV")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            f"JUPYTER_{kind}_DIR": str(home / ".jupyter") for kind in ("CONFIG", "DATA", "RUNTIME")
        }

    def run(self, *command, confined=False, cwd=None):
        """What a command prints. It has to succeed."""
        done = subprocess.run(
            [*(CONFINED if confined else ()), *command],
            cwd=cwd or self.home,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, requirement):
        self.run(UV, "venv", "--python", sys.executable, "env")
        self.run(UV, "pip", "install", "-p", "env", "-c", ROOT / "constraints.txt", requirement)

    @contextlib.contextmanager
    def lab(self):
        """`mpiscope lab`, confined. Gives the address of Jupyter's port, the one way in."""
        with contextlib.ExitStack() as endings:
            # Not in the home folder, since a socket's path has at most 107 bytes.
            sock = Path(endings.enter_context(tempfile.TemporaryDirectory())) / "jupyter"
            command = [self.bin / "mpiscope", "lab", "--no-browser", f"--sock={sock}"]
            environment = self.environment | {"JUPYTER_TOKEN": self.token}
            server = subprocess.Popen([*CONFINED, *command], cwd=self.home, env=environment)
            endings.enter_context(server)
            endings.callback(end, server)
            self._wait_until(lambda: sock.exists() or server.poll() is not None, 120, "JupyterLab")
            assert server.poll() is None
            yield f"http://127.0.0.1:{endings.enter_context(published(sock))}"

    def check(self):
        """`mpiscope demo` and `mpiscope lab` work, with no network and little shared memory."""
        python = self.bin / "python"
        self.run(self.bin / "mpiscope", "demo", "--duration", "1", "-o", "demo", confined=True)
        where, include, pairs = self.run(python, "-c", _ASK).splitlines()
        assert Path(where).is_relative_to(self.home)
        assert (Path(include) / "mpiscope_tool.h").is_file()
        assert pairs == "[(0, 1), (1, 0), (1, 2), (2, 1), (2, 3), (3, 2)]"
        with self.lab() as address:
            reply = urllib.request.urlopen(f"{address}/api/contents?token={self.token}", timeout=60)
            served = [entry["name"] for entry in json.load(reply)["content"]]
        assert LESSONS
        assert sorted(name for name in served if name.endswith(".ipynb")) == LESSONS


_ASK = """
import mpiscope
print(mpiscope.__file__, mpiscope.get_include(), sep="\\n")
print(sorted(mpiscope.open("demo").comm_matrix().select("source", "dest").rows()))
"""


def end(server):
    """Jupyter can hang as it shuts down. Its kernels end when it has gone."""
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(10)
    server.kill()


@contextlib.contextmanager
def published(sock):
    """A port on loopback that leads to a Unix socket, as `docker run -p` leads to a port."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as inner:
                inner.connect(str(sock))
                threading.Thread(target=copy, args=(self.request, inner), daemon=True).start()
                copy(inner, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@pytest.fixture(scope="session")
def wheel(missing):
    built = list((ROOT / "dist").glob("mpiscope-*.whl"))
    if len(built) != 1 or not UV.exists():
        missing("there is no wheel in dist/; `make wheel` builds it")
    return built[0]


@pytest.fixture
def laptop(wheel, tmp_path, wait_until, missing):
    trial = subprocess.run([*CONFINED, "true"], capture_output=True, text=True)
    if trial.returncode:
        missing(f"cannot make namespaces: {trial.stderr}")
    home = tmp_path / "home"
    home.mkdir()
    yield Laptop(home, wait_until)
    # An environment takes a gigabyte, and pytest keeps the folders of its last runs.
    shutil.rmtree(home)
