import shlex
import sys
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from apex.actor.writer import Flush, Writer
from apex.config.agents import AgentSettings
from apex.core.scheduler import Stopwatch
from apex.learner.metrics import MetricsReporter
from apex.report.history import History
from apex.report.run_view import view_of_status
from apex.report.text import evaluation_line, number_text, status_facts
from apex.run.status import read_status
from tests.support.runs import claim, create_run, report_episodes


def test_a_silent_actor_shows_for_how_long_and_keeps_its_rate_only_while_that_may_hold(store, name, monkeypatch):
    run, clock = create_run(store, name), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("apex.actor.writer.time", clock)
    claim(run, "learner")
    writer = Writer(claim(run, "actor 0"))
    writer.submit(Flush([], [], 16, [], {"steps_per_second": 8.0, "waiting_for": "the learner"}))

    def status_after(seconds):
        clock.monotonic = lambda: seconds
        writer.keep_alive()
        return read_status(run)

    assert status_facts(status_after(1))["actor 0"].startswith("8.0 steps/s")
    facts = status_facts(status := status_after(42))
    assert facts["actor 0"].startswith("0.0 steps/s, acts at random, has not stepped for 42 s, process")
    assert facts["running"].startswith("no actor has stepped for 42 s")
    assert "has not stepped for 42 s" in view_of_status(status, run.manifest, History()).live_facts["actor 0"]
    writer.submit(Flush([], [], 16, [], {"steps_per_second": 8.0}))
    assert read_status(run)["actors"][0]["seconds_without_step"] is None


@pytest.mark.parametrize(
    ("limits", "seconds_left", "shown"),
    [
        (["run.steps=6000"], None, "0:01:00"),
        (["run.steps=6000"], 8, "0:00:08"),
        (["run.steps=6000", "run.updates=300"], 100, "0:00:30"),
        ([f"run.steps={10**18}"], None, "over a year"),
    ],
)
def test_the_time_left_is_until_the_nearest_limit(store, name, limits, seconds_left, shown):
    run = create_run(store, name, *limits)
    claim(run, "actor 0")
    rates = {f"{rate}_per_second": 100 for rate in ("produced", "received", "consumed")}
    claim(run, "learner").report({**rates, "updates_per_second": 10, "seconds_left": seconds_left})
    assert status_facts(read_status(run)).get("time left") == shown


def test_an_advised_command_has_the_server_the_name_and_the_imports_of_the_run(store, name):
    run = create_run(store, name)
    run.manifest = replace(run.manifest, imports=("my sim.py",))
    claim(run, "learner").publish(run.manifest.state())
    assert (
        f"--id 0 --redis {shlex.quote(store.address)} --run {name} --import 'my sim.py'`" in read_status(run)["reason"]
    )


def test_episodes_that_have_all_returned_the_same_are_a_finding_until_one_differs(store, name):
    run = create_run(store, name)
    actor = claim(run, "actor 0")
    report_episodes(actor, [-200] * 499)
    assert not read_status(run)["findings"]
    report_episodes(actor, [-200])
    assert "all gave -200" in read_status(run)["findings"]["same_return"]
    report_episodes(actor, [500] * 100)
    assert not read_status(run)["findings"]


def test_a_key_of_info_that_no_episode_has_is_named(store, name):
    run = create_run(store, name, 'env.info_last=["won", "wno"]')
    claim(run, "actor 0").report({}, events=[{"actor": 0, "return": 1, "length": 1, "info_won": 0}] * 5)
    assert "under 'wno' in" in read_status(run)["findings"]["missing_info"]


def test_small_and_huge_returns_show_their_digits(store, name):
    values = (0, 0.02, -0.001234, 9.876, 475, 12345.67, sys.float_info.max)
    assert list(map(number_text, values)) == ["0.0", "0.02", "-0.00123", "9.88", "475.0", "12,345.7", "1.8e+308"]
    report_episodes(claim(run := create_run(store, name), "actor 0"), [0.02])
    assert status_facts(read_status(run))["return"] == "0.02"
    row = {"env_steps": 1, "episodes": 2, "mean_return": 0.02, "ci_low": 0.01, "ci_high": 0.03}
    assert evaluation_line(row).endswith("mean return 0.02 (95% interval 0.01 to 0.03)")


def test_the_learner_reports_whatever_its_metrics_are(store, name, caplog):
    dataset = SimpleNamespace(diagnostics=lambda: {"largest_return": None})
    run = create_run(store, name)
    updater = SimpleNamespace(stopwatch=Stopwatch("update"), dataset=dataset, metrics=deque())
    learner = SimpleNamespace(
        updater=updater,
        publisher=SimpleNamespace(progress=run.progress()),
        rate_limiter=SimpleNamespace(achieved_ratio=lambda progress: None),
        waiting=SimpleNamespace(recent=None),
        selector=SimpleNamespace(score=None),
        stop_conditions=SimpleNamespace(seconds_left=3),
    )
    reporter = MetricsReporter(claim(run, "learner"), learner, AgentSettings(), every=0)
    for loss in (sys.float_info.max, "text", "text", 1):
        updater.metrics.append({"loss": loss})
        updater.metrics.append({"loss": loss, "rare": 2})
        reporter.report()
    rows = [event.data for event in run.events("metrics", after="0-0", limit=10)]
    assert [row.get("loss") for row in rows] == [sys.float_info.max, None, None, 1]
    assert caplog.text.count("cannot complete the rows of metrics.csv") == 1
    assert read_status(run)["learner"]["seconds_left"] == 3

    reporter.report()
    reporter.report(is_last=True)
    rows = [event.data for event in run.events("metrics", after="0-0", limit=10)]
    assert [row.get("loss") for row in rows[4:]] == [None, 1]
