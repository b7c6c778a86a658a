"""Programs and commands that follow the released docs keep working, however the docs have been rewritten since."""

import json
import runpy
import shlex
import shutil
import sys
import tomllib
from itertools import takewhile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from torch import nn

import apex as library
from apex.config.settings import Settings
from apex.config.sources import Overrides, read_preset
from apex.envs.isolation import import_user_code
from tests.support.cli import find_command
from tests.support.processes import QUICK
from tests.support.released import RELEASED
from tests.support.servers import free_port

DOCS = RELEASED / "docs"
PAGES = tomllib.loads((DOCS / "blocks.toml").read_text())
DOCUMENTED_URL = "redis://127.0.0.1:6379"


def documented_commands():
    """The words after `apex` in each line of a shell block."""
    for page, blocks in PAGES.items():
        for line in "".join(blocks.get("sh", [])).replace("\\\n", " ").splitlines():
            words = list(takewhile(lambda word: word not in (">", "&"), shlex.split(line, comments=True)))
            if "apex" in words:
                arguments = words[words.index("apex") + 1 :]
                yield pytest.param(arguments, id=f"{page}: {' '.join(arguments)[:60]}")


def run_block(page, index, **names):
    exec(PAGES[page]["python"][index], names)
    return names


@pytest.fixture(scope="session")
def users_files(tmp_path_factory):
    """The files that the docs tell their reader to save, with their code imported."""
    folder = tmp_path_factory.mktemp("docs")
    shutil.copytree(DOCS / "examples", folder / "examples")
    (folder / "my_sim.py").write_text(PAGES["your-environment"]["python"][0])
    (folder / "my_sim.toml").write_text(PAGES["your-environment"]["toml"][0])
    (folder / "my_agent.py").write_text(PAGES["own-agent"]["python"][0])
    for printed in ("mine.toml", "cartpole.toml"):
        shutil.copy(RELEASED / "settings" / "default.toml", folder / printed)
    for plotted in ("first", "track", "a-*", "b-*"):
        (folder / "runs" / plotted).mkdir(parents=True)
    import_user_code([str(folder / "my_sim.py"), str(folder / "my_agent.py")])
    return folder


@pytest.fixture(autouse=True)
def short_runs(users_files, monkeypatch):
    """Tests work among the user's files, and `apex.train` takes only a few hundred steps, in this process."""
    train = library.train

    def train_briefly(env=None, *, settings=None, **options):
        small = {"replay.min_size": 100, "replay.samples_per_insert": 2, "learner.batch_size": 16}
        return train(env, settings=small | (settings or {}), **options | {"steps": 300, "serial": True})

    monkeypatch.setattr(library, "train", train_briefly)
    monkeypatch.chdir(users_files)
    monkeypatch.delenv("APEX_REDIS_URL", raising=False)


def test_every_released_option_still_exists():
    for name, released in json.loads((DOCS / "options.json").read_text()).items():
        command, _ = find_command(name.split())
        assert set(released) <= {flag for option in command.params for flag in option.opts}, name


@pytest.mark.parametrize("words", list(documented_commands()))
def test_a_documented_command_parses_and_its_settings_are_valid(words):
    command, arguments = find_command(words)
    given = command.make_context("apex", arguments).params

    request = Overrides.load(config=given.get("config_file"), assignments=given.get("assignments", ()))
    preset = read_preset(given["preset"]) if given.get("preset") else {}
    values = Settings.from_values(preset | request.values).values()
    assert {*request.values, *given.get("allowed_changes", ())} <= values.keys()


@pytest.mark.parametrize("text", [text for blocks in PAGES.values() for text in blocks.get("toml", [])], ids=len)
def test_a_documented_config_sets_what_it_says(text, tmp_path):
    (tmp_path / "config.toml").write_text(text)
    sections = Settings.from_values(Overrides.load(config=tmp_path / "config.toml").values).sections()
    for section, table in tomllib.loads(text).items():
        assert {name: sections[section][name] for name in table} == table


