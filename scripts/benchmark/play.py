"""Random play, recorded once, so that every contestant stores the same steps."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from apex.adders.adder import Items, initial_priorities
from apex.adders.nstep import NStepAdder, transition_fields
from apex.config.sections import AtariSettings, EnvSettings
from apex.core.arrays import Array
from apex.core.steps import PolicyOutput
from apex.envs.make import make_envs
from apex.replay.inserter import Inserter
from apex.replay.storage import Manifest, Storage
from apex.store.connection import Store

ENVS = 8


def priorities_of(blocks: list[Items]) -> Array:
    return initial_priorities(blocks, lambda observations, _: np.ones(len(observations)))


class Recording:
    def __init__(self, env: str, items: int) -> None:
        rng = np.random.default_rng(0)
        self.steps = []
        with closing(make_envs(EnvSettings(env), AtariSettings(), seeds=list(range(ENVS)), threads=2)) as envs:
            self.spaces = envs.spaces
            for _ in range(items // ENVS):
                values = rng.random((2, ENVS))
                decision = PolicyOutput(rng.integers(envs.spaces.actions, size=ENVS), *values)
                self.steps.append((envs.observations, decision, envs.step(decision.actions)))

    def save(self, path: Path) -> None:
        """For the peers' workers: arrays by environment and step."""
        stacked = self.spaces.frames_per_step > 1
        columns = {
            "frames": [observations[:, -1] if stacked else observations for observations, _, _ in self.steps],
            "actions": [decision.actions for _, decision, _ in self.steps],
            "rewards": [outcome.rewards.astype(np.float32) for _, _, outcome in self.steps],
        }
        arrays: dict[str, Any] = {name: np.stack(column, 1) for name, column in columns.items()}
        np.savez(path, depth=4 if stacked else 1, **arrays)

    def flushes(self, storage: Storage, *, steps: int) -> Iterator[list[Items]]:
        """What an actor's adder makes of every so many steps."""
        block_items = storage.manifest.block_items
        adder = NStepAdder(self.spaces, n=3, gamma=0.99, block_items=block_items)
        for start in range(0, len(self.steps), steps // ENVS):
            yield [items for step in self.steps[start : start + steps // ENVS] for items in adder.add(*step)]

    def replay(self, store: Store, name: str, capacity: int) -> Storage:
        """A full replay. The steps are repeated if they are too few."""
        manifest = Manifest.new(name, transition_fields(self.spaces), capacity=capacity, alpha=0.6, shards=1)
        storage = Storage.create(store, name, manifest)
        (everything,) = self.flushes(storage, steps=ENVS * len(self.steps))
        blocks = [block for items in everything for block in items.pack(storage.layout)]
        while storage.stats().inserted < capacity:
            Inserter(storage).insert(blocks, priorities_of(everything))
        return storage
