"""A page says only what is still so. These run on each MPI, and follow one scope to its end."""

import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

import mpiscope

pytestmark = pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")

WAIT_FOR = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.02)"
DEADLOCK = "world.Recv(bytearray(1), 1 - world.rank)"
UNTIL_TOLD = Path(__file__).parents[1] / "programs" / "until_told.py"
# Whether a click on the middle of an element would reach it, and not the header above it.
UNCOVERED = """(element) => {
    const {x, y, width, height} = element.getBoundingClientRect()
    return element.getRootNode().elementFromPoint(x + width / 2, y + height / 2) === element
}"""


@pytest.fixture(scope="module")
def scope(mpi, tmp_path_factory):
    output = tmp_path_factory.mktemp("status") / "a <run>"
    with mpiscope.start(2, output=output) as scope:
        scope._collector.update_info({"hang_after_s": 0.5})
        cell(scope, "from mpi4py import MPI\nworld = MPI.COMM_WORLD").get(60)
        yield scope


@pytest.fixture(scope="module")
def page(scope, new_page):
    with new_page(height=600) as page:
        page.goto(f"{scope.url}?view=variables")
        yield page


def cell(scope, code):
    return scope.client[:].execute(code, block=False)


def state(page):
    return page.locator(".state:visible")


def shown(page, text):
    return page.get_by_text(text).locator("visible=true")


def find_cvar(page, name):
    page.get_by_label("Search names").fill(name)
    expect(shown(page, "cvars; search for others")).to_have_count(0)
    row = page.locator(f"tr:has(code[data-key={name}])")
    expect(row).to_be_visible()
    return row


def test_the_editor_opens_in_sight_and_follows_its_write(scope, page, mpi, tmp_path, wait_until):
    openmpi = mpi.vendor == "Open MPI"
    fixed = find_cvar(page, "btl_self_eager_limit" if openmpi else "MPIR_CVAR_CH4_NETMOD")
    expect(fixed).to_contain_text("at launch only")
    assert fixed.get_by_role("button").count() == 0

    page.get_by_label("Search names").fill("")
    expect(shown(page, "cvars; search for others")).to_be_visible()
    name = "coll_adapt_bcast_max_send_requests" if openmpi else "MPIR_CVAR_BCAST_MIN_PROCS"
    change = find_cvar(page, name).get_by_role("button", name="Change")
    # The editor's place, above the table, is then out of sight.
    change.evaluate("button => button.scrollIntoView({block: 'center'})")
    change.click()
    value = page.get_by_role("textbox", name="New value")
    expect(value).to_be_in_viewport(ratio=1)
    page.wait_for_function(UNCOVERED, arg=value.element_handle())

    value.fill("31")
    value.press("Enter")
    expect(shown(page, "Written, and read back. 31 on ranks 0 and 1")).to_be_visible()
    value.fill("32")
    expect(shown(page, "Written, and read back.")).to_have_count(0)

    running = cell(scope, WAIT_FOR.format(str(tmp_path / "go")))
    try:
        wait_until(lambda: (scope.ranks()["state"] == "computing").all())
        value.press("Enter")
        expect(shown(page, "The write is pending. 32")).to_contain_text("end of the cell")
    finally:
        (tmp_path / "go").touch()
    running.get(60)
    expect(shown(page, "Written, and read back. 32")).to_be_visible()
    expect(shown(page, "The write is pending")).to_have_count(0)
    assert scope.cvars().filter(name=name)["value"].to_list() == ["32", "32"]


def test_a_watch_that_has_stopped_says_so(scope, page):
    name, variable = "mpiscope_pending_requests", page.get_by_role("combobox", name="Variable")
    variable.select_option(f"{name} (level)")
    expect(page.locator(".banner code:visible")).to_contain_text(name)
    page.get_by_role("button", name="Stop watching").click()
    expect(shown(page, "stopped, last read at")).to_be_visible()
    expect(shown(page, "rank 1: 0 when it stopped")).to_be_visible()
    page.get_by_role("button", name="Watch", exact=True).click()
    expect(shown(page, "stopped")).to_have_count(0)


