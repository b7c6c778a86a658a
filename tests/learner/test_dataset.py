import numpy as np
import pytest
import torch

from apex.core.scheduler import INLINE, InlineExecutor
from apex.learner.dataset import Dataset, Prefetcher
from apex.replay.blocks import Block
from apex.replay.inserter import Inserter
from apex.replay.sampler import Sampler
from apex.run.demo_buffers import create_kept
from tests.support.runs import create_run


def fill(storage, marks):
    """Each item carries its mark as its return."""
    index = np.zeros(len(marks), int)
    columns = {"obs": index, "next_obs": index, "action": index, "discount": index, "n_step_return": np.array(marks)}
    block = storage.layout.pack(columns, dict.fromkeys(storage.layout.pools, np.zeros((1, 4), np.float32)))
    Inserter(storage).insert([Block(block, len(marks))], np.ones(len(marks)))


def test_a_share_of_each_batch_is_kept_items_and_each_replay_has_its_own_priorities(store, name):
    run = create_run(store, name, "replay.alpha=1")

    def prefetcher(storage, size):
        def send(columns):
            return {key: torch.tensor(column) for key, column in columns.items()}

        sampler = Sampler(storage, seed=0)
        return Prefetcher(storage, sampler, InlineExecutor(), batch_size=size, priority_lag=0, send=send)

    def draw(count):
        batches = [dataset.next(1) for _ in range(count)]
        return batches, np.concatenate([batch.data["n_step_return"] for batch in batches])

    dataset = Dataset(run, prefetcher, INLINE, batch_size=40, demo_share=0.25, imitated=["interventions"], seed=0)
    fill(run.storage, [0, 1])
    assert set(draw(32)[1].ravel()) == {0, 1}
    fill(create_kept(run, "demos"), [10, 11])
    fill(create_kept(run, "interventions"), [20, 21])
    batch = dataset.next(1).data
    assert (batch["is_imitated"] == (batch["n_step_return"] >= 20)).all()
    batches, marks = draw(20)
    assert ((marks >= 10).sum(1) == 10).all()
    for batch, its_marks in zip(batches, marks, strict=True):
        dataset.update_priorities(batch, np.where(np.isin(its_marks[None], [1, 10]), 9.0, 1.0))
    marks = draw(300)[1]
    shares = {mark: (marks == mark).mean() for mark in (0, 1, 10, 11, 20, 21)}
    assert shares == pytest.approx({0: 0.075, 1: 0.675, 10: 0.1125, 11: 0.0125, 20: 0.0625, 21: 0.0625}, abs=0.01)
