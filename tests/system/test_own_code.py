"""The guide, the examples and the page, as a user meets them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.processes import read_csv, wait_for
from tests.support.runs import claim, create_run
from tests.support.servers import free_port

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.timeout(700)
def test_the_guide_leads_from_an_environment_to_a_policy(apex):
    guide = (ROOT / "docs" / "your-environment.md").read_text()
    python, toml, shell = (re.findall(rf"```{kind}\n(.*?)```", guide, re.S) for kind in ("python", "toml", "sh"))
    (apex.folder / "my_sim.py").write_text(python[0])
    (apex.folder / "my_sim.toml").write_text(toml[0])
    output = apex.start("-ec", "".join(shell), program=["sh"], private=True, PATH=PATH).ends(timeout=600)
    for words in ("masked by info", "preset     control", "bytes", "wrote success.png", "the budget of 100 updates"):
        assert words in output
    assert (apex.folder / "track.onnx").exists()
    assert apex.run("-c", python[1], program=[sys.executable]).split() == ["True"] * 10


def test_the_guide_leads_to_an_agent_of_the_users(apex):
    guide = (ROOT / "docs" / "own-agent.md").read_text()
    python, shell = (re.search(rf"```{kind}\n(.*?)```", guide, re.S)[1] for kind in ("python", "sh"))
    (apex.folder / "my_agent.py").write_text(python)
    output = apex.run("-ec", shell, program=["sh"], private=True, PATH=PATH)
    assert "the budget of 5,000 environment steps is spent" in output and "episodes: 3," in output
    assert "temperature = 0.2" in (apex.folder / "runs" / "sarsa" / "config.toml").read_text()


def test_the_example_agent_learns(apex):
    code = [f"--import={ROOT}/examples/own_agent.py", f"--config={ROOT}/examples/own_agent.toml"]
    output = apex.run("train", *code, "--stop-at-return=40", "--serial", "--out=run", private=True)
    assert "the score reached" in output
    assert max(float(row["disagreement"] or 0) for row in read_csv(apex.folder / "run" / "metrics.csv")) > 0


def test_the_driving_example_learns_through_its_simulators_crashes(apex):
    settings = {"run.steps": 60_000, "run.stop_at_return": 20, "run.tensorboard": True, "env.kwargs.crash_chance": 1e-3}
    settings["env.kwargs.first_port"] = free_port()
    arguments = {
        "config": f"{ROOT}/examples/driving.toml",
        "imports": ["driving"],
        "settings": settings,
    }
    script = f"import apex, sys; sys.path.append('{ROOT}/examples')\n"
    script += f"print(apex.train(**{arguments}, actors=1, out='run').reason)"
    output = apex.run("-c", script, program=[sys.executable], private=True)
    assert "the score reached" in output.splitlines()[-1]
    assert "the simulator has crashed" in output
    rows = read_csv(apex.folder / "run" / "episodes.csv")
    assert np.mean([float(row["return"]) for row in rows[:30]]) < 10  # Random play earns about 5.
    scalars = EventAccumulator(str(apex.folder / "run" / "tensorboard")).Reload().Scalars("episodes/info_off_centre")
    assert [event.value for event in scalars] == pytest.approx([float(row["info_off_centre"]) for row in rows])


def test_r2d2_remembers_the_cue_of_the_memory_example(apex):
    code = f"--import={ROOT}/examples/memory.py"
    sizes = ["env.kwargs.delay=5", "r2d2.size=16", "r2d2.length=6", "r2d2.period=3", "r2d2.burn_in=3"]
    options = [f"--set={setting}" for setting in (*sizes, "replay.samples_per_insert=4")]
    stop = ["--steps=150000", "--stop-at-return=0.93", "--actors=1", "--out=run"]
    output = apex.run("train", code, "--env=Cue-v0", "--preset=r2d2-small", *options, *stop, private=True)
    assert "the score reached" in output
    assert json.loads(apex.run("eval", "run", code, "--episodes=100", "--json"))["mean"] >= 0.95


def test_the_replay_alone_serves_the_example_learner(apex):
    output = apex.run(str(ROOT / "examples" / "own_learner.py"), program=[sys.executable])
    learned, best = map(float, re.findall(r"0\.\d+", output))
    assert learned == pytest.approx(best, abs=0.02)


def test_the_live_page_updates_and_keeps_users_texts_as_text(apex, store):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("there is no Chromium")
    attack = "</td><img src=x onerror=\"document.title='ran'\">\x1b[2J"
    run = create_run(store, apex.name)
    claim(run, "learner").publish(run.manifest.state())
    episode = {"actor": 0, "return": 3, "length": 1, "info_<i>won": 1}
    (actor := claim(run, "actor 0")).report({}, env_steps=5, events=[episode])
    monitor = apex.start("monitor", "--serve", "--port=0", "--out=seen")
    monitor.says("serving")
    url = re.search(r"http://\S+", monitor.output)[0]
    wait_for(lambda: actor.report({"error": attack}) or b"onerror" in urllib.request.urlopen(url).read(), "the page")
    assert "\x1b" not in apex.run("status")
    with pytest.raises(OSError, match="403"):
        urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "elsewhere.invalid"}))

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={apex.folder}/browser"]
    flags += ["--virtual-time-budget=3000", "--dump-dom", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    page = subprocess.run([browser, *flags, url], capture_output=True, text=True, check=True, timeout=120).stdout
    assert '<body class="">' in page, "the page never fetched itself again"
    assert "<img" not in page and "<i>" not in page and "<title>ran" not in page
    assert all(
        f"<b>{title}</b>" in page for title in ("return", "info_&lt;i&gt;won", "loss", "rates", "ratio", "replay fill")
    )
    assert page.count("<polyline") == 2
    monitor.signal(signal.SIGTERM)
    monitor.ends(143)
    assert "info_&lt;i&gt;won" in (apex.folder / "seen" / "report.html").read_text()
