"""`apex status` on runs that do not learn, each for its own reason, and on runs that do."""

import tomllib

import numpy as np
import pytest

from tests.support.cli import run_here
from tests.support.pages import report_data
from tests.support.processes import QUICK_SETTINGS, TOY_ENVS, read_csv

COMMON = ["train", "--serial", f"--import={TOY_ENVS}", "--set=learner.report_every=0.1", "--out=run"]
SMALL = QUICK_SETTINGS | {"replay.samples_per_insert": 4, "learner.report_every": 0.1}
FAULTS = {
    "no_reward": ("no reward has been seen", "Valve-v0", ["env.kwargs.reward=0"]),
    "one_action": (
        "collapsed to one action",
        "CartPole-v1",
        [
            "optimizer.learning_rate=3",
            "optimizer.final_learning_rate=0",
            "optimizer.decay_updates=200",
            "agent.noisy=false",
        ],
    ),
    "runaway_values": (
        "running away",
        "Counting-v0",
        ['agent.head="scalar"', "agent.target_every=1", "agent.double=false", "optimizer.learning_rate=300"],
    ),
    "concentrated_priorities": (
        "most of the priority",
        "Spiky-v0",
        ["replay.alpha=1", "agent.normalize_rewards=false"],
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_named(apex, kind):
    words, env, assignments = FAULTS[kind]
    settings = SMALL | tomllib.loads("\n".join(assignments))
    reports = []

    def stop_once_named(progress):
        if any(words in finding for finding in progress.findings):
            reports.append((apex.status(), run_here("status", f"--redis={apex.url}", f"--run={apex.name}")))
        return any(kind in status["findings"] and words in text for status, text in reports)

    results = apex.train_here(env, settings, steps=10**9, time_limit=90, callback=stop_once_named)
    assert results.reason == "the callback stopped it"


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [[], ["--env=Valve-v0", "--set=env.kwargs.is_box=true", "--preset=dpg"]],
)
def test_a_healthy_run_has_no_finding_and_explains_itself(apex, options):
    settings = ["--set=replay.capacity=4000", "--set=replay.alpha=0.3", "--set=agent.gamma=0.9"]
    settings += ["--set=replay.min_size=500", "--set=learner.batch_size=32", "--set=replay.samples_per_insert=4"]
    train = apex.start(*COMMON, *options, *settings, "--steps=1e9")
    path, seen = apex.folder / "run" / "metrics.csv", []

    def is_done(status):
        seen.extend(status["findings"])
        return status["env_steps"] > 12_000 and sum(int(row["env_steps"]) > 9000 for row in read_csv(path)) > 4

    apex.until(is_done, "a few rows of a trained policy", timeout=240)
    train.popen.terminate()
    train.ends(143)
    assert not seen
    rows = read_csv(path)[-5:-1]
    mean = {name: np.mean([float(row[name]) for row in rows]) for name in rows[0] if name != "event" and rows[0][name]}
    assert mean["sample_age"] == pytest.approx(2000, rel=0.15)
    assert 0 < mean["policy_lag"] < 200
    assert 0.5 < mean["effective_share"] < 1
    assert mean["value"] == pytest.approx(mean["obtained_return"], rel=0.25)
    assert mean["value_limit"] == pytest.approx(10, rel=0.01)
    page = [chart["title"] for chart in report_data(apex.folder / "run" / "report.html")["charts"]]
    assert all(
        words in page
        for words in ("sample_age", "predicted and obtained return", "mean action" if options else "shares of actions")
    )
