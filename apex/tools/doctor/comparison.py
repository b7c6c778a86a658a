"""A process that compares an agent's compiled update on a device with its eager one on the CPU, and prints JSON.

python -m apex.tools.doctor.comparison SETTING=VALUE...
"""

import json
import logging
import sys
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from apex.agents.devices import choose_device
from apex.agents.registry import make_agent
from apex.agents.trainer import Trainer
from apex.config.resolving import RunSpec
from apex.config.sources import Overrides
from apex.core.arrays import STATISTICS, Array
from apex.envs.make import make_envs
from apex.jit import Compiler
from apex.launch.planning import plan
from apex.learner.build import build_trainer
from apex.learner.dataset import DeviceTransfer
from apex.replay.blocks import Layout
from apex.replay.reader import Columns, Reader

_UPDATES, _BLOCKS = 30, 200


def compare(spec: RunSpec) -> dict[str, Any]:
    """The devices draw different random numbers, so the settings must make an update that draws none."""
    on_cpu = replace(spec.settings, learner=replace(spec.settings.learner, device="cpu"))
    reference = build_trainer(on_cpu, spec.spaces, seed=0)
    trainer = build_trainer(spec.settings, spec.spaces, seed=0)
    transfer = DeviceTransfer(trainer.device)
    trainer.restore(reference.state())
    batches, start = _played_batches(spec), _flat_weights(reference)
    wanted = _train(reference, batches)
    with closing(Compiler("the update", transfer.device, wait=lambda: True)) as compiler:
        trainer.compile(compiler)
        found = _train(trainer, [transfer.send(batch) for batch in batches])
    moves = [_flat_weights(each) - start for each in (trainer, reference)]
    return {
        "is_compiled": trainer.is_compiled,
        "is_replayed": trainer.is_replayed,
        "difference": max(_difference(found, wanted), _difference(*moves)),
        "rate": _updates_per_second(trainer, transfer.send(batches[0])),
        "reference_rate": _updates_per_second(reference, batches[0]),
    }


def _played_batches(spec: RunSpec) -> list[Columns]:
    settings, rng = spec.settings, np.random.default_rng(0)
    agent, layout = make_agent(settings, spec.spaces, choose_device("cpu")), Layout(settings.item_fields(spec.spaces))
    policy = agent.make_exploring_policy(positions=np.zeros(4), noise_every=1, seed=0)
    adder, blocks = agent.make_adder(block_items=1), list[bytes]()
    with closing(make_envs(settings.env, settings.atari, seeds=[0, 1, 2, 3])) as envs:
        while len(blocks) < _BLOCKS:
            observations, decision = envs.observations, policy.act(envs.observations)
            outcome = envs.step(decision.actions)
            policy.observe(outcome)
            outcome.shape_rewards(settings.agent.shape_rewards)
            blocks += [layout.seal(items.pack(layout).data) for items in adder.add(observations, decision, outcome)]
    draws = rng.integers(_BLOCKS, size=(_UPDATES, size := settings.learner.batch_size))
    return [Reader(layout).gather([blocks[index] for index in drawn], np.zeros(size, int)) for drawn in draws]


def _train(trainer: Trainer, batches: list[Any], first: int = 0) -> Array:
    weights = np.linspace(0.5, 1, len(batches[0]["action"]), dtype=np.float32)[None]
    stacks = ({path: column[None] for path, column in batch.items()} for batch in batches)
    return np.array([trainer.update(data, weights, step).priorities[0] for step, data in enumerate(stacks, first)])


def _updates_per_second(trainer: Trainer, batch: Any) -> float:
    started, updates = time.perf_counter(), 0
    while time.perf_counter() - started < 1:
        updates += len(_train(trainer, [batch] * 16, first=_UPDATES))
    return updates / (time.perf_counter() - started)


def _flat_weights(trainer: Trainer) -> Array:
    state = trainer.state()
    return np.concatenate([state[name].ravel() for name in state if "optimizer" not in name and STATISTICS not in name])


def _difference(found: Array, wanted: Array) -> float:
    return float(np.nan_to_num(np.linalg.norm(found - wanted) / np.linalg.norm(wanted), nan=1.0))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    print(json.dumps(compare(plan(Overrides.load(assignments=sys.argv[1:])))))
