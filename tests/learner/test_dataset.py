from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from apex.core.scheduler import INLINE, InlineExecutor
from apex.learner.dataset import DEMOS, INTERVENTIONS, ONLINE, Dataset, Prefetcher
from apex.replay import Field, Replay
from apex.replay.blocks import Block
from apex.replay.inserter import Inserter
from apex.replay.npz import export_replay
from apex.replay.sampler import Sampler
from apex.run.demo_buffers import create_demo_buffer
from tests.support.runs import create_run


def fill(storage, marks):
    """Each item carries its mark as its return."""
    index = np.zeros(len(marks), int)
    columns = {"obs": index, "next_obs": index, "action": index, "discount": index, "n_step_return": np.array(marks)}
    block = storage.layout.pack(columns, dict.fromkeys(storage.layout.pools, np.zeros((1, 4), np.float32)))
    Inserter(storage).insert([Block(block, len(marks))], np.ones(len(marks)))


def prefetcher(storage, size, lag=0):
    def send(columns):
        return {key: torch.tensor(column) for key, column in columns.items()}

    return Prefetcher(storage, Sampler(storage, seed=0), InlineExecutor(), batch_size=size, priority_lag=lag, send=send)


def test_a_share_of_each_batch_is_kept_items_and_each_replay_has_its_own_priorities(store, name):
    run = create_run(store, name, "replay.alpha=1")

    def draw(count):
        batches = [dataset.next(1) for _ in range(count)]
        return batches, np.concatenate([batch.data["n_step_return"] for batch in batches])

    dataset = Dataset(run, prefetcher, INLINE, batch_size=40, demo_share=0.25, imitated=["interventions"], seed=0)
    fill(run.storage, [0, 1])
    assert set(draw(32)[1].ravel()) == {0, 1}
    fill(create_demo_buffer(run, "demos"), [10, 11])
    fill(create_demo_buffer(run, "interventions"), [20, 21])
    batch = dataset.next(1).data
    assert (batch["is_imitated"] == (batch["n_step_return"] >= 20)).all()
    batches, marks = draw(20)
    assert ((marks >= 10).sum(1) == 10).all()
    for batch, its_marks in zip(batches, marks, strict=True):
        dataset.update_priorities(batch, np.where(np.isin(its_marks[None], [1, 10]), 9.0, 1.0))
    marks = draw(300)[1]
    shares = {mark: (marks == mark).mean() for mark in (0, 1, 10, 11, 20, 21)}
    assert shares == pytest.approx({0: 0.075, 1: 0.675, 10: 0.1125, 11: 0.0125, 20: 0.0625, 21: 0.0625}, abs=0.01)


@pytest.mark.parametrize("has_demos", [False, True])
def test_k_batches_at_once_are_those_that_come_one_by_one(store, name, has_demos):
    run = create_run(store, name)
    for first in range(0, 1100, 100):
        fill(run.storage, range(first, first + 100))
    if has_demos:
        fill(create_demo_buffer(run, "demos"), range(2000, 2010))
        fill(create_demo_buffer(run, "interventions"), range(3000, 3010))

    def draw(count):
        options = {"batch_size": 8, "demo_share": 0.5, "fading": np.linspace(1, 0.1, 40), "imitated": ["demos"]}
        dataset = Dataset(run, partial(prefetcher, lag=4096), INLINE, seed=0, **options)
        calls = [dataset.next(1)]  # The first request is of one batch, since the replay's size is not yet known.
        while sum(map(len, calls)) < 17:
            calls.append(dataset.next(count))
        assert {len(call) for call in calls[1:]} == {count}
        columns = [call.data | {"ids": call.unique_ids, "probabilities": call.probabilities} for call in calls]
        return {path: np.concatenate([each[path] for each in columns]) for path in columns[0]}

    np.testing.assert_equal(draw(4), draw(1))


def test_each_item_names_its_replay_and_has_an_id_that_no_other_replay_has(store, name):
    run = create_run(store, name)
    fill(run.storage, [ONLINE])
    fill(create_demo_buffer(run, "demos"), [DEMOS])
    fill(create_demo_buffer(run, "interventions"), [INTERVENTIONS])
    batches = Dataset(run, prefetcher, INLINE, batch_size=40, demo_share=0.5, seed=0).next(4)
    assert batches.ids.shape == (1, 40)  # With a lag of 0, a second batch must wait for the first one's priorities.
    np.testing.assert_array_equal(batches.sources, batches.data["n_step_return"])
    assert len(np.unique(batches.unique_ids % 2**48)) == 3


def test_batches_are_whole_and_each_items_last_priority_is_the_one_stored(url, name, tmp_path):
    replay = Replay.create(url, name, fields={"x": Field((1100,), "float32")}, capacity=300, shards=2)
    replay.add({"x": np.arange(256)[:, None].repeat(1100, axis=1)}, np.ones(256))
    storage, wanted = replay._storage, np.ones(256)
    batches = Prefetcher(
        storage, Sampler(storage, resident=False), ThreadPoolExecutor(1), batch_size=4, priority_lag=4096
    )
    for step in range(300):
        batch = batches.next()
        assert batch.data["x"].shape == (1, 4, 1100) and np.ptp(batch.data["x"], axis=2).max() == 0
        wanted[batch.data["x"][0, :, 0].astype(int)] = 2 + step
        batches.update_priorities(batch.ids, np.full(4, 2.0 + step))
    batches.close()
    export_replay(storage, tmp_path / "all.npz")
    stored = np.load(tmp_path / "all.npz")
    np.testing.assert_array_equal(stored["priority"], wanted[stored["x"][:, 0].astype(int)])


@pytest.mark.parametrize("lag", [0, 7, 16, 64])
def test_a_priority_takes_effect_within_the_lag(url, name, lag):
    replay = Replay.create(url, name, fields={"x": Field((), "int64")}, capacity=4096, alpha=1)
    ids, storage = replay.add({"x": np.arange(4096)}, np.ones(4096)), replay._storage
    batches = Prefetcher(storage, Sampler(storage, seed=0), InlineExecutor(), batch_size=4, priority_lag=lag)
    delays = []
    for item in range(7):  # Each time, one item takes nearly all of the priority.
        batches.next()
        batches.update_priorities(ids[[item]], np.array([1e4 ** (item + 2)]))
        delays.append(next(4 * before for before in range(100) if (batches.next().data["x"] == item).all()))
    assert lag // 2 - 4 <= max(delays) <= lag


@pytest.mark.parametrize(
    ("most_per_call", "lag", "items"), [(1, 4096, 64), (8, 4096, 512), (64, 4096, 2048), (8, 64, 32)]
)
def test_a_request_grows_with_the_updates_of_a_call_within_half_the_lag(url, name, most_per_call, lag, items):
    replay = Replay.create(url, name, fields={"x": Field((), "int64")}, capacity=4096)
    replay.add({"x": np.arange(1024)}, np.ones(1024))
    sampler = Sampler(replay._storage, seed=0)
    sampler.draw(1)
    batches = Prefetcher(
        replay._storage, sampler, InlineExecutor(), batch_size=4, priority_lag=lag, most_per_call=most_per_call
    )
    assert batches.next(1000).ids.size == items
