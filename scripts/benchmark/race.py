"""Wall time to a greedy score, against SBX or Stable-Baselines3. Start-up counts, and the evaluations do not."""

import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from statistics import fmean

import psutil

from apex.actor.local_envs import envs_of
from apex.agents.devices import choose_device
from apex.agents.registry import make_agent
from apex.config.settings import Settings
from apex.errors import NotFoundError
from apex.evaluator.play import play
from apex.run.state import Run
from apex.store.connection import Store
from apex.store.server import LocalServer
from scripts.benchmark.measure import Results, paused
from scripts.benchmark.peers import Worker
from scripts.benchmark.training import fill_cache

EPISODES, SEEDS = 10, (0, 1, 2)
PATIENCE = 2.2
"""A peer is stopped after this many times what apex took."""
RACES = {"CartPole-v1": (475, 2.0), "LunarLander-v3": (150, 5.0)}
"""The goal, and the seconds between evaluations. RL Zoo's DQN ends at about 150 on LunarLander."""


def race(results: Results, peer: str) -> None:
    for env, (goal, every) in RACES.items():
        fill_cache(env)
        finishes = {"apex": [], peer: []}
        for seed in SEEDS:
            finishes["apex"].append(_race_apex(env, seed, goal, every))
            limit = PATIENCE * finishes["apex"][-1]["seconds"]
            with closing(Worker(peer.lower())) as worker:
                results.versions[peer] = worker.version
                finishes[peer].append(worker.ask("race", env, seed, goal, EPISODES, every, limit))
        seconds = {name: [finish["seconds"] for finish in runs] for name, runs in finishes.items()}
        results.add(f"Time to a greedy {goal} on {env}", "s", seconds["apex"], peer, seconds[peer], is_time=True)
        results.rows[-1]["finishes"] = finishes
        for name, runs in finishes.items():
            for seed, finish in zip(SEEDS, runs, strict=True):
                if finish["score"] < goal:
                    print(f"| {name} with seed {seed} stopped short, at {finish['score']:.0f} | | | |")


def _race_apex(env: str, seed: int, goal: float, every: float) -> dict[str, float]:
    started, best = time.monotonic(), -float("inf")
    with LocalServer() as server, tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = [sys.executable, "-m", "apex", "train", f"--env={env}", f"--seed={seed}", "--device=cpu"]
        train = psutil.Popen([*command, f"--redis={server.url}", f"--out={folder}/race"], stdout=log, stderr=log)
        try:
            while best < goal and _is_running_after(train, every):
                paused_at = time.monotonic()
                with paused(train.pid):
                    best = max(best, _greedy_score(Store(server.url)))
                started += time.monotonic() - paused_at
            if best < goal and "the run has ended" not in (output := Path(log.name).read_text()):
                sys.exit(f"apex train failed:\n{output[-2000:]}")
            return {"seconds": time.monotonic() - started, "score": best}
        finally:
            with suppress(psutil.NoSuchProcess):
                train.terminate()
            train.wait()


def _is_running_after(process: psutil.Popen, seconds: float) -> bool:
    with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.poll() is None and process.is_running()


def _greedy_score(store: Store) -> float:
    with closing(store), suppress(NotFoundError):
        run = Run.open(store, "race")
        settings = Settings.from_sections(run.manifest.settings)
        if weights := run.weights():
            with closing(envs_of(run.manifest, settings, list(range(1000, 1000 + EPISODES)))) as envs:
                agent = make_agent(settings, envs.spaces, choose_device("cpu"))
                policy = agent.make_greedy_policy(epsilon=0, seed=0)
                policy.load(weights.tensors)
                return fmean(episode.score for episode in play(envs, policy, EPISODES, on_step=lambda _: True))
    return -float("inf")
