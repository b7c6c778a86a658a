"""The score that solves each task, and how a benchmark finds out that a run's newest weights have reached it."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from apex.actor.local_envs import envs_of
from apex.agents.devices import choose_device, set_up_torch
from apex.agents.registry import make_agent
from apex.config.sections import EnvSettings
from apex.config.settings import Settings
from apex.errors import NotFoundError
from apex.evaluator.play import play
from apex.run.state import Run
from apex.store.connection import Store
from apex.store.server import LocalServer

SEEDS = (0, 1, 2)
GOALS = {"CartPole-v1": 475, "Pendulum-v1": -200, "LunarLander-v3": 150, "Hopper-v5": 1000}
"""RL Zoo's DQN ends at about 150 on LunarLander."""
_EPISODES = {"Pendulum-v1": (30, 100)}
"""How many reach the goal first, and how many confirm it, if not 10 and 30. A pendulum's return follows its start."""


def episode_seeds(task: str) -> list[list[int]]:
    """Those of the episodes that reach the goal first, and of those that confirm it."""
    first, further = _EPISODES.get(task, (10, 30))
    return [list(range(1000, 1000 + first)), list(range(2000, 2000 + further))]


def reaches_goal(run: Run, task: str) -> bool:
    """Whether the newest weights reach it on some episodes, and then on more."""
    return all(greedy_return(run, task, seeds) >= GOALS[task] for seeds in episode_seeds(task))


def greedy_return(run: Run, task: str, seeds: list[int]) -> float:
    """The newest weights' mean over an episode for each seed. Without weights, it is minus infinity."""
    weights = run.weights()
    if not weights:
        return -math.inf
    settings = replace(Settings.from_sections(run.manifest.settings), env=EnvSettings(task))
    with closing(envs_of(run.manifest, settings, seeds)) as envs:
        policy = make_agent(settings, envs.spaces, choose_device("cpu")).make_greedy_policy(epsilon=0, seed=0)
        policy.load(weights.tensors)
        return fmean(each.score for each in play(envs, policy, len(seeds), on_step=lambda _: True))


@dataclass
class Training:
    """An `apex train` that runs beside the benchmark."""

    process: subprocess.Popen
    store: Store
    log: Path

    def sleep(self, seconds: float) -> None:
        if self.process.poll() is not None:
            sys.exit(f"apex train ended short of the goal:\n{self.log.read_text()[-2000:]}")
        time.sleep(seconds)

    def await_first_step(self) -> Run:
        run = None
        while not (run and run.progress().env_steps):
            self.sleep(0.02)
            with suppress(NotFoundError):
                run = run or Run.open(self.store, "timed")
        return run


@contextmanager
def training(options: Sequence[str], variables: Mapping[str, str] | None = None) -> Iterator[Training]:
    """Start the command on a private server, and stop it on leaving."""
    set_up_torch(threads=1, seed=0)
    with LocalServer() as server, tempfile.TemporaryDirectory() as folder:
        places = ["--device=cpu", f"--redis={server.url}", f"--out={folder}/timed"]
        command = [sys.executable, "-m", "apex", "train", *places, *options]
        path = Path(folder, "log")
        with (
            path.open("w") as log,
            closing(Store(server.url)) as store,
            subprocess.Popen(command, env={**os.environ, **(variables or {})}, stdout=log, stderr=log) as process,
        ):
            try:
                yield Training(process, store, path)
            finally:
                process.terminate()
