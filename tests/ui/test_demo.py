"""`mpiscope demo`, switched through every scene from its dashboard while an audience follows."""

import re
import signal
import subprocess
import sys

import polars as pl
import pytest
from playwright.sync_api import expect

import mpiscope
from mpiscope.protocol.demo import SceneRequest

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


@pytest.mark.timeout(480)
def test_the_teacher_switches_scenes_and_the_audience_cannot(demo, page, tmp_path, wait_until):
    page.goto(demo.stdout.readline().strip())
    audience_url = next(line for line in demo.stderr if "audience's link" in line).split()[-1]
    run = mpiscope.open(tmp_path / "run")

    def shows(page, region, view):
        expect(page.get_by_role("tab", name=view)).to_have_attribute("aria-selected", "true")
        expect(page.locator("select[aria-label=Show]")).to_have_value(f"Region: {region}")

    def switch(scene, view, region=None):
        page.get_by_role("group", name="Scene").get_by_role("button", name=scene).click()
        shows(page, region or scene.lower(), view)

    def tools():
        stacks = run.stacks().filter(pl.col("generation") == pl.max("generation"), rank=1)
        return stacks.sort("position")["tool"].to_list()[1:]

    shows(page, "healthy", "Overview")
    wait_until(lambda: len(run.comm_matrix(region="healthy")) == 6)

    def culprit():
        waits = run.waits(region="imbalanced").group_by("caused_by").agg(pl.sum("wait_ns"))
        return waits.top_k(1, by="wait_ns")["caused_by"].to_list()

    switch("Imbalanced", "Waits")
    wait_until(lambda: culprit() == [2])

    switch("Deadlocked", "Diagnosis")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("deadlock", re.IGNORECASE))
    switch("Stacked tools", "Tool stack")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert run.ranks()["generation"].max() == 1
    assert tools() == ["count_sends", "sync_sends", "delay"]
    wait_until(lambda: (run.pvars().filter(name="halo_sends")["value"] > 0).any())

    switch("Dropping", "Dropped")
    assert tools() == []
    wait_until(lambda: run.drops().filter(stage="ring", rank=1)["count"].sum() > 10_000)
    expect(page.locator(".badge")).to_contain_text("calls dropped")

    audience = page.context.new_page()
    audience.goto(audience_url)
    expect(audience.locator(".scenes")).to_contain_text("Dropping")
    expect(audience.locator(".scenes button")).to_have_count(0)
    # The server must refuse too, so the page is given the button that it lacks.
    audience.locator(".scenes").evaluate(
        """bar => {
            const button = bar.appendChild(document.createElement("button"))
            Object.assign(button.dataset, {action: "scene", scene: "deadlocked"})
            button.click()
        }"""
    )
    # Once the server has answered a later click, it has dealt with that one.
    audience.locator(".badge").click()
    shows(audience, "dropping", "Dropped")
    assert SceneRequest.from_info(run.info()) == SceneRequest("dropping")

    switch("Healthy", "Timeline", "healthy, take 2")
    shows(audience, "healthy, take 2", "Timeline")
    demo.send_signal(signal.SIGINT)
    assert demo.wait(60) == 0
