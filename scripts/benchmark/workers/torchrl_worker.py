"""TorchRL's prioritized buffer on its Redis storage. It stores whole stacks, and keeps priorities in this process."""

import sys
from importlib.metadata import version

import numpy as np
import torch
from serving import serve
from tensordict import TensorDict
from timing import rate
from torchrl.data import PrioritizedSampler, ReplayBuffer
from torchrl.data.replay_buffers import StoreStorage

steps, socket = dict(np.load(sys.argv[1])), sys.argv[2]
frames, depth, n = steps["frames"], int(steps["depth"]), 3
starts = np.arange(frames.shape[1] - depth - n)
capacity = len(frames) * len(starts)
storage = StoreStorage(capacity, unix_socket_path=socket)
buffer = ReplayBuffer(storage=storage, sampler=PrioritizedSampler(capacity, alpha=0.6, beta=0.4))
for trail, actions, rewards in zip(frames, steps["actions"], steps["rewards"], strict=True):
    stacks = starts[:, None] + np.arange(depth)
    columns = {"obs": trail[stacks], "next_obs": trail[stacks + n], "action": actions[starts], "ret": rewards[starts]}
    items = TensorDict(columns | {"discount": np.ones(len(starts), np.float32)}, [len(starts)])
    buffer.update_priority(buffer.extend(items), torch.rand(len(starts)))


def sample(size: int, seconds: float) -> float:
    def one_round() -> None:
        batch, drawn = buffer.sample(size, return_info=True)
        assert len(batch["obs"]) == size
        buffer.update_priority(drawn["index"], torch.rand(size))

    return size * rate(one_round, seconds)


serve(version("torchrl"), sample=sample)
