"""The replay alone, under a learner of your own: prioritized Q-learning with a table, on FrozenLake.

apex server & python examples/own_learner.py
"""

import os

import gymnasium
import numpy as np

from apex.replay import Field, Replay

url = os.environ.get("APEX_REDIS_URL", "redis://127.0.0.1:6379")
index, number = Field((), "int64"), Field((), "float32")
fields = {"state": index, "action": index, "reward": number, "discount": number, "next_state": index}
env, rng, q = gymnasium.make("FrozenLake-v1", is_slippery=False), np.random.default_rng(0), np.zeros((16, 4))

with Replay.create(url, "frozen-lake", fields=fields, capacity=20_000) as replay:
    for _ in range(1000):
        # Any number of other processes could be adding instead, through Replay.open(url, "frozen-lake").
        state, steps, is_over = env.reset()[0], [], False
        while not is_over:
            action = rng.integers(4)
            next_state, reward, terminated, truncated, _ = env.step(action)
            steps.append((state, action, reward, 0.0 if terminated else 0.9, next_state))
            state, is_over = next_state, terminated or truncated
        replay.add(dict(zip(fields, zip(*steps, strict=True), strict=True)))

        batch = replay.sample(64, beta=0.4)
        data = batch.data
        taken = data["state"], data["action"]
        errors = data["reward"] + data["discount"] * q[data["next_state"]].max(axis=1) - q[taken]
        q[taken] += 0.5 * batch.weights * errors
        replay.update_priorities(batch.ids, np.abs(errors) + 1e-3)

print(f"the value of the start is {q[0].max():.3f}; the shortest path is worth {0.9**5:.3f}")