def test_the_programs_that_train_evaluate_and_load_a_policy_run(capsys):
    def make_env():
        return gymnasium.wrappers.TimeLimit(CartPoleEnv(), 50)

    assert run_block("README", 0, MyEnv=make_env)["results"].learner_steps > 0
    results = run_block("python", 0, MyEnv=make_env)["results"]
    assert 1 <= float(capsys.readouterr().out.splitlines()[-1]) <= 50

    for name in ("runs/mine", "runs/first"):
        shutil.copytree(results.folder, name, dirs_exist_ok=True)
    assert run_block("python", 1, apex=library, observation=np.zeros(4, np.float32))["action"] in (0, 1)
    assert run_block("tutorial", 0)["total"] >= 1


def test_the_documented_environment_trains_with_an_encoder_of_the_users_and_is_played(capsys):
    class Joined(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.layer = nn.Linear(sum(shape[0] for shape in shapes.values()), 8)

        def forward(self, parts):
            return self.layer(torch.cat(list(parts.values()), 1))

    run_block("your-environment", 2, apex=library, MyEncoder=Joined)
    results = library.train(config="my_sim.toml", settings={"network.encoder": "mine"}, out="runs/track")
    assert set(results.episodes["info_success"]) == {0, 1}

    capsys.readouterr()
    run_block("your-environment", 1)
    assert [word in ("True", "False") for word in capsys.readouterr().out.split()] == [True] * 10


def test_the_documented_agent_trains():
    results = library.train(settings={"agent.kind": "sarsa", "sarsa.temperature": 0.2})
    assert np.isfinite(results.metrics["value"]).any()
    assert len(library.evaluate(results.folder, episodes=3).returns) == 3


def test_the_documented_losses_can_be_imported():
    assert callable(run_block("agents", 0)["quantile_huber_loss"])


def test_the_documented_recording_becomes_demonstrations():
    run_block("sparse-rewards", 0, apex=library, gymnasium=gymnasium)
    assert np.load("demos.npz")["terminated"].sum() == 5
    results = library.train("MountainCar-v0", demos="demos.npz")
    assert len(list(Path(results.folder, "demos").iterdir())) == 1


def test_the_documented_replay_works(url, name):
    names = {}
    exec("".join(PAGES["replay"]["python"]).replace(DOCUMENTED_URL, url).replace('"mine"', repr(name)), names)
    assert (len(names["replay"]), len(names["batch"].ids)) == (32, 512)


def test_the_documented_client_plays_until_the_run_ends(apex, capsys):
    run = apex.start("train", "--env=remote", *QUICK, "--steps=300")
    exec(PAGES["clients"]["python"][0].replace(DOCUMENTED_URL, apex.url).replace('"game"', repr(apex.name)), {})
    assert "ended" in capsys.readouterr().out
    run.ends()


def test_the_example_learner_finds_the_shortest_path(url, monkeypatch):
    monkeypatch.setenv("APEX_REDIS_URL", url)
    assert runpy.run_path("examples/own_learner.py")["q"][0].max() == pytest.approx(0.9**5, abs=0.05)


def test_the_example_sweep_runs(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sweep.py", "1", "400"])
    assert runpy.run_path("examples/sweep.py", run_name="__main__")["study"].best_value >= 1


@pytest.mark.parametrize(
    ("example", "options"),
    [
        ("own_agent", {"config": "examples/own_agent.toml"}),
        ("memory", {"env": "Cue-v0", "preset": "r2d2-small", "settings": {"replay.min_size": 10, "actor.envs": 2}}),
        ("driving", {"config": "examples/driving.toml", "settings": {"env.kwargs.first_port": free_port(count=4)}}),
    ],
)
def test_an_example_trains(example, options):
    runpy.run_path(str(Path("examples", f"{example}.py").resolve()))
    assert library.train(**options).learner_steps > 0
