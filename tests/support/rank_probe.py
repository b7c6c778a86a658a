"""Takes updates on this rank's share of fixed batches, and saves the trainer's state. Also runs as one rank."""

import sys
from types import SimpleNamespace

import numpy as np

from apex.adders.sequences import sequence_fields
from apex.config.agents import NetworkSettings, OptimizerSettings
from apex.config.sections import ReplaySettings
from apex.core.signals import Stop
from apex.learner.dataset import Batches
from apex.learner.loop import Updater
from apex.learner.ranks import Vote, open_ranks
from tests.support.agents import LEVERS, VECTORS, make_agent, played_batch, random_batch, windows

KINDS = ("dqn", "dpg", "r2d2")


def train(ranks, *, calibrates=False, kind="dqn", most_per_call=1):
    network = NetworkSettings(width=8, subtract_background=calibrates, normalize_observations=calibrates)
    spaces, own = {"dqn": (VECTORS, {}), "dpg": (LEVERS, {"dpg": {}}), "r2d2": (VECTORS, {"r2d2": {}})}[kind]
    agent = make_agent(spaces, network, noisy=False, target_every=2, normalize_rewards=calibrates, **own)
    trainer = agent.make_trainer(OptimizerSettings(clip_norm=1))
    data = [random_batch(spaces, 8, seed) for seed in range(5)]
    if kind == "r2d2":
        data = [played_batch(agent, sequence_fields(spaces, windows(agent)), trainer.weights(), [16])[0]] * 5
    share = slice(ranks.rank, None, ranks.size)
    whole = Batches(
        {name: np.stack([batch[name][share] for batch in data]) for name in data[0]},
        np.stack([np.arange(8)[share]] * 5),
        np.stack([np.random.default_rng(seed).random(8)[share] for seed in range(5)]),
    )
    batches = [whole[step : step + 1] for step in range(5)]
    if most_per_call > 1:  # The ranks have different numbers of batches ready.
        batches = [whole[:1], whole[1:]] if ranks.rank else [whole]
    batches.insert(2 + ranks.rank, None)  # Each rank finds its replay empty at another moment.
    source = SimpleNamespace(next=lambda count: batches.pop(0), update_priorities=lambda *_: None, reads_ahead=True)
    updater = Updater(source, trainer, ranks, ReplaySettings(), 0)
    while updater.steps < 5:
        updater.update(most_per_call)
    return trainer.state()


if __name__ == "__main__":
    with open_ranks(Stop()) as ranks:
        ranks.begin(b"go")
        for kind in KINDS:
            np.savez(f"{sys.argv[1]}/{kind}-{ranks.rank}.npz", **train(ranks, kind=kind))
        np.savez(f"{sys.argv[1]}/calibrated-{ranks.rank}.npz", **train(ranks, calibrates=True))
        np.savez(f"{sys.argv[1]}/several-{ranks.rank}.npz", **train(ranks, most_per_call=2))
        ranks.agree(Vote.STOP)
        if ranks.rank:
            ranks.begin()
