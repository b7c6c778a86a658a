"""The replay on a real server, against a slow and obvious twin."""

from collections import deque

import numpy as np
import pytest

from apex.replay import Field, Replay
from apex.replay.shard import FLOOR, split_ids

FIELDS = {"serial": Field((), "int64"), "noise": Field((3,), "float32")}


class Model:
    """Knows the order of eviction only: within a shard, the oldest items go first."""

    def __init__(self, alpha):
        self.alpha = alpha
        self.shards = {}
        self.items = {}
        self.priorities = {}

    def add(self, ids, serials, noise, priorities):
        for _, shard, positions, _ in split_ids(ids):
            self.shards.setdefault(shard, deque()).extend(ids[positions].tolist())
        for i, item_id in enumerate(ids.tolist()):
            assert item_id not in self.items, "an id was used twice"
            self.items[item_id] = (serials[i], noise[i].tobytes())
            self.priorities[item_id] = priorities[i]

    def evict_down_to(self, shard, size):
        ids = self.shards.get(shard, deque())
        while len(ids) > size:
            del self.priorities[ids.popleft()]

    def update(self, ids, priorities):
        dropped = 0
        for item_id, priority in zip(ids.tolist(), priorities, strict=True):
            if item_id in self.priorities:
                self.priorities[item_id] = priority
            else:
                dropped += 1
        return dropped

    def probabilities(self):
        masses = {item_id: max(priority, FLOOR) ** self.alpha for item_id, priority in self.priorities.items()}
        total = sum(masses.values())
        return {item_id: mass / total for item_id, mass in masses.items()}


def random_priorities(rng, count):
    return np.where(rng.random(count) < 0.05, 0, 10 ** rng.uniform(-6, 6, count))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("capacity", "shards"), [(1, 1), (3, 1), (3, 3), (100, 1), (1000, 1), (1000, 3), (9000, 2)])
def test_random_operations_of_several_clients_agree_with_the_model(url, name, capacity, shards, seed):
    rng = np.random.default_rng([seed, capacity, shards])
    alpha = rng.choice([0.0, 0.5, 1.0])
    first = Replay.create(url, name, fields=FIELDS, capacity=capacity, alpha=alpha, shards=shards, resident=True)
    clients = [first, Replay.open(url, name, resident=False), Replay.open(url, name, resident=True)]
    storage, model, serial = first._storage, Model(alpha), 0
    for step in range(120):
        client, action = clients[rng.integers(3)], rng.choice(["add", "update", "sample"]) if step else "add"
        if action == "add":
            count = int(rng.integers(1, capacity // 4 + 4)) if rng.random() < 0.97 else 2 * capacity + 1
            serials, noise = serial + np.arange(count), rng.random((count, 3), np.float32)
            priorities = random_priorities(rng, count)
            model.add(client.add({"serial": serials, "noise": noise}, priorities), serials, noise, priorities)
            serial += count
            for shard in storage.shards:
                state = shard.state()
                size = state.next - state.oldest
                assert min(state.next, shard.capacity - storage.manifest.block_items + 1) <= size <= shard.capacity
                model.evict_down_to(shard.index, size)
            assert len(client) == len(model.priorities)
        elif action == "update":
            recent = list(model.items)[-2 * capacity :]  # About half of them are evicted, and some are repeated.
            ids = rng.choice(recent, rng.integers(1, 200))
            priorities = random_priorities(rng, len(ids))
            assert client.update_priorities(ids, priorities) == model.update(ids, priorities)
        else:
            batch, expected = client.sample(64, beta=0.7), model.probabilities()
            np.testing.assert_allclose(batch.probabilities, [expected[i] for i in batch.ids.tolist()], rtol=1e-6)
            weights = (len(expected) * batch.probabilities) ** -0.7
            np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-6)
            got = zip(batch.data["serial"], map(bytes, batch.data["noise"]), strict=True)
            assert list(got) == [model.items[i] for i in batch.ids.tolist()]
    assert serial > capacity, "the replay never wrapped around"


@pytest.mark.parametrize(("count", "shards"), [(3, 1), (200, 4), (10_000, 2)])
def test_items_are_drawn_as_often_as_their_priorities_say(url, name, count, shards):
    rng = np.random.default_rng(count)
    replay = Replay.create(url, name, fields=FIELDS, capacity=2 * count, alpha=0.6, shards=shards, seed=0)
    priorities = rng.uniform(0.1, 10, count) * np.where(np.arange(count) < count // 4, 20, 1)
    ids = replay.add({"serial": np.arange(count), "noise": np.zeros((count, 3))}, np.ones(count))
    replay.sample(1)
    replay.update_priorities(ids, priorities)
    draws = 400_000
    seen = np.bincount(replay.sample(draws).data["serial"], minlength=count)
    expected = draws * priorities**0.6 / (priorities**0.6).sum()
    chi_square, freedom = ((seen - expected) ** 2 / expected).sum(), count - 1
    assert chi_square < freedom + 5 * (2 * freedom) ** 0.5
