"""Wall time to a confirmed score, against SBX or Stable-Baselines3. Start-up counts, and the scoring does not."""

import math
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from statistics import median

from scripts.benchmark.goals import GOALS, SEEDS, episode_seeds, reaches_goal, training
from scripts.benchmark.measure import Results, paused
from scripts.benchmark.peers import Worker
from scripts.benchmark.training import fill_cache
from scripts.benchmark.workers.timing import seconds_to_next_score

TASKS = ("CartPole-v1", "LunarLander-v3", "Pendulum-v1", "Hopper-v5")
PATIENCE = 2.2
"""A peer is stopped after this many times apex's median."""
MOST_SECONDS = 240
"""apex is stopped after this long, and its time then counts as infinite."""


def race(results: Results, peer: str) -> None:
    for task in TASKS:
        fill_cache(task)
        ours = [_race_apex(task, seed) for seed in SEEDS]
        limit = PATIENCE * min(median(ours), MOST_SECONDS)
        theirs = []
        for seed in SEEDS:
            with closing(Worker(peer.lower())) as worker:
                results.versions[peer] = worker.version
                theirs.append(worker.ask("race", task, seed, GOALS[task], episode_seeds(task), limit))
        title = f"Time to {GOALS[task]} on {task}"
        results.add(title, "s", ours, f"{peer}, stopped at {limit:.0f} s", theirs, is_time=True)
        with tempfile.TemporaryDirectory() as empty:
            cold = _race_apex(task, SEEDS[0], {"XDG_CACHE_HOME": empty})
        results.add(f"{title}, first seed, cold cache", "s", [cold], "warm", ours[:1], is_time=True)


def _race_apex(task: str, seed: int, variables: Mapping[str, str] | None = None) -> float:
    started = time.monotonic()
    with training([f"--env={task}", f"--seed={seed}", "--steps=1e9"], variables) as train:
        run = train.await_first_step()
        while True:
            train.sleep(seconds_to_next_score(time.monotonic() - started))
            with paused(train.process.pid):
                seconds = time.monotonic() - started
                if reaches_goal(run, task):
                    return seconds
                if seconds >= MOST_SECONDS:
                    return math.inf
                started = time.monotonic() - seconds
