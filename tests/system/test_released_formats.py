"""What releases have stored. Every later version must open it, whole. Never regenerate it."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import apex as library
from apex.envs.isolation import import_user_code
from apex.replay import Replay
from apex.replay.blocks import flatten
from apex.tools.export_onnx import export_policy
from tests.support.cli import run_here
from tests.support.processes import TOY_ENVS, read_csv
from tests.support.released import DATA, RELEASED, STORED_AGENT, STORED_ENVS
from tests.support.servers import free_port

OLDER = ["format-1", "format-1-nested", "format-1-dpg", "format-1-r2d2"]
"""These have replay.rdb, which only some servers can read."""
WITH_PRIVATE_SERVER = ["sac", "branched", "own-agent"]
LATEST = [*WITH_PRIVATE_SERVER, "server"]


class Stored:
    """A copy of a stored run's folder, and the files that lie beside the original."""

    def __init__(self, name, folder):
        self.name = name
        self.files = DATA / name if name in OLDER else RELEASED / name
        self.run = shutil.copytree(self.files / "run", folder / "run")
        self.expected = json.loads((self.files / "expected.json").read_text())

    @property
    def env_class(self):
        """The class that the run was given in place of an id, if any."""
        return importlib.import_module("stored_envs").Reach if self.name == "sac" else None

    def make_env(self):
        if self.name == "branched":
            return gymnasium.make("StoredPanel-v0", prize=10.0, max_episode_steps=5)
        return gymnasium.make("CartPole-v1" if self.name == "server" else "StoredReach-v0")

    def status(self, *address):
        return json.loads(run_here("status", self.run, "--json", *address))

    def train_on(self, steps, **options):
        total = self.expected["status"]["env_steps"] + steps
        return library.train(self.env_class, out=self.run, steps=total, serial=True, **options)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    monkeypatch.delenv("APEX_REDIS_URL", raising=False)
    import_user_code([TOY_ENVS, STORED_ENVS, STORED_AGENT])
    return Stored(request.param, tmp_path)


def for_runs(names):
    return pytest.mark.parametrize("stored", names, indirect=True)


def assert_same_arrays(path, released):
    found = np.load(path)
    for name, column in np.load(released).items():
        np.testing.assert_array_equal(found[name], column, strict=True)


def assert_opens_whole(stored, *address):
    assert flatten(stored.expected["status"]).items() <= flatten(stored.status(*address)).items()
    run_here("replay", "export", stored.run.parent / "all.npz", stored.run, *address)
    assert_same_arrays(stored.run.parent / "all.npz", stored.files / "export.npz")


def assert_resumes(stored, caplog, **options):
    """It goes on with its replay and its optimizers, and adds to its CSV files."""
    status, last = stored.expected["status"], stored.run / "checkpoints" / "last.safetensors"
    rows_before = {path.name: read_csv(path) for path in stored.run.glob("*.csv")}
    tensors_before = load_file(last)

    with caplog.at_level("INFO", logger="apex"):
        results = stored.train_on(600, **options)

    assert f"at update {status['learner_steps']:,}, with a replay of {status['replay']['size']:,} items" in caplog.text
    assert results.learner_steps > status["learner_steps"]
    tensors = load_file(last)
    for name, steps in tensors_before.items():
        if name.startswith("optimizer") and name.endswith(".step"):
            share = steps / status["learner_steps"]  # A further optimizer may skip updates.
            assert tensors[name] == pytest.approx(share * results.learner_steps, abs=2)
    for name, rows in rows_before.items():
        after = read_csv(stored.run / name)
        assert len(after) > len(rows) > 0
        assert all(old.items() <= new.items() for old, new in zip(rows, after, strict=False))


@for_runs(OLDER + WITH_PRIVATE_SERVER)
def test_a_stored_run_opens_whole_and_resumes(stored, caplog):
    if stored.name in OLDER and not Path(sys.prefix, "servers", "redis-server-8").exists():
        pytest.skip("redis-server-8 is not installed")
    assert_opens_whole(stored)
    assert_resumes(stored, caplog)

    assert (stored.run / "replay.aof").exists() and not (stored.run / "replay.rdb").exists()
    before, after = stored.expected["status"]["replay"], stored.status()["replay"]
    assert after["demos"] == before.get("demos", 0)
    assert after["interventions"] >= before.get("interventions", 0)


