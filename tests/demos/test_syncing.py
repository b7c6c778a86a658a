"""Interventions lie in the run's folder too, and a server that has lost some gets them back, each once."""

import numpy as np
import pytest

from apex.demos import syncing
from apex.demos.syncing import DemoLoader
from apex.replay.npz import export_replay
from apex.run import catalog
from apex.run.demo_buffers import create_demo_buffer, open_demo_buffer
from apex.run.folder import RunFolder
from apex.store.connection import Store
from tests.learner.test_dataset import fill
from tests.support.runs import create_run


def intervene(run, *blocks):
    for marks in blocks:
        fill(create_demo_buffer(run, "interventions"), marks)


def stored(run, folder):
    export_replay(open_demo_buffer(run, "interventions"), folder.path / "kept.npz")
    return sorted(np.load(folder.path / "kept.npz")["n_step_return"].tolist())


def recreate(run, folder, *assignments):
    catalog.remove(run.store, run.name, replay_only=False)
    run = create_run(run.store, run.name, *assignments)
    return run, DemoLoader(run, folder)


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path)


def test_they_come_back_on_an_empty_server_beside_those_that_arrived_first(store, name, folder):
    loader = DemoLoader(run := create_run(store, name), folder)
    loader.load_new()
    assert not folder.interventions.exists()
    compressed = [7] * 200
    for block in ([1, 2], [1, 2], compressed):
        intervene(run, block)
        loader.load_new()

    run, loader = recreate(run, folder)
    intervene(run, [3])
    loader.load_new()
    assert stored(run, folder) == [1, 1, 2, 2, 3, *compressed]
    intervene(run, [1, 2])
    loader.load_new()
    DemoLoader(run, folder).load_new()
    expected = [1, 1, 1, 2, 2, 2, 3, *compressed]
    assert stored(run, folder) == expected
    run, loader = recreate(run, folder)
    loader.load_new()
    assert stored(run, folder) == expected


def test_a_server_that_restarts_from_an_older_save_gets_the_newest_and_the_folder_is_bounded(
    own_server, name, folder, monkeypatch
):
    monkeypatch.setattr(syncing, "_ITEMS_PER_FILE", 20)
    run = create_run(Store(own_server.url, retry_timeout=30), name, "replay.intervention_capacity=300")
    loader = DemoLoader(run, folder)
    for first in range(0, 1000, 10):
        intervene(run, range(first, first + 10))
        loader.load_new()
        if first == 800:
            own_server.call("SAVE")
    own_server.restart()
    loader.load_new()
    assert stored(run, folder) == list(range(700, 1000))
    assert len(list(folder.interventions.iterdir())) == 600 // 20


def test_a_folder_that_cannot_be_written_is_a_warning_and_gets_them_later(store, name, folder, caplog):
    loader = DemoLoader(run := create_run(store, name), folder)
    folder.interventions.touch()
    intervene(run, [1])
    loader.load_new()
    assert "only on the server" in caplog.text
    folder.interventions.unlink()
    loader.load_new()
    run, loader = recreate(run, folder)
    loader.load_new()
    assert stored(run, folder) == [1]
