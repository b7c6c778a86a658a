"""The page in a real browser. It never shows as live what is not, and always says why."""

import json
import re
import shutil
import signal
import urllib.request
from contextlib import closing
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

import apex as library
from apex.errors import ApexError
from apex.report.board import Board, RunWatcher
from apex.report.recorder import RunRecorder
from apex.run.catalog import remove
from apex.run.folder import Label, RunFolder
from apex.store.connection import Store
from tests.support import level_envs
from tests.support.cli import run_here
from tests.support.pages import chart, report_data
from tests.support.processes import QUICK, QUICK_SETTINGS, wait_for
from tests.support.runs import claim, create_run, report_episodes

ON_LEVELS = ["--env=Levels-v0", f"--import={level_envs.__file__}", *QUICK, "--set=env.kwargs.pause=2e-3"]
ATTACK = "</script><img src=x onerror=\"document.title='ran'\">\x1b[2J"
RATES = {f"{rate}_per_second": 77 for rate in ("produced", "received", "consumed")}

expect.set_options(timeout=90_000)


@pytest.fixture
def page():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("there is no Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )
        page = browser.new_page()
        page.set_default_timeout(90_000)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1", "file:")) or faults.append(sent.url))
        yield page
        assert not faults


def serve(apex, *arguments, port=0, **options):
    monitor = apex.start("monitor", "--serve", f"--port={port}", *arguments, **options)
    monitor.says("serving")
    return monitor, re.search(r"http://\S+", monitor.output)[0]


def says(page, text):
    expect(page.locator("body")).to_contain_text(text, use_inner_text=True)


def live_run(store, name):
    run = create_run(store, name)
    learner = claim(run, "learner")
    learner.publish(run.manifest.state())
    learner.report(RATES)
    return run, learner


def test_values_can_be_read_and_zoomed_and_users_texts_stay_text(apex, store, page):
    run, learner = live_run(store, apex.name)
    actor = claim(run, "actor 0")
    for value in (1000.0, 1000.1, 1000.3):
        episode = {"actor": 0, "return": value, "length": 1, "info_<i>won": 1}
        actor.report({"error": ATTACK}, env_steps=500, events=[episode])
    learner.report(RATES, stream="metrics", events=[{"action_0": 1, "action_1": 0}])
    actor.release()
    monitor, url = serve(apex, "--out=seen")
    with pytest.raises(OSError, match="403"):
        urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "elsewhere.invalid"}))
    page.goto(f"{url}?a=1")
    says(page, re.compile(r"actor 0\s+gone since \d{4}.*it has exited, last error: </script><img"))
    says(page, "info_<i>won")
    assert (page.locator("img, i").count(), page.title()) == (0, f"{apex.name} (CartPole-v1)")

    plot = page.locator('figure[data-key="return"] .plot')
    expect(plot.locator(".ytick").first).to_be_attached()
    ticks = plot.locator(".ytick").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 2
    box = plot.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 5, box["y"] + 10)
    expect(plot.locator(".hovertext")).to_contain_text(re.compile(r"1,000\.3.*at 1,500"))
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 12, steps=5)
    page.mouse.up()
    page.get_by_text("last error").select_text()
    actor = claim(run, "actor 1")
    report_episodes(actor, [5])
    says(page, "actor 1")
    assert plot.evaluate("plot => plot.layout.xaxis.range[0]") > 500
    assert "last error" in page.evaluate("getSelection().toString()")

    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    assert page.get_by_text("last error").bounding_box()["width"] > 200
    monitor.signal(signal.SIGTERM)
    monitor.ends(143)
    says(page, "stale, since the monitor has stopped")
    page.goto((apex.folder / "seen" / "report.html").as_uri())
    says(page, re.compile(r"This report was written on .*unfinished", re.DOTALL))
    expect(plot.locator(".ytick").first).to_be_attached()
    assert "produced" not in page.inner_text("#runs") and page.locator("img, i").count() == 0


@pytest.mark.full
def test_the_page_follows_a_server_by_tcp_through_freezes_restarts_and_another_run(apex, own_server, page):
    where = ["--redis", own_server.url]
    monitor, url = serve(apex, *where)
    page.goto(url)
    says(page, f"there is no run named '{apex.name}' yet")
    with closing(Store(own_server.url, retry_timeout=30)) as store:
        run, learner = live_run(store, apex.name)
        wait_for(lambda: learner.report(RATES) or "77 produced" in page.inner_text("body"), "the rates")

        monitor.signal(signal.SIGSTOP)
        says(page, "stale, since the monitor does not answer")
        assert "77 produced" not in page.inner_text("body")
        monitor.popen.kill()
        remove(store, apex.name, replay_only=False)
        serve(apex, *where, port=url.rpartition(":")[2].strip("/"))
        says(page, f"there is no run named '{apex.name}' yet")

        run, learner = live_run(store, apex.name)
        report_episodes(claim(run, "actor 0"), [123])
        says(page, "123.0")
        says(page, "it fell silent")
    own_server.stop()
    says(page, re.compile(r"unknown since .*127\.0\.0\.1"))
    assert "actor 0" not in page.inner_text("body")


