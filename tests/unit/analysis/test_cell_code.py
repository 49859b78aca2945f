"""A finding quotes the code of each line of a cell that it names."""

import polars as pl
import pytest

from mpiscope.analysis.cell_code import with_code
from mpiscope.analysis.finding import advice
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

SITES = [
    ("cell 4", 3, "comm.Barrier()"),
    ("cell 4", 31, "x" * 100),
    ("earlier cell 4", 3, "comm.Bcast(a)"),
    ("cell 5", 1, "comm.Send(a, 1)"),
    ("cell 5", 1, "comm.Recv(a, 0)"),
    ("app.py", 3, "comm.Barrier()"),
]
TRACEBACK = 'Traceback:\n  File "cell 4", line 2, in <module>\n    1 / rank\n    ~~^~~~~~\nError'
STACK = "  cell 4, line 9, in <module>\n    work()\n  cell 4, line 7, in work\n    sleep(9)"


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    rank = {"generation": 0, "rank": 0}
    error = {"error_file": "cell 4", "error_line": 2, "traceback": TRACEBACK}
    sample = {"time_ns": 0, "tid": 1, "kind": "python", "asleep": False, "parked": False}
    tables = {
        "sites": [
            {"site": number, "file": file, "line": line, "code": code}
            for number, (file, line, code) in enumerate(SITES)
        ],
        "ranks": [rank | {"state": "failed"} | error],
        "samples": [rank | sample | {"file": "cell 4", "line": 7, "stack": STACK}],
    }
    folder = tmp_path_factory.mktemp("cells")
    writer = Writer(folder, {"size": 1}, budget_bytes=2**22)
    for table, rows in tables.items():
        give = writer.replace if TABLES[table].latest else writer.append
        give(table, pl.from_dicts(rows, TABLES[table].columns))
    writer.close(1)
    return Reader(folder).snapshot()


@pytest.mark.parametrize(
    ("message", "quoted"),
    [
        ("in Barrier (cell 4, line 3).", "in Barrier (cell 4, line 3: `comm.Barrier()`)."),
        ("(earlier cell 4, line 3)", "(earlier cell 4, line 3: `comm.Bcast(a)`)"),
        ("(cell 4, line 31)", f"(cell 4, line 31: `{'x' * 59}…`)"),
        ("raised at cell 4, line 2.", "raised at cell 4, line 2 (`1 / rank`)."),
        (
            f"computing (cell 4, line 7)\n{STACK}",
            f"computing (cell 4, line 7: `sleep(9)`)\n{STACK}",
        ),
        ("cell 4, line 2; cell 4, line 2", "cell 4, line 2 (`1 / rank`); cell 4, line 2"),
        ("(cell 5, line 1), (cell 6, line 1)", "(cell 5, line 1), (cell 6, line 1)"),
        ("(app.py, line 3)", "(app.py, line 3)"),
    ],
)
def test_a_cells_line_is_quoted_once_if_its_code_is_known(snapshot, message, quoted):
    assert with_code(snapshot, advice("any", [0], [], 0, message)).message == quoted
