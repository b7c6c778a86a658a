"""For the doctor: compares an agent's compiled update on a device with its eager update on the CPU."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from apex.agents.devices import choose_device
from apex.agents.registry import make_agent
from apex.agents.trainer import Trainer
from apex.config.resolving import RunSpec
from apex.config.sources import Overrides
from apex.core.arrays import STATISTICS, Array
from apex.core.process import Parent
from apex.envs.make import make_envs
from apex.jit import Compiler
from apex.launch.planning import plan
from apex.learner.build import build_trainer
from apex.learner.dataset import DeviceTransfer
from apex.replay.blocks import Layout
from apex.replay.reader import Columns, Reader

_UPDATES = 30
_BLOCKS = 200


class UpdateComparison(NamedTuple):
    is_compiled: bool
    is_replayed: bool
    difference: float
    """The relative difference of the priorities, or of the weights' movement, whichever is larger."""
    rate: float
    reference_rate: float
    """Updates per second on the device, and eagerly on the CPU."""


def compare_in_child(_: Parent, assignments: Sequence[str]) -> UpdateComparison:
    logging.basicConfig(format="%(message)s")
    return compare(plan(Overrides.load(assignments=assignments)))


def compare(spec: RunSpec) -> UpdateComparison:
    """Take the same updates both ways. Devices draw different random numbers, so the update must draw none."""
    on_cpu = replace(spec.settings, learner=replace(spec.settings.learner, device="cpu"))
    reference = build_trainer(on_cpu, spec.spaces, seed=0)
    trainer = build_trainer(spec.settings, spec.spaces, seed=0)
    transfer = DeviceTransfer(trainer.device)
    trainer.restore(reference.state())
    batches = _played_batches(spec)
    start = _flat_weights(reference)
    expected = _train(reference, batches)
    with closing(Compiler("the update", transfer.device, wait=lambda: True)) as compiler:
        trainer.compile(compiler)
        found = _train(trainer, [transfer.send(batch) for batch in batches])
    moves = [_flat_weights(each) - start for each in (trainer, reference)]
    return UpdateComparison(
        is_compiled=trainer.is_compiled,
        is_replayed=trainer.is_replayed,
        difference=max(_difference(found, expected), _difference(*moves)),
        rate=_updates_per_second(trainer, transfer.send(batches[0])),
        reference_rate=_updates_per_second(reference, batches[0]),
    )


def _played_batches(spec: RunSpec) -> list[Columns]:
    """Play four environments, and draw a batch for each update from their items."""
    settings = spec.settings
    agent = make_agent(settings, spec.spaces, choose_device("cpu"))
    layout = Layout(settings.item_fields(spec.spaces))
    adder = agent.make_adder(block_items=1)
    blocks: list[bytes] = []
    with closing(make_envs(settings.env, settings.atari, seeds=[0, 1, 2, 3])) as envs:
        policy = agent.make_exploring_policy(positions=np.zeros(len(envs.observations)), noise_every=1, seed=0)
        while len(blocks) < _BLOCKS:
            observations = envs.observations
            output = policy.act(observations)
            step = envs.step(output.actions)
            policy.observe(step)
            step.shape_rewards(settings.agent.shape_rewards)
            for items in adder.add(observations, output, step):
                blocks += [layout.seal(block.data) for block in items.pack(layout)]
    size = settings.learner.batch_size
    draws = np.random.default_rng(0).integers(_BLOCKS, size=(_UPDATES, size))
    return [Reader(layout).gather([blocks[index] for index in drawn], np.zeros(size, int)) for drawn in draws]


def _train(trainer: Trainer, batches: list[Any], first: int = 0) -> Array:
    weights = np.linspace(0.5, 1, len(batches[0]["action"]), dtype=np.float32)[None]
    stacks = ({path: column[None] for path, column in batch.items()} for batch in batches)
    return np.array([trainer.update(data, weights, step).priorities[0] for step, data in enumerate(stacks, first)])


def _updates_per_second(trainer: Trainer, batch: Any) -> float:
    started = time.perf_counter()
    updates = 0
    while time.perf_counter() - started < 1:
        updates += len(_train(trainer, [batch] * 15, first=1))  # None of these refreshes the statistics.
    return updates / (time.perf_counter() - started)


def _flat_weights(trainer: Trainer) -> Array:
    state = trainer.state()
    return np.concatenate([state[name].ravel() for name in state if "optimizer" not in name and STATISTICS not in name])


def _difference(found: Array, expected: Array) -> float:
    return float(np.nan_to_num(np.linalg.norm(found - expected) / np.linalg.norm(expected), nan=1.0))
