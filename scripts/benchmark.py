"""Measures the replay against in-process cpprb in one run, and what an Atari transition costs Redis.

    pip install cpprb
    python -m scripts.benchmark

Both replays hold the same n-step transitions, from random play. Run it on a quiet machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing

import cpprb
import numpy as np

from apex.envs.registry import make_envs
from apex.envs.settings import AtariSettings, EnvSettings
from apex.experience.nstep import NStepAdder, transition_fields
from apex.experience.steps import Decision
from apex.replay import Replay
from apex.replay.inserter import Block, Inserter
from apex.replay.manifest import Manifest
from apex.replay.storage import Storage
from apex.store.connection import Store
from apex.store.server import local_server

BATCH, ALPHA, BETA, ENVS = 512, 0.6, 0.4, 8
RNG = np.random.default_rng(0)


def fill(store: Store, name: str, env: str, items: int) -> Storage:
    """A full replay, written as an actor and its writer would."""
    with closing(make_envs(EnvSettings(env), AtariSettings(), seeds=list(range(ENVS)))) as envs:
        manifest = Manifest.new(name, transition_fields(envs.spaces), capacity=items, alpha=ALPHA, shards=1)
        storage = Storage.create(store, name, manifest)
        adder = NStepAdder(
            envs.spaces, n=3, gamma=0.99, block_items=manifest.block_items, evaluate=lambda _: np.ones(1)
        )
        inserter, inserted = Inserter(storage), 0
        while inserted < items:
            values = {"action_values": RNG.random(ENVS), "state_values": RNG.random(ENVS)}
            decision, observations = Decision(RNG.integers(envs.spaces.actions, size=ENVS), values), envs.observations
            for block in adder.add(observations, decision, envs.step(decision.actions)):
                packed = Block(storage.layout.pack(block.columns, block.pools), len(block.priorities))
                inserted += len(inserter.insert([packed], block.priorities))
    return storage


def pages(storage: Storage) -> Iterator[dict[str, np.ndarray]]:
    """Every item of a replay of one shard, a few at a time."""
    (shard,) = storage.shards
    look = shard.look()
    offsets = shard.read_table(0, shard.capacity)["offset"]
    for counters in np.array_split(np.arange(look.oldest, look.next), 100):
        page_offsets = offsets[counters % shard.capacity]
        yield storage.layout.gather(shard.fetch(look.epoch, counters - page_offsets).tolist(), page_offsets)


def cpprb_round(storage: Storage) -> Callable[[], None]:
    fields = {name: {"shape": f.shape or 1, "dtype": np.dtype(f.dtype)} for name, f in storage.layout.fields.items()}
    buffer = cpprb.PrioritizedReplayBuffer(storage.manifest.capacity, fields, alpha=ALPHA)
    for page in pages(storage):
        buffer.add(**page, priorities=RNG.random(len(page["action"])))
    return lambda: buffer.update_priorities(buffer.sample(BATCH, beta=BETA)["indexes"], RNG.random(BATCH))


def apex_round(storage: Storage, *, resident: bool | None) -> Callable[[], object]:
    replay = Replay.open(storage.store.url, storage.name, resident=resident)
    return lambda: replay.update_priorities(replay.sample(BATCH, beta=BETA).ids, RNG.random(BATCH))


def rate(one_round: Callable[[], object], seconds: float) -> float:
    started, rounds = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        one_round()
        rounds += 1
    return rounds * BATCH / elapsed


def compare(title: str, storage: Storage, repeats: int) -> None:
    """The contestants take turns, so that a change in the machine's speed hits all of them."""
    rounds = {
        "cpprb, in-process": cpprb_round(storage),
        "apex, default (resident)": apex_round(storage, resident=None),
        "apex, fetching": apex_round(storage, resident=False),
    }
    turns = [{name: rate(one_round, 1) for name, one_round in rounds.items()} for _ in range(repeats + 1)][1:]
    for name in rounds:
        rates, ratios = [turn[name] for turn in turns], [turn[name] / turn["cpprb, in-process"] for turn in turns]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {title} | {name} | {statistics.median(rates):,.0f} | {statistics.median(ratios):.2f} ({spread}) |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--atari-items", type=int, default=50_000, help="cpprb takes 56 KB for each")
    arguments = parser.parse_args()
    with local_server() as server:
        store = Store(server.url)
        print(f"Redis {store.info()['redis_version']}\n\n| Items | Replay | Items per second | Against cpprb |")
        print("|---|---|---|---|")
        compare("LunarLander", fill(store, "vectors", "LunarLander-v3", 100_000), arguments.repeats)
        before = int(store.info()["used_memory"])
        frames = fill(store, "frames", "ALE/SpaceInvaders-v5", arguments.atari_items)
        compare("Space Invaders", frames, arguments.repeats)
        store.call("CLIENT", "KILL", "TYPE", "normal")  # The samplers' buffers are not the replay's memory.
        used = int(store.info()["used_memory"]) - before
        print(f"\nSpace Invaders: {used / frames.stats().size:.0f} bytes of Redis memory per transition")


if __name__ == "__main__":
    main()
