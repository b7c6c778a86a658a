"""A recording keeps every finished episode, however its process ends."""

import contextlib
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from apex.demos.loading import import_into
from apex.demos.recording import Recorder, finish
from apex.errors import FormatError, UsageError
from tests.support.runs import create_run


class Counter(gymnasium.Env):
    """Observes and pays the number of steps that it has ever taken."""

    action_space = Discrete(2)

    def __init__(self, length=3, size=4):
        self.observation_space = Box(0, np.inf, (size,))
        self.length, self.steps = length, 0

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.steps, self.steps % self.length == 0, False, {}

    def observe(self):
        return np.full(self.observation_space.shape, self.steps, np.float32)


def play(env, steps):
    env.reset()
    for _ in range(steps):
        if env.step(1)[2]:
            env.reset()


def arrays(path):
    with np.load(path) as file:
        return dict(file)


def test_a_closed_recording_is_an_npz_of_steps(tmp_path):
    with Recorder(Counter(), path := tmp_path / "new" / "play.npz") as env:
        play(env, 4)
        play(env, 1)
    seen = np.arange(6, dtype=np.float32)[:, None].repeat(4, axis=1)
    expected = {
        "obs": seen[:-1],
        "action": np.ones(5, np.int64),
        "reward": np.arange(1.0, 6),
        "next_obs": seen[1:],
        "terminated": np.array([0, 0, 1, 0, 0], bool),
        "truncated": np.array([0, 0, 0, 1, 1], bool),
    }
    np.testing.assert_equal(found := arrays(path), expected)
    assert all(found[name].dtype == array.dtype for name, array in expected.items())
    assert list(path.parent.iterdir()) == [path]


def test_parts_and_masks_have_arrays_of_their_own(tmp_path):
    space = Dict(arm=Dict(angle=Box(0, np.inf, (4,))), gear=Discrete(9), action_mask=Box(0, 1, (2,), np.int8))
    nested = gymnasium.wrappers.TransformObservation(
        Counter(), lambda seen: {"arm": {"angle": seen}, "gear": int(seen[0]), "action_mask": np.int8([0, 1])}, space
    )
    with Recorder(nested, tmp_path / "play.npz") as env:
        play(env, 2)
    found = arrays(tmp_path / "play.npz")
    assert found["next_obs/arm/angle"].tolist() == [[1] * 4, [2] * 4]
    assert found["obs/gear"].tolist() == [0, 1]
    assert found["obs/action_mask"].tolist() == [[False, True]] * 2


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "exit"])
def test_the_episodes_outlive_their_process(tmp_path, ending):
    program = f"""
import os, signal
from tests.demos.test_recording import Counter, Recorder, play
play(env := Recorder(Counter(), {str(tmp_path / "play.npz")!r}), 7)
{"" if ending == "exit" else f"os.killpg(0, signal.{ending})"}
"""
    # Its standard error ends once the recording has been finished.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, start_new_session=True, timeout=120)
    assert (done.returncode, done.stderr) == (-getattr(signal, ending, 0), b"")
    assert arrays(tmp_path / "play.npz")["reward"].tolist() == list(range(1, 8 if ending == "exit" else 7))


def test_a_recording_that_was_cut_off_anywhere_is_imported_and_repaired(store, name, tmp_path):
    run, live, copy = create_run(store, name), tmp_path / "live.npz", tmp_path / "copy.npz"
    with Recorder(Counter(), live) as env:
        play(env, 6)
        two_episodes = live.stat().st_size
        play(env, 3)
        whole = live.read_bytes()
        with pytest.raises(UsageError, match="still being recorded"):
            finish(live)
    for size in (two_episodes, two_episodes + 3, two_episodes + 8, len(whole) - 1):
        copy.write_bytes(whole[:size])
        assert import_into(run, str(copy)) == finish(copy) == 6
        assert arrays(copy)["reward"].tolist() == [1, 2, 3, 4, 5, 6]
    copy.write_bytes(damaged := whole[: two_episodes - 1] + bytes([whole[two_episodes - 1] ^ 1]) + whole[two_episodes:])
    with pytest.raises(FormatError, match="damaged"):
        finish(copy)
    assert copy.read_bytes() == damaged


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_an_error_that_loses_no_written_episode(tmp_path):
    env = Recorder(Counter(), path := tmp_path / "play.npz")
    play(env, 6)
    with files_limited_to(path.stat().st_size + 20), pytest.raises(OSError, match=r"cannot write .*play\.npz"):
        play(env, 3)
    play(env, 3)  # With room again, the episode that failed is written too.
    with files_limited_to(100), pytest.raises(OSError, match="are kept there"):
        env.close()
    assert finish(path) == 12
    assert arrays(path)["reward"].tolist() == list(range(1, 13))


def test_memory_stays_flat_within_a_long_episode(tmp_path, monkeypatch):
    monkeypatch.setattr("apex.demos.recording._PIECE_BYTES", 100_000)
    tracemalloc.start()
    with Recorder(Counter(length=10_000, size=2_500), path := tmp_path / "play.npz") as env:
        play(env, 500)  # 10 MB
        shutil.copy(path, tmp_path / "killed.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert np.flatnonzero(arrays(path)["truncated"]).tolist() == [499]
    steps = finish(tmp_path / "killed.npz")
    assert steps > 490 and np.flatnonzero(arrays(tmp_path / "killed.npz")["truncated"]).tolist() == [steps - 1]


def test_no_recorder_replaces_a_recording(tmp_path):
    first = Recorder(Counter(), path := tmp_path / "play.npz")
    with pytest.raises(UsageError, match="exists"):
        Recorder(Counter(), path)
    with first:
        play(first, 6)
    with pytest.raises(UsageError, match="is finished"), first:
        play(first, 1)
    with pytest.raises(UsageError, match="exists"):
        Recorder(Counter(), path)
    assert len(arrays(path)["reward"]) == 6


def test_a_recorder_without_a_step_leaves_nothing(tmp_path):
    Recorder(Counter(), tmp_path / "play.npz").close()
    assert not list(tmp_path.iterdir())
