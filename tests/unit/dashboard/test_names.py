"""How files and a call's peers are named."""

import runpy
from pathlib import Path

import polars as pl

import mpiscope
from mpiscope._wording import distinct_names
from mpiscope.analysis.query import peers
from mpiscope.analysis.report import build_report
from mpiscope.cli.report_text import print_report
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES, Flag, Op
from mpiscope.recording.writer import Writer


def test_files_that_share_a_name_get_the_folders_that_tell_them_apart():
    files = ["/a/src/utils.py", "/b/src/utils.py", "/a/io/utils.py", "/a/main.py", "cell 3", None]
    assert distinct_names([*files, "/a/main.py", "utils.py"]) == {
        "/a/src/utils.py": "a/src/utils.py",
        "/b/src/utils.py": "b/src/utils.py",
        "/a/io/utils.py": "io/utils.py",
    }


def test_a_hang_in_one_of_two_files_of_a_name_says_which(tmp_path, draw):
    simulated = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "simulated.py")
    job = simulated["Job"](3, 1, 3 * 10**9)
    ranks, writer = simulated["Ranks"](job, range(3)), Writer(tmp_path, job.info, 2**24)
    definitions = job.definitions()
    files = pl.Series(["/a/mesh/utils.py"] * 4 + ["/a/io/utils.py"])
    definitions["sites"] = definitions["sites"].with_columns(file=files)
    for tables in (definitions, ranks.work(), ranks.hang(), ranks.hang()):
        simulated["give"](writer, tables)
    writer.close(ranks.now_ns)
    assert "Recv (io/utils.py, line 15)" in mpiscope.open(tmp_path).diagnose()[0].message
    shown = draw(tmp_path, "diagnosis").text
    assert " utils.py" not in shown
    assert "MPI_Waitall to ranks 1 and 2; from ranks 1 and 2; tags 0 and 1 mesh/utils.py" in shown


def test_the_terminal_tells_files_apart_and_keeps_line_numbers(empty, capsys):
    files = ["/a/mesh/utils.py", "/a/io/utils.py", f"/a/{'long' * 40}.py"]
    call = {"line": 17, "call": "Send", "code": "comm.Send(x, 1)", "calls": 1}
    call |= {"total_ns": 5, "bytes": 8}
    report = build_report(Reader(empty).snapshot())
    top = {"call_sites": [call | {"file": file} for file in files], "waits": []}
    print_report(report | {"by_method": top})
    printed = capsys.readouterr().out
    for place in ("mesh/utils.py", "io/utils.py", "long.py"):
        assert f"{place}, line 17" in printed


def test_a_call_names_the_peers_of_its_own_operations_only():
    operations = [
        (Op.RECEIVE, Flag.NUMBERS, 90, 9),
        (Op.RECEIVE, Flag.COMPLETES | Flag.CANCELLED, 91, 9),
        (Op.SEND, Flag.COMPLETES, None, None),
        (Op.COLLECTIVE, Flag.COMPLETES | Flag.PERSISTENT, 5, 1031),
        (Op.SEND, Flag.COMPLETES, 1, 3),
        *((Op.RECEIVE, Flag.COMPLETES, peer, 4) for peer in range(0, 20, 2)),
    ]
    call = {"generation": 0, "rank": 0, "thread": 0, "seq": 7}
    rows = [
        call | {"op": int(op), "flags": int(flags), "peer": peer, "tag": tag}
        for op, flags, peer, tag in operations
    ]
    records = pl.from_dicts([*rows, rows[-1] | {"seq": 8, "peer": 92}], TABLES["records"].columns)
    [named] = peers.of_returned(records.head(1), records).to_dicts()
    assert peers.phrases(named) == [
        "to rank 1",
        "from ranks 0, 2, 4, 6, 8, 10, 12, 14, 16 and 18",
        "root rank 5",
        "tags 3 and 4",
    ]
