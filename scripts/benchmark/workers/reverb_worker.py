"""A Reverb server and its clients. Items share their frames, and a dataset samples ahead."""

import fcntl
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
from reverb import structured_writer
from serving import serve
from timing import rate

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
with socket.socket() as handle:  # This process has a network of its own, whose loopback is still down.
    fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))

steps = dict(np.load(sys.argv[1]))
frames, depth, n = steps["frames"], int(steps["depth"]), 3
example = {"frame": frames[0, 0], "action": np.int64(0), "reward": np.float32(0), "discount": np.float32(1)}


def item(history: dict[str, Any]) -> dict[str, Any]:
    stacks = {"obs": history["frame"][-depth - n : -n], "next_obs": history["frame"][-depth:]}
    return stacks | {name: history[name][-n - 1] for name in ("action", "reward", "discount")}


pattern = item(structured_writer.create_reference_step(example))
configs = {table: [structured_writer.create_config(pattern, table)] for table in ("sampled", "filled")}
signature = structured_writer.infer_signature(configs["sampled"], example)


def table(name: str) -> reverb.Table:
    selectors = reverb.selectors.Prioritized(0.6), reverb.selectors.Fifo()
    return reverb.Table(name, *selectors, steps["actions"].size, reverb.rate_limiters.MinSize(1), signature=signature)


server = reverb.Server([table(name) for name in configs])
address = f"127.0.0.1:{server.port}"


def trail(env: int, length: int | None) -> Iterator[dict[str, np.ndarray]]:
    for frame, action, reward in zip(frames[env], steps["actions"][env], steps["rewards"][env, :length], strict=False):
        yield example | {"frame": frame, "action": action, "reward": reward}


def write_structured(length: int | None, env: int = 0, table: str = "filled") -> None:
    writer = reverb.Client(address).structured_writer(configs[table])
    for data in trail(env, length):
        writer.append(data)
    writer.end_episode(clear_buffers=True)
    writer.flush()


def write_trajectories(length: int) -> None:
    with reverb.Client(address).trajectory_writer(num_keep_alive_refs=depth + n) as writer:
        for count, data in enumerate(trail(0, length), 1):
            writer.append(data)
            if count >= depth + n:
                writer.create_item("filled", 1.0, item(writer.history))
                writer.flush(block_until_num_items=256)


def timed(write: Callable[[int], None]) -> Callable[[int], float]:
    return lambda length: length * rate(lambda: write(length), 0.01)


@cache
def sampler(size: int) -> tf.types.experimental.GenericFunction:
    dataset = reverb.TrajectoryDataset.from_table_signature(address, "sampled", 2 * size)
    batches, client = iter(dataset.batch(size, drop_remainder=True).prefetch(2)), reverb.TFClient(address)

    @tf.function
    def one_round() -> dict[str, tf.Tensor]:
        batch = next(batches)
        client.update_priorities("sampled", batch.info.key, tf.random.uniform([size], dtype=tf.float64))
        return batch.data

    return one_round


def sample(size: int, seconds: float) -> float:
    for _ in range(6):  # What was drawn ahead before the clock started does not count.
        sampler(size)()
    measured = size * rate(sampler(size), seconds)
    time.sleep(0.5)  # It draws ahead once more, which must not run in the next contestant's time.
    return measured


for env in range(len(frames)):
    write_structured(None, env, "sampled")
writers = {"TrajectoryWriter": timed(write_trajectories), "StructuredWriter": timed(write_structured)}
serve(version("dm-reverb"), sample=sample, **writers)
