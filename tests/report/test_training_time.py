"""The column `time` goes on where it stopped, however long the run was paused."""

import json
import shutil
import time

import numpy as np
import pytest

import apex
from apex.report.recorder import RunRecorder
from apex.run.catalog import remove
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.store.address import key
from tests.support.processes import read_csv
from tests.support.released import RELEASED, STORED_AGENT, STORED_ENVS

SMALL = {"replay.min_size": 100, "replay.samples_per_insert": 1, "learner.batch_size": 16, "actor.envs": 4}
DAY = 86_400


def times(path):
    return np.array([float(row["time"]) for row in read_csv(path)])


def assert_goes_on(folder, train):
    """The new rows follow the old ones, by no more than the call has taken."""
    before = {path: times(path) for path in (folder / "episodes.csv", folder / "metrics.csv")}
    stopped_at = max(old[-1] for old in before.values())
    began = time.monotonic()
    train()
    taken = time.monotonic() - began
    for path, old in before.items():
        new = times(path)[len(old) :]
        assert stopped_at <= new[0] <= new[-1] <= stopped_at + taken
        assert new[-1] > stopped_at and (np.diff(new) >= 0).all()


def pretend_a_pause(store, name, folder):
    """Make the run a day older."""
    manifest = json.loads(store.call("HGET", key(name, "state"), "manifest"))
    manifest["created"] -= DAY
    store.call("HSET", key(name, "state"), "manifest", json.dumps(manifest))
    label = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(label | {"created": manifest["created"]}))


@pytest.mark.parametrize("loses_its_data", [False, True])
def test_a_pause_counts_neither_in_the_learners_files_nor_in_a_monitors(url, store, name, tmp_path, loses_its_data):
    folder, options = tmp_path / "run", {"settings": SMALL, "serial": True, "redis": url, "run": name}
    apex.train(steps=200, out=folder, **options)
    pretend_a_pause(store, name, folder)
    if loses_its_data:
        remove(store, name, replay_only=False)

    assert_goes_on(folder, lambda: apex.train(steps=500, out=folder, **options))

    (monitor := tmp_path / "monitor").mkdir()
    RunRecorder(Run.open(store, name), RunFolder(monitor), plot_every=1000).step()
    seen = times(monitor / "episodes.csv")
    assert len(seen) and list(seen) == list(times(folder / "episodes.csv")[-len(seen) :])


def test_the_time_of_a_released_run_goes_on_from_its_last_row(tmp_path):
    folder = shutil.copytree(RELEASED / "own-agent" / "run", tmp_path / "run")
    assert_goes_on(folder, lambda: apex.train(out=folder, steps=600, serial=True, imports=[STORED_ENVS, STORED_AGENT]))
