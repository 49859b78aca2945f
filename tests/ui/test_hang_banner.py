"""The banner and the Diagnosis view of hung engines, and the Restart button, in a browser."""

from playwright.sync_api import expect

import mpiscope
from mpiscope.dashboard.views import VIEWS

HANG = """\
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 1:
    raise ValueError("<img src=x>")
MPI.COMM_WORLD.recv(source=1)
"""


def test_the_banner_explains_a_hang_and_restarts_the_engines(mpi, page, tmp_path, wait_until):
    with mpiscope.start(2, output=tmp_path / "run") as scope:
        url = scope.url
        page.goto(url)
        cell = scope.client[:].execute(HANG, block=False)
        banner = page.get_by_role("alert")
        expect(banner).to_contain_text("it raised ValueError (<img src=x>) at line 4")
        expect(page.get_by_text(VIEWS["overview"].help_text)).to_be_visible()
        banner.get_by_role("button", name="Diagnosis").click()
        expect(page.locator(".graph circle")).to_have_count(2)
        expect(page.locator(".graph polygon")).to_have_count(1)
        waiting = page.locator("section", has_text="Rank 0: Mprobe")
        expect(waiting.get_by_role("cell", name="MPI_Barrier", exact=True)).to_be_visible()
        expect(waiting.locator(".frames")).to_contain_text("recv(source=1)")
        failed = page.locator("section", has_text="Rank 1: raised").locator(".frames")
        expect(failed).to_contain_text("raise ValueError", use_inner_text=True)
        expect(failed).not_to_contain_text("interactiveshell.py", use_inner_text=True)
        failed.get_by_text("of IPython").click()
        expect(failed).to_contain_text("interactiveshell.py", use_inner_text=True)

        page.locator(".finding .pick").first.click()
        expect(page.get_by_role("button", name="Clear Suspected missing rank")).to_be_visible()
        page.get_by_role("tab", name="Overview").click()
        expect(page.get_by_role("button", name="rank 1", pressed=True)).to_be_visible()
        expect(page.get_by_role("button", name="line 5", pressed=True)).to_be_visible()
        tiles = page.get_by_text("MPI calls", exact=True)
        page.evaluate("scrollTo(0, 0)")
        under_the_banner = tiles.bounding_box()["y"]

        banner.get_by_role("button", name="Restart").dblclick()
        wait_until(cell.ready, 60, "the blocked cell's release")
        expect(banner).to_be_hidden()
        assert tiles.bounding_box()["y"] == under_the_banner
        # The lock is the restart's own, so this waits for the new engines.
        with scope._lifecycle:
            assert scope.client[:].apply_sync(abs, -1) == [1, 1]
        assert scope.ranks()["generation"].to_list() == [0, 0, 1, 1]
        assert scope.url == url
    errors = mpiscope.open(tmp_path / "run").ranks()["error"]
    assert errors.to_list() == [None, "ValueError: <img src=x>", None, None]