def test_a_watch_names_its_communicator(scope, page, mpi):
    if mpi.vendor != "Open MPI":
        pytest.skip(f"{mpi.vendor} has no bound pvar")
    name, comms = (
        "pml_ob1_unexpected_msgq_length",
        page.get_by_role("combobox", name="Add a watch on"),
    )
    cell(scope, "halo = world.Dup()\nhalo.Set_name('<halo>')").get(60)
    page.get_by_role("combobox", name="Variable").select_option(f"{name} (size, MPI_COMM_WORLD)")
    comms.select_option("<halo>")
    page.get_by_role("button", name="Watch on <halo>").click()
    expect(page.locator(".banner code:visible")).to_have_text(f"{name} (size, <halo>)")
    assert set(scope.pvars().filter(name=name, object="<halo>")["rank"]) == {0, 1}
    cell(scope, "halo.Free()").get(60)
    expect(shown(page, "Its communicator was freed.")).to_be_visible()
    expect(comms.locator("option")).to_have_text(["MPI_COMM_SELF"])


def test_a_hang_that_clears_says_so(scope, page, tmp_path):
    slow = WAIT_FOR.format(str(tmp_path / "go")).replace("while", "while world.rank and")
    running = cell(scope, f"{slow}\nworld.Barrier()")
    try:
        expect(page.get_by_role("alert")).to_contain_text("Rank 1")
    finally:
        (tmp_path / "go").touch()
    running.get(60)
    expect(shown(page, "The hang has cleared. Rank 0 went on.")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_restart_ends_the_cell_the_hang_and_the_pending_write(
    scope, page, open_view, monkeypatch
):
    cell(scope, f"import mpiscope\nwith mpiscope.region('stuck'): {DEADLOCK}")
    expect(page.get_by_role("alert")).to_contain_text("eadlock")
    page.get_by_role("button", name="Write").click()
    expect(shown(page, "The write is pending.")).to_be_visible()
    # The restart stands still between the old engines and the new, however slow the browser is.
    seen, go_on = threading.Event(), scope._collector.next_generation
    monkeypatch.setattr(scope._collector, "next_generation", lambda: (seen.wait(), go_on()))
    try:
        page.get_by_role("button", name="Restart").click()
        expect(state(page)).to_have_text("Restarting")
        assert page.get_by_role("button", name="Restart").count() == 0
    finally:
        seen.set()
    expect(shown(page, "The hang has cleared. The engines were restarted.")).to_be_visible()
    expect(state(page)).to_have_text("● Live")
    expect(shown(page, "The write was cancelled.")).to_be_visible()
    open_view(page, "overview")
    expect(page.get_by_role("cell", name="stuck unfinished after")).to_be_visible()
    assert shown(page, "running for").count() == 0


@pytest.mark.any_mpi
def test_a_reload_keeps_the_view_and_the_filter(page, open_view):
    open_view(page, "call_sites")
    show = page.get_by_role("combobox", name="Show")
    show.select_option("Region: cell 1")
    page.get_by_label("Ranks", exact=True).fill("1")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"\?view=call_sites&region=cell\+1&ranks=1$"))
    page.reload()
    expect(page.get_by_role("button", name="Clear rank 1")).to_be_visible()
    expect(page.get_by_role("tab", name="Call sites", selected=True)).to_be_visible()
    expect(show).to_have_value("Region: cell 1")


def assert_finished(page, path):
    notice = page.get_by_text("The dashboard has closed")
    expect(notice).to_be_in_viewport(ratio=1)
    expect(notice).to_contain_text(f"mpiscope view {shlex.quote(str(path))}")
    assert state(page).all_inner_texts() == ["Finished"]
    calls = f"{mpiscope.open(path).profile()['calls'].sum():,}"
    assert f" {calls} calls" in page.locator(".status").inner_text()
    assert page.get_by_role("alert").count() == 0
    assert page.get_by_role("button", name="Restart").count() == 0
    assert page.get_by_role("tab", name="Timeline").is_disabled()
    return calls


def test_closing_the_scope_finishes_its_page(scope, page):
    cell(scope, f"from mpi4py import MPI\nworld = MPI.COMM_WORLD\n{DEADLOCK}")
    expect(page.get_by_role("alert")).to_contain_text("eadlock")
    scope.close()
    assert_finished(page, scope.path)
    expect(shown(page, "When the run ended:")).to_be_visible()


@pytest.mark.any_mpi
def test_the_end_of_mpiscope_run_finishes_its_page(mpi, new_page, tmp_path):
    stop, path = tmp_path / "stop", tmp_path / "run"
    words = ["run", "-n", "1", "-o", path, "--", sys.executable, UNTIL_TOLD, stop]
    command = [sys.executable, "-m", "mpiscope", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run, new_page() as page:
        try:
            page.goto(next(line for line in run.stderr if "dashboard is at" in line).split()[-1])
            expect(state(page)).to_have_text("● Live")
        finally:
            stop.touch()
        assert run.wait(60) == 0
        calls = assert_finished(page, path)
        expect(page.locator('[data-tile="MPI calls"]')).to_have_text(calls)
