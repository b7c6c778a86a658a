"""A run that is resumed on another server takes its replay along, or is refused with that replay's address."""

import re
import threading
from contextlib import closing

import numpy as np
import pytest

from apex.errors import UsageError
from apex.replay import Field, Replay
from apex.replay.npz import export_replay
from apex.run import catalog
from apex.run.catalog import bring_replay
from apex.run.folder import Label, RunFolder
from apex.run.state import Run
from apex.store import snapshot as snapshots
from apex.store.connection import Store
from tests.learner.test_dataset import fill
from tests.support.runs import claim, create_run, report_episodes


def play(store, name, steps):
    run = create_run(store, name)
    for first in range(0, 10 * steps, 10):
        fill(run.storage, range(first, first + 10))
    report_episodes(claim(run, "actor 0"), range(steps))
    return run


def contents(run, path):
    export_replay(run.storage, path)
    columns = {name: column.tolist() for name, column in np.load(path).items()}
    return columns, run.progress().env_steps, run.events("episodes", after="0", limit=1000)


def resume(folder, url, name):
    bring_replay(folder, url, name, 0, threading.Event())


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def saved(folder, name, tmp_path):
    """What a private server has saved into the folder."""
    folder.path.mkdir()
    with folder.snapshot.serve() as server, closing(Store(server.url)) as store:
        found = contents(play(store, name, 100), tmp_path / "before.npz")
        folder.adopt(Label(name, 0, name, server.url))
        folder.snapshot.save(server, is_last=True)
    return found


@pytest.mark.parametrize("kind", ["url", "cluster"])
def test_the_replay_in_a_folder_is_copied_whole(folder, saved, name, tmp_path, kind, request, monkeypatch):
    monkeypatch.setattr(snapshots, "_PAGE_BYTES", 1000)
    url = request.getfixturevalue(kind) if kind == "url" else request.getfixturevalue(kind).url
    for _ in range(2):  # As after a resume that failed for another reason.
        resume(folder, url, name)
        with closing(Store(url)) as store:
            assert contents(Run.open(store, name), tmp_path / "after.npz") == saved


def test_a_copy_replaces_nothing_on_the_server(folder, saved, store, name):
    with Replay.create(store.url, name, fields={"x": Field((), "int64")}, capacity=10) as replay:
        replay.add({"x": [1]})
        with pytest.raises(UsageError, match="has another run or replay"):
            resume(folder, store.url, name)
        assert len(replay) == 1
    catalog.remove(store, name, replay_only=False)
    older = play(store, name, 1)
    with pytest.raises(UsageError, match="has an older replay"):
        resume(folder, store.url, name)
    assert older.progress().replay.size == 10


def test_a_replay_on_another_server_is_not_left_behind(folder, own_server, store, name):
    play(Store(own_server.url), name, 2)
    folder.adopt(Label(name, 0, name, own_server.url))
    resume(folder, own_server.url.replace("127.0.0.1", "localhost"), name)
    with pytest.raises(UsageError, match=f"add --run {name}"):
        resume(folder, own_server.url, "another")
    for url in (None, store.url):
        with pytest.raises(UsageError, match=f"is at {re.escape(own_server.url)}"):
            resume(folder, url, name)
    play(store, name, 1)
    with pytest.raises(UsageError, match=f"is at {re.escape(own_server.url)}"):
        resume(folder, store.url, name)

    own_server.restart(empty=True)
    resume(folder, None, name)
    own_server.stop()
    resume(folder, store.url, name)  # It has the run, as a server does that has moved with its data.
    with pytest.raises(UsageError, match=f"was last at {re.escape(own_server.url)}.*--abandon-replay"):
        resume(folder, None, name)
