"""The DQN of Stable-Baselines3 or of SBX, with the settings of RL Zoo 2.9's hyperparams/dqn.yml."""

import importlib
import time
from typing import Any

NETWORK = {"net_arch": [256, 256]}
NAMES = (
    *("learning_rate", "batch_size", "buffer_size", "learning_starts", "target_update_interval"),
    *("train_freq", "gradient_steps", "exploration_fraction", "exploration_final_eps"),
)
ZOO = {
    "CartPole-v1": (50_000, (2.3e-3, 64, 100_000, 1000, 10, 256, 128, 0.16, 0.04)),
    "LunarLander-v3": (100_000, (6.3e-4, 128, 50_000, 0, 250, 4, -1, 0.12, 0.1)),
}


def race(library: str, env: str, seed: int, goal: float, episodes: int, every: float, limit: float) -> dict[str, Any]:
    started = time.monotonic()
    dqn = importlib.import_module(library).DQN  # Importing is part of the time, as it is for apex.
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    budget, values = ZOO[env]
    model = dqn("MlpPolicy", env, seed=seed, **dict(zip(NAMES, values, strict=True)), policy_kwargs=NETWORK)
    scores: list[float] = []
    due = time.monotonic() + every

    def goes_on(*_: object) -> bool:
        nonlocal started, due
        if (now := time.monotonic()) >= due:
            scores.append(evaluate_policy(model, make_vec_env(env, episodes, seed=1000), episodes)[0])
            started, due = started + time.monotonic() - now, time.monotonic() + every
        return not scores or (scores[-1] < goal and time.monotonic() - started < limit)

    model.learn(budget, callback=goes_on)
    return {"seconds": time.monotonic() - started, "score": float(max(scores))}
