"""Programs as people keep them: odd paths, line ends and encodings, and no Python at all."""

import html
import json

import pytest

from mpiscope.analysis.finding import Site
from mpiscope.cli.report import report
from mpiscope.dashboard.page.report import report_page
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.recording.reader import Reader

MAIN = """\
# coding: latin-1
from mpi4py import MPI
import marked, japanese
MPI.COMM_WORLD.Barrier()  # déjà vu
raise ValueError("très <b>mal</b>")  # à la fin
"""
MODULE = "{}from mpi4py import MPI\n\f\nMPI.COMM_WORLD.Barrier()  # {}\n"
PROGRAM = """\
#include <mpi.h>
/* Écrit à Besançon */
int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Barrier(MPI_COMM_WORLD); /* fin */
    return MPI_Finalize();
}
"""
LINES = {
    ("l'été 2.py", 4): "MPI.COMM_WORLD.Barrier()  # déjà vu",
    ("marked.py", 3): "MPI.COMM_WORLD.Barrier()  # Grüße",
    ("japanese.py", 4): "MPI.COMM_WORLD.Barrier()  # 同期",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("sources") / "mes données & <b>"
    path.mkdir()
    return path


@pytest.fixture(scope="module")
def run(mpi, folder):
    main = folder / "l'été 2.py"
    main.write_text(MAIN, "latin-1", newline="\r\n")
    (folder / "marked.py").write_text(MODULE.format("", "Grüße"), "utf-8-sig", newline="\r\n")
    (folder / "japanese.py").write_text(MODULE.format("# coding: shift_jis\n", "同期"), "shift_jis")
    return mpi.watch(main, ranks=1, output=folder / "résultat 1").recording


@pytest.fixture(scope="module")
def compiled(mpi, folder):
    source = folder / "l'été.c"
    source.write_text(PROGRAM, "latin-1", newline="\r\n")
    return mpi.record(mpi.compile(source), ranks=1)


def test_tables_have_each_line_as_it_was_written(run, folder):
    found = run.profile().filter(function="MPI_Barrier")["file", "line", "code"].rows()
    assert set(found) == {(str(folder / name), line, code) for (name, line), code in LINES.items()}


def test_the_recording_has_the_text_of_each_file(run, compiled, folder):
    assert dict(run._snapshot().table("sources").rows()) == {
        str(folder / "l'été 2.py"): MAIN,
        str(folder / "marked.py"): MODULE.format("", "Grüße"),
        str(folder / "japanese.py"): MODULE.format("# coding: shift_jis\n", "同期"),
    }
    text = PROGRAM.encode("latin-1").decode(errors="replace")
    assert compiled._snapshot().table("sources").rows() == [(str(folder / "l'été.c"), text)]


def test_views_show_them(run, draw, folder):
    main = str(folder / "l'été 2.py")
    shown = draw(run.path, "call_sites").text
    for (name, line), code in LINES.items():
        assert f"{name}, line {line} {' '.join(code.split())}" in shown
    shown = draw(run.path, "source", focus=Focus(lines=(Site(main, 4),)))
    assert any([*each.text.values()] == MAIN.splitlines() for each in shown.result.listings)
    shown = draw(run.path, "overview").text
    assert "raised ValueError: très <b>mal</b> (l'été 2.py, line 5)" in shown
    assert "# à la fin" in shown


def test_reports_show_them(run, folder, capsys):
    report([run.path], as_json=True)
    sites = json.loads(capsys.readouterr().out)["call_sites"]
    assert set(LINES.values()) <= {site["code"] for site in sites}
    report([run.path])
    assert "l'été 2.py" in capsys.readouterr().out
    page = report_page(Reader(run.path).snapshot(), None, iter)
    assert all(html.escape(text) in page for text in (*LINES.values(), str(folder), "résultat 1"))
    assert "données & <b>" not in page


def test_a_compiled_program_has_its_lines(compiled, draw):
    shown = draw(compiled.path, "call_sites").text
    assert "l'été.c, line 5 MPI_Barrier(MPI_COMM_WORLD); /* fin */" in shown


@pytest.mark.parametrize(("name", "cards"), [("overview", 1), ("variables", 0), ("sessions", 0)])
def test_only_the_cards_that_need_python_say_so(compiled, draw, name, cards):
    assert draw(compiled.path, name).text.count("Python, and these ranks") == cards