@pytest.mark.full
def test_the_page_follows_a_private_server_through_its_start_a_stop_a_finish_and_a_resume(apex, page):
    monitor, url = serve(apex, "run", private=True)
    page.goto(url)
    says(page, "there is no run in run yet")
    train = apex.start("train", *ON_LEVELS, "--out=run", "--steps=1e9", private=True)
    says(page, re.compile(r"running.*score\s+-1\.0.*produced", re.DOTALL))
    train.signal(signal.SIGINT)
    train.ends(130)
    says(page, re.compile(r"stopped since .*told to stop"))
    assert "produced" not in page.inner_text("#runs")
    (written,) = report_data(apex.folder / "run" / "report.html")["runs"]
    assert (written["state"], written["live_facts"]) == ("stopped", {}) and written["since"]

    apex.run("train", *ON_LEVELS, "--out=run", "--steps=100", private=True)
    says(page, re.compile("finished since .*budget"))
    apex.start("train", *ON_LEVELS, "--out=run", "--steps=1e9", private=True)
    says(page, re.compile(r"running.*produced", re.DOTALL))
    assert monitor.is_running


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"optimizer.learning_rate": 1e30}, "diverged"), ({"env.kwargs.level": "x"}, "failed 5 times")],
)
def test_a_run_that_fails_leaves_a_report_with_the_cause(apex, settings, cause):
    with pytest.raises(ApexError, match=cause):
        where = {"out": apex.folder / "run", "redis": apex.url, "run": apex.name, "imports": [level_envs.__file__]}
        library.train("Levels-v0", settings=QUICK_SETTINGS | settings, serial=True, **where)
    (written,) = report_data(apex.folder / "run" / "report.html")["runs"]
    assert written["state"] == "failed" and cause in written["reason"]
    assert cause in apex.status()["reason"]


def test_the_live_curve_has_the_episodes_that_only_the_learners_folder_still_has(store, name, tmp_path):
    run, learner = live_run(store, name)
    folder = RunFolder(tmp_path)
    folder.adopt(Label(run.manifest.id, run.manifest.created, name, store.address))
    actor = claim(run, "actor 0")
    report_episodes(actor, [1, 2, 3])
    RunRecorder(run, folder, plot_every=1000).step()
    store.call("XTRIM", run.stream_key("episodes"), "MAXLEN", 0)
    report_episodes(actor, [10])

    def facts():
        with closing(RunWatcher(store.url, name, None)) as watcher:
            watcher.refresh()
            return watcher.view.facts

    assert "they lack 3 episodes" in facts()["curves"]
    learner.publish(replace(run.manifest, folder=str(tmp_path)).state())
    assert facts()["return"] == "4.0" and "curves" not in facts()


def test_several_runs_share_a_page_in_their_groups_without_their_secrets(apex):
    for name, level, seed in [("a0", 1, 0), ("a1", 1, 1), ("b", 2, 0)]:
        settings = QUICK_SETTINGS | {"env.kwargs.level": level, "env.kwargs.fails_with": "hunter2"}
        where = {"out": apex.folder / "runs" / name, "redis": apex.url, "run": apex.name + name}
        library.train(
            "Levels-v0", settings=settings, seed=seed, steps=300, serial=True, imports=[level_envs.__file__], **where
        )
    for _ in range(2):
        run_here("plot", apex.folder / "runs", "--out", apex.folder / "all.html")
    assert b"hunter2" not in (apex.folder / "all.html").read_bytes() + (apex.folder / "runs/b/report.html").read_bytes()
    data = report_data(apex.folder / "all.html")
    assert [(each["role"], each["y"][-1]) for each in chart(data, "return")] == [("seed", -1)] * 2 + [
        ("line", -1),
        ("line", -2),
    ]
    assert [each["y"] for each in chart(data, "score") if each["role"] == "delivered"] == [[-1], [-1], [-2]]

    with closing(Board([apex.folder / "runs"], apex.url, None)) as board:
        board.refresh()
        live = json.loads(board.data(""))
    assert [(run["group"], run["state"]) for run in live["runs"]] == [
        (run["group"], "finished") for run in data["runs"]
    ]
    assert json.loads(board.data(live["version"]))["charts"] is None
