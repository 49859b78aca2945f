"""The examples of the README and the manual, run for real, from the top of each page down.

A page has a folder with `app.py` and its recording `app.mpiscope`, and one notebook kernel.

- `python` is a cell. A page that uses `scope` and makes none gets two engines that have run app.py.
- `sh` is a script. Its last line may be a command that serves until Ctrl-C.
- A block whose first line is a comment with only a file's name is saved as that file.
- `c` is compiled. `text`, `json` and blocks with no language are not examples.
- A block below `<!-- not run: REASON -->` is left out, and has to need what a test cannot give.
"""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from markdown_it import MarkdownIt
from nbclient import NotebookClient

import mpiscope
from mpiscope.launch.mpi.launcher import find_launcher

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
APP = ROOT / "tests" / "programs" / "app.py"

# Other machines and their launchers, listening beyond loopback, installing, and these tests.
BEYOND_A_TEST = re.compile(
    r"\b(srun|sbatch|salloc|slurm|ssh|hostfile|hub.address|docker|0\.0\.0\.0|pip|apt-get)\b|^make\b",
    re.IGNORECASE | re.MULTILINE,
)
FILE_NAME = re.compile(r"(?:# |/\* )([\w-]+\.\w+)(?: \*/)?\n")
SERVER = re.compile(r"^mpiscope (view|demo)\b.*\n\Z", re.MULTILINE)
ENGINES = """
if scope is None:
    scope = mpiscope.start(2)
    scope.client[:].execute(open("app.py").read(), block=True)
"""


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    left_out: bool


def blocks_of(page):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [
        Block(
            f"{page.name}, line {token.map[0] + 1}",
            token.info.strip(),
            token.content,
            bool(re.match(r"<!-- not run: \S.* -->", before.content)),
        )
        for before, token in itertools.pairwise(tokens)
        if token.type == "fence" and token.info.strip() not in ("", "text", "json")
    ]


def runnable(page):
    return [block for block in blocks_of(page) if not block.left_out]


def page_name(page):
    return page.name


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_only_what_cannot_run_here_is_left_out(page):
    for block in blocks_of(page):
        assert block.language in ("python", "sh", "c"), block.place
        assert block.left_out == bool(BEYOND_A_TEST.search(block.code)), block.place
        if block.left_out and block.language == "python":
            compile(block.code, block.place, "exec")
        if block.left_out and block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)


@pytest.fixture(scope="module")
def app_recording(mpi):
    return mpi.record(APP).path


class Reader:
    """Someone who tries a page's examples."""

    def __init__(self, mpi, folder, endings):
        self.mpi, self.folder, self.endings, self.kernel = mpi, folder, endings, None

    def follow(self, block):
        named = FILE_NAME.match(block.code)
        if named:
            (self.folder / named[1]).write_text(block.code)
        if block.language == "c":
            flags = ["-Wall", "-Werror", f"-I{mpiscope.get_include()}"]
            self.mpi.compile(block.code, shared=True, flags=flags)
        elif not named:
            {"python": self.run_cell, "sh": self.run_script}[block.language](block.code)

    def run_cell(self, code):
        if self.kernel is None:
            self.kernel = NotebookClient(nbformat.v4.new_notebook(), timeout=180)
            self.endings.enter_context(self.kernel.setup_kernel(cwd=str(self.folder)))
            self.endings.callback(self.execute, "if scope: scope.close()")
            self.execute("import mpiscope\nscope = None")
        if re.search(r"\bscope = |\bas scope:", code):
            self.execute("if scope: scope.close()")
        elif re.search(r"\bscope\.|^%%px", code):
            self.execute(ENGINES)
        self.execute(code)

    def execute(self, code):
        cells = self.kernel.nb.cells
        cells.append(nbformat.v4.new_code_cell(code))
        self.kernel.execute_cell(cells[-1], len(cells) - 1)

    def run_script(self, code):
        server = SERVER.search(code)
        with self.shell(SERVER.sub("", code)) as script:
            output = script.communicate(timeout=180)[0]
        assert script.returncode == 0, output
        if server:
            with self.shell(f"exec {server[0]}") as serving:
                try:
                    address = next(line for line in serving.stdout if line.startswith("http"))
                    assert urllib.request.urlopen(address.strip(), timeout=60).status == 200
                finally:
                    serving.send_signal(signal.SIGTERM)
            assert serving.returncode == 0

    def shell(self, code):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", code],
            cwd=self.folder,
            env={**os.environ, **find_launcher(4).environment, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=page_name)
def test_the_examples_work(page, mpi, app_recording, tmp_path):
    if mpi.vendor != "Open MPI":
        pytest.skip("the examples name Open MPI's variables")
    blocks = runnable(page)
    assert not [block.place for block in blocks if BEYOND_A_TEST.search(block.code)]
    shutil.copy(APP, tmp_path)
    if not any(re.search(r'(-o |output=")app\.mpiscope', block.code) for block in blocks):
        shutil.copytree(app_recording, tmp_path / "app.mpiscope")
    with contextlib.ExitStack() as endings:
        reader = Reader(mpi, tmp_path, endings)
        for block in blocks:
            try:
                reader.follow(block)
            except Exception as error:
                error.add_note(f"In the example at {block.place}")
                raise