@for_runs(["server"])
def test_a_stored_server_folder_serves_its_run_and_its_replay(stored, apex, caplog):
    port, password = free_port(), apex.folder / "password"
    password.write_text("secret")
    data = shutil.copytree(stored.files / "data", apex.folder / "data")
    apex.start("server", f"--port={port}", f"--dir={data}", f"--password-file={password}", private=True).says("ready")
    url = f"redis://:secret@127.0.0.1:{port}"

    assert_opens_whole(stored, f"--redis={url}")
    run_here("replay", "export", apex.folder / "library.npz", "--run=library", f"--redis={url}")
    assert_same_arrays(apex.folder / "library.npz", stored.files / "library.npz")
    with Replay.open(url, "library") as replay:
        batch = replay.sample(64)
    priorities = 1 + 4 * batch.data["extra"]["speed"]
    assert batch.probabilities == pytest.approx(priorities**0.6 / np.sum(np.arange(1, 41) ** 0.6), rel=1e-5)

    assert_resumes(stored, caplog, redis=url)
    monitor = shutil.copytree(stored.files / "monitor", apex.folder / "monitor")
    apex.run("monitor", "--run=shared", f"--out={monitor}", "--once", APEX_REDIS_URL=url)
    assert read_csv(monitor / "episodes.csv") == read_csv(stored.run / "episodes.csv")


@for_runs(OLDER + LATEST)
def test_stored_checkpoints_score_as_they_did(stored):
    returns = stored.expected["returns"]
    for checkpoint, expected in ({"last": returns} if stored.name in OLDER else returns).items():
        evaluation = library.evaluate(stored.run, stored.env_class, episodes=3, checkpoint=checkpoint)
        assert evaluation.returns == pytest.approx(expected, abs=1e-3)  # CPUs round continuous actions differently.


@for_runs(["branched"])
def test_a_run_whose_best_no_evaluation_chose_delivers_its_last_checkpoint(stored):
    returns, actions = stored.expected["returns"], stored.expected["actions"]
    assert library.evaluate(stored.run, episodes=3).returns == returns["last"] != returns["best"]
    first_action = library.load_policy(stored.run).act(*stored.make_env().reset(seed=1))
    assert list(first_action) == actions["last"][0] != actions["best"][0]


@for_runs(LATEST)
def test_stored_checkpoints_act_as_they_did(stored):
    for checkpoint, actions in stored.expected["actions"].items():
        policy, env = library.load_policy(stored.run, checkpoint=checkpoint), stored.make_env()
        observation, info = env.reset(seed=1)
        reward = 0.0
        for expected in actions:
            action = policy.act(observation, info, reward=reward)
            np.testing.assert_allclose(action, expected, atol=1e-4)
            observation, reward, _, _, info = env.step(action)


@for_runs(["sac", "branched"])
def test_stored_demonstrations_fill_a_server_that_is_empty(stored):
    (stored.run / "replay.aof").unlink()
    stored.train_on(300)
    assert stored.status()["replay"]["demos"] == stored.expected["status"]["replay"]["demos"]


@for_runs(["sac", "branched"])
def test_a_stored_recording_and_a_stored_export_are_imported(stored):
    recording, export = stored.files / "recording.npz", stored.files / "export.npz"
    run_here("replay", "import", recording, stored.run, "--as-demos")
    assert len(list((stored.run / "demos").iterdir())) == 1  # The run has that source already.

    run_here("replay", "import", recording, stored.run)
    run_here("replay", "import", export, stored.run)
    items = len(np.load(recording)["reward"]) + len(np.load(export)["priority"])
    assert stored.status()["replay"]["imported"] == items


@for_runs(["branched"])
def test_stored_tensorboard_events_are_continued(stored):
    stored.train_on(100)
    scalars = EventAccumulator(str(stored.run / "tensorboard")).Reload().Scalars("episodes/return")
    assert [event.value for event in scalars] == [float(row["return"]) for row in read_csv(stored.run / "episodes.csv")]


@for_runs(LATEST)
def test_an_onnx_export_takes_and_gives_what_the_stored_one_did(stored):
    export_policy(stored.run, "last", stored.run.parent / "policy.onnx")
    today = onnxruntime.InferenceSession(stored.run.parent / "policy.onnx")
    released = onnxruntime.InferenceSession(stored.files / "policy.onnx")

    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": np.bool}
    numbers = np.random.default_rng(0)
    inputs = {
        each.name: numbers.uniform(0.1, 2, (5, *each.shape[1:])).astype(types[each.type])
        for each in released.get_inputs()
    }
    names = [each.name for each in released.get_outputs()]
    for found, expected in zip(today.run(names, inputs), released.run(names, inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)
