"""Stable-Baselines3 on slow simulators, with RL Zoo's settings. Its counts of steps are divided among them."""

import time
from functools import partial
from typing import Any

from slow_simulator import Slow
from zoo import NAMES, NETWORK, ZOO, reaches_goal, time_to_goal


def _settings(algorithm: str, task: str, envs: int) -> tuple[int, dict[str, Any]]:
    """The budget of steps, which some schedules follow, and the arguments."""
    if algorithm == "DQN":
        budget, values = ZOO[task]
        arguments = dict(zip(NAMES, values, strict=True)) | {"policy_kwargs": NETWORK}
        return budget, arguments | {"train_freq": max(1, arguments["train_freq"] // envs)}
    if algorithm == "SAC":
        return 20_000, {"learning_rate": 1e-3, "gradient_steps": -1}
    if task == "CartPole-v1":
        schedules = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
        return 100_000, {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20} | schedules
    noise = {"use_sde": True, "sde_sample_freq": 4}
    return 100_000, {"n_steps": 4096 // envs, "gamma": 0.9, "learning_rate": 1e-3} | noise


def scale(
    algorithm: str, task: str, wait: float, envs: int, seed: int, goal: float, episodes: list[list[int]], limit: float
) -> float:
    """Return the seconds from the first step to a confirmed score, or `limit`. Scoring is off the clock."""
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import SubprocVecEnv

    torch.set_num_threads(1)  # On two cores, that is faster than its default.
    simulators = SubprocVecEnv([partial(Slow, task, wait)] * envs, start_method="fork")
    budget, arguments = _settings(algorithm, task, envs)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", simulators, seed=seed, **arguments)
    is_solved = partial(reaches_goal, model, task, goal, episodes)
    seconds = time_to_goal(
        model, budget, is_solved, lambda elapsed: max(1.0, 0.03 * elapsed), started=time.monotonic(), limit=limit
    )
    simulators.close()
    return seconds
