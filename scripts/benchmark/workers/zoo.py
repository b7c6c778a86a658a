"""The DQN and SAC of Stable-Baselines3 or of SBX, with the settings in RL Zoo 2.9's hyperparams."""

import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from timing import seconds_to_next_score

NETWORK = {"net_arch": [256, 256]}
NAMES = (
    *("learning_rate", "batch_size", "buffer_size", "learning_starts", "target_update_interval"),
    *("train_freq", "gradient_steps", "exploration_fraction", "exploration_final_eps"),
)
ZOO = {
    "CartPole-v1": (50_000, (2.3e-3, 64, 100_000, 1000, 10, 256, 128, 0.16, 0.04)),
    "LunarLander-v3": (100_000, (6.3e-4, 128, 50_000, 0, 250, 4, -1, 0.12, 0.1)),
}
SAC = {"Pendulum-v1": (20_000, {"learning_rate": 1e-3}), "Hopper-v5": (1_000_000, {"learning_starts": 10_000})}


def race(library: str, task: str, seed: int, goal: float, episodes: list[list[int]], limit: float) -> float:
    """Return the seconds until a confirmed score, or `limit`. Importing is part of the time, as it is for apex."""
    started = time.monotonic()
    algorithms = importlib.import_module(library)
    if task in SAC:
        budget, arguments = SAC[task]
        model = algorithms.SAC("MlpPolicy", task, seed=seed, **arguments)
    else:
        budget, values = ZOO[task]
        arguments = dict(zip(NAMES, values, strict=True))
        model = algorithms.DQN("MlpPolicy", task, seed=seed, **arguments, policy_kwargs=NETWORK)
    is_solved = partial(reaches_goal, model, task, goal, episodes)
    return time_to_goal(model, budget, is_solved, seconds_to_next_score, started=started, limit=limit)


def reaches_goal(model: Any, task: str, goal: float, episodes: list[list[int]]) -> bool:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    scores = (evaluate_policy(model, make_vec_env(task, len(each), seed=each[0]), len(each))[0] for each in episodes)
    return all(score >= goal for score in scores)


def time_to_goal(
    model: Any,
    budget: int,
    is_solved: Callable[[], bool],
    interval: Callable[[float], float],
    *,
    started: float,
    limit: float,
) -> float:
    """Train, and score at intervals, off the clock. Schedules follow `budget`, but training goes on past it."""
    due = interval(0)
    seconds = None

    def goes_on(*_: object) -> bool:
        nonlocal started, due, seconds
        elapsed = time.monotonic() - started
        if elapsed >= due:
            if elapsed >= limit or is_solved():
                seconds = min(elapsed, limit)
            started = time.monotonic() - elapsed
            due = min(limit, elapsed + interval(elapsed))
        return seconds is None

    while seconds is None:
        model.learn(budget, callback=goes_on, reset_num_timesteps=False)
    return seconds
