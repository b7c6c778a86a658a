"""Takes updates on this rank's share of fixed batches, and saves the trainer's state. Also runs as one rank."""

import sys
from types import SimpleNamespace

import numpy as np

from apex.agents.settings import NetworkSettings, OptimizerSettings
from apex.launch.ranks import open_team
from apex.launch.signals import Stop
from apex.roles.prefetcher import Drawn
from apex.roles.settings import ReplaySettings
from apex.roles.team import Vote
from apex.roles.updater import Updater
from tests.support.agents import VECTORS, make_agent, random_batch


def train(team, *, subtract_background):
    network = NetworkSettings(width=8, subtract_background=subtract_background)
    trainer = make_agent(noisy=False, target_every=2, network=network).trainer(OptimizerSettings(clip_norm=1))
    share = slice(team.rank, None, team.size)
    batches = [
        Drawn(
            {name: column[share].copy() for name, column in random_batch(VECTORS, 8, seed).items()},
            np.arange(8)[share],
            np.random.default_rng(seed).random(8)[share],
        )
        for seed in range(5)
    ]
    batches.insert(2 + team.rank, None)  # Each rank finds its replay empty at another moment.
    source = SimpleNamespace(next=lambda: batches.pop(0), update_priorities=lambda *_: None)
    updater, step = Updater(trainer, source, team, ReplaySettings()), 0
    while step < 5:
        step += updater.update(step) is Vote.GO
    return trainer.state()


if __name__ == "__main__":
    with open_team(Stop()) as team:
        team.begin(b"go")
        np.savez(f"{sys.argv[1]}/plain-{team.rank}.npz", **train(team, subtract_background=False))
        np.savez(f"{sys.argv[1]}/calibrated-{team.rank}.npz", **train(team, subtract_background=True))
        team.agree(Vote.STOP)
        if team.rank:
            team.begin()
