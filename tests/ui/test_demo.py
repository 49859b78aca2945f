"""`mpiscope demo`, switched through every scene from its dashboard."""

import re
import signal
import subprocess
import sys

import polars as pl
import pytest
from playwright.sync_api import expect

import mpiscope
from mpiscope.demo.scenes import ENGINES

pytestmark = pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")


@pytest.fixture
def demo(mpi, tmp_path):
    options = ["-o", tmp_path / "run", "--audience-address", "127.0.0.1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "mpiscope", "demo", *options], **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def page(new_page):
    with new_page() as page:
        yield page


@pytest.mark.timeout(480)
def test_the_teacher_switches_through_every_scene(demo, page, tmp_path, wait_until):
    page.goto(demo.stdout.readline().strip())
    audience_url = next(line for line in demo.stderr if "audience's link" in line).split()[-1]
    assert page.request.get(audience_url + "static/js/bokeh.min.js").ok
    assert audience_url not in page.url
    run = mpiscope.open(tmp_path / "run")

    def shows(region, view):
        expect(page.get_by_role("tab", name=view)).to_have_attribute("aria-selected", "true")
        expect(page.locator("select[aria-label=Show]")).to_have_value(f"Region: {region}")

    def switch(scene, view, region=None):
        page.get_by_role("group", name="Scene").get_by_role("button", name=scene).click()
        shows(region or scene.lower(), view)

    def tools():
        stacks = run.stacks().filter(pl.col("generation") == pl.max("generation"), rank=1)
        return stacks.sort("position")["tool"].to_list()[1:]

    def await_checks(scene, count):
        """Waits until each rank has made so many of the solver's checks in the scene."""

        def ranks_done():
            checks = run.profile(region=scene).filter(function="MPI_Allreduce")
            return checks.filter(pl.col("calls") >= count).height

        wait_until(lambda: ranks_done() == ENGINES, 120, f"{count} checks in {scene}")

    shows("healthy", "Timeline")
    await_checks("healthy", 1)
    assert len(run.comm_matrix(region="healthy")) == 6

    switch("Imbalanced", "Source")
    expect(page.locator("tr:visible", has_text="math.exp").first).to_contain_text("rank 2")
    await_checks("imbalanced", 2)
    waits = run.waits(region="imbalanced").group_by("caused_by").agg(pl.sum("wait_ns"))
    assert waits.top_k(1, by="wait_ns")["caused_by"].to_list() == [2]

    switch("Deadlocked", "Diagnosis")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("deadlock", re.IGNORECASE))
    switch("Stacked tools", "Tool stack")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert run.ranks()["generation"].max() == 1
    assert tools() == ["count_sends", "sync_sends", "delay"]
    expect(page.get_by_role("heading", name="Rank 1 differs")).to_be_visible()
    await_checks("stacked tools", 1)
    counted_ns = run.calls(region="stacked tools").filter(function="MPI_Allreduce")["end_ns"].min()

    def samples():
        return run.pvars().filter(pl.col("time_ns") > counted_ns, name="halo_sends")["value"]

    wait_until(lambda: len(samples()), what="a sample of the tool's pvar")
    assert samples().min() > 0

    switch("Dropping", "Dropped")
    assert tools() == []
    await_checks("dropping", 2)
    assert run.drops().filter(pl.col("rank") % 2 == 1, stage="ring")["count"].sum() > 10_000
    expect(page.locator(".badge")).to_contain_text("calls dropped")

    switch("Healthy", "Timeline", "healthy, take 2")
    demo.send_signal(signal.SIGINT)
    assert demo.wait(60) == 0
    expect(page.locator(".state:visible")).to_have_text("Finished")
