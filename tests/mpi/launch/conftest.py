"""A real notebook kernel, the real command line, and what either leaves behind."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel


class Footprint:
    """The descendants that a process has now, and the shared memory that they map."""

    def __init__(self, pid, without=()):
        self.processes = set(psutil.Process(pid).children(recursive=True)) - set(without)
        self.shared_memory = set()
        for process in self.processes:
            with contextlib.suppress(OSError):
                maps = Path(f"/proc/{process.pid}/maps").read_text()
                self.shared_memory |= set(re.findall(r"/dev/shm/\S+$", maps, re.MULTILINE))

    def remains(self):
        left = list(filter(os.path.exists, self.shared_memory))
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(" ".join(process.cmdline()))
        return left


class Kernel:
    def __init__(self, folder):
        self.manager, self._client = start_new_kernel(kernel_name="python3", cwd=str(folder))
        self.pid = self.manager.provisioner.pid
        self.run("%colors nocolor\n%xmode plain")

    def run(self, code, fails=False, on_output=lambda text: None):
        """Run a cell, and give its execution count and all that it printed."""
        text = []

        def collect(message):
            content = message["content"]
            text.append(content.get("text", ""))
            text.append(content.get("data", {}).get("text/plain", ""))
            text.extend(content.get("traceback", ()))
            on_output("".join(text))

        reply = self._client.execute_interactive(code, output_hook=collect, timeout=120)["content"]
        assert (reply["status"] != "ok") == fails, "".join(text)
        return reply["execution_count"], "".join(text)

    def value(self, expression):
        reply = self._client.execute(
            "", silent=True, user_expressions={"it": expression}, reply=True, timeout=120
        )
        answer = reply["content"]["user_expressions"]["it"]
        assert answer["status"] == "ok", answer
        return eval(answer["data"]["text/plain"])

    def begin(self, code):
        self._client.execute(code)

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="session")
def footprint():
    return Footprint


@pytest.fixture(scope="session")
def start_kernel(mpi):
    return lambda folder: contextlib.closing(Kernel(folder))


@pytest.fixture
def cli(mpi, tmp_path):
    """`cli(*words)` runs mpiscope to its end, and `cli.start(*words)` gives its Popen."""
    started = []

    def start(*words, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [sys.executable, "-m", "mpiscope", *map(str, words)],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            text=True,
            **{"start_new_session": True, **pipes, **options},
        )
        started.append(process)
        return process

    def run(*words, input="", **options):
        process = start(*words, **options)
        out, err = process.communicate(input, timeout=120)
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    run.start = start
    yield run
    for process in started:
        with process:
            process.kill()
