"""cpprb, in this process. It holds whole stacks, since its frame sharing does not work with n-step transitions."""

import sys
from importlib.metadata import version

import cpprb
import numpy as np
from serving import serve
from timing import rate

steps, rng = dict(np.load(sys.argv[1])), np.random.default_rng(0)
frames, depth, n = steps["frames"], int(steps["depth"]), 3
observation = {"shape": (depth, *frames.shape[2:]), "dtype": frames.dtype}
fields = {"obs": observation, "next_obs": observation, "action": {"dtype": np.int64}, "ret": {}, "discount": {}}
starts = np.arange(frames.shape[1] - depth - n)
buffer = cpprb.PrioritizedReplayBuffer(len(frames) * len(starts), fields, alpha=0.6)
for trail, actions, rewards in zip(frames, steps["actions"], steps["rewards"], strict=True):
    stacks = starts[:, None] + np.arange(depth)
    columns = {"obs": trail[stacks], "next_obs": trail[stacks + n], "action": actions[starts], "ret": rewards[starts]}
    buffer.add(**columns, discount=np.ones(len(starts)), priorities=rng.random(len(starts)))


def sample(size: int, seconds: float) -> float:
    return size * rate(lambda: buffer.update_priorities(buffer.sample(size, 0.4)["indexes"], rng.random(size)), seconds)


serve(version("cpprb"), sample=sample)
