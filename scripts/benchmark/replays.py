"""The replay against Reverb, cpprb and TorchRL, and against itself as it grows."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np

from apex.actor.outbox import Outbox
from apex.actor.writer import WriterProcess
from apex.config.sections import LearnerSettings
from apex.core.scheduler import INLINE
from apex.learner.dataset import Prefetcher
from apex.replay import Replay
from apex.replay.sampler import Sampler, importance_weights
from apex.replay.storage import Storage
from apex.run.lease import Lease
from apex.store.connection import Store
from apex.store.server import LocalServer
from scripts.benchmark.measure import Results
from scripts.benchmark.peers import Worker
from scripts.benchmark.play import Recording, priorities_of
from scripts.benchmark.runs import bench
from scripts.benchmark.workers.timing import rate

KINDS = {"vectors": ("LunarLander-v3", 100_000), "Atari": ("ALE/SpaceInvaders-v5", 32_000)}
INSERT_FLUSH = 256
LAG = LearnerSettings().lag_in_items
RNG = np.random.default_rng(0)


def direct_rate(replay: Replay, size: int, seconds: float) -> float:
    return size * rate(lambda: replay.update_priorities(replay.sample(size).ids, RNG.random(size)), seconds)


def prefetched_rate(storage: Storage, sampler: Sampler, size: int, seconds: float) -> float:
    with closing(Prefetcher(storage, sampler, ThreadPoolExecutor(1), batch_size=size, priority_lag=LAG)) as batches:

        def one_round() -> None:
            batch = batches.next()
            importance_weights(batch.probabilities[0], 0.4)
            batches.update_priorities(batch.ids, RNG.random(size))

        return size * rate(one_round, seconds)


def against_peers(results: Results) -> None:
    for kind, (env, items) in KINDS.items():
        with ExitStack() as stack:
            store = Store(stack.enter_context(LocalServer()).url)
            recording, path = (
                Recording(env, items),
                Path(stack.enter_context(tempfile.TemporaryDirectory()), "steps.npz"),
            )
            recording.save(path)
            storage = recording.replay(store, "sampled", items)
            peers = {name: stack.enter_context(closing(Worker(name.lower(), path))) for name in ("Reverb", "cpprb")}
            results.versions |= {name: worker.version for name, worker in peers.items()}
            _sampling(results, kind, storage, peers)
            _inserting(results, kind, env, recording, peers["Reverb"])


def against_torchrl(results: Results) -> None:
    """It stores a field of all items uncompressed in one string, of at most 512 MB, so the Atari replay is small."""
    for kind, (env, items) in (KINDS | {"Atari": (KINDS["Atari"][0], 8_000)}).items():
        with LocalServer() as server, tempfile.TemporaryDirectory() as folder:
            (recording := Recording(env, items)).save(path := Path(folder, "steps.npz"))
            storage = recording.replay(Store(server.url), "sampled", items)
            with closing(Worker("torchrl", path, server.url.removeprefix("unix://"))) as peer:
                results.versions["TorchRL"] = peer.version
                ours = partial(prefetched_rate, storage, Sampler(storage, resident=False), 512, results.seconds)
                turns = results.take_turns({"ours": ours, "theirs": partial(peer.ask, "sample", 512, results.seconds)})
        results.add(
            f"Sample + update, fetched, {kind}, batch 512", "items/s", turns["ours"], "TorchRL", turns["theirs"]
        )


def _inserting(results: Results, kind: str, env: str, recording: Recording, reverb: Worker) -> None:
    """The recorded steps go through an actor's adder and outbox, and its writer process."""
    with bench(env) as setup:
        with setup.learner(INLINE):
            run = setup.run()
        with closing(WriterProcess(Lease.claim(run, "actor 0", Event()), Event())) as writer:
            outbox = Outbox(
                writer,
                run.storage.layout,
                setup.spec.settings.actor,
                actor=0,
                is_throttled=True,
                with_priorities=True,
                evaluation_episodes=1,
            )

            def insert() -> float:
                before, started, count = run.storage.stats().inserted, time.perf_counter(), 0
                for blocks in recording.flushes(run.storage, steps=INSERT_FLUSH):
                    if blocks:
                        outbox.add_items(blocks, priorities_of(blocks))
                    outbox.flush({})
                    count += sum(map(len, blocks))
                while run.storage.stats().inserted < before + count:
                    time.sleep(0.001)
                return count / (time.perf_counter() - started)

            writers = {name: partial(reverb.ask, name, 3000) for name in ("TrajectoryWriter", "StructuredWriter")}
            turns = results.take_turns({"apex": insert, **writers})
    for name in writers:
        results.add(f"Insert, {kind}", "items/s", turns["apex"], f"Reverb's {name}", turns[name])


def _sampling(results: Results, kind: str, storage: Storage, peers: dict[str, Worker]) -> None:
    contestants: dict[tuple[str, int | str], Callable[[], float]] = {}
    seconds = results.seconds
    for size in (512, 32):
        contestants |= {(name, size): partial(worker.ask, "sample", size, seconds) for name, worker in peers.items()}
    for mode in ("fetched", "resident"):
        sampler = Sampler(storage, resident=mode == "resident")
        replay = Replay.open(storage.store.url, storage.name, resident=mode == "resident")
        for size in (512, 32):
            contestants[mode, size] = partial(prefetched_rate, storage, sampler, size, seconds)
        for _ in range(storage.manifest.capacity // 512):  # Until nearly all that may be resident is.
            sampler.sample(512, beta=0)
            replay.sample(512)
        contestants[mode, "direct"] = partial(direct_rate, replay, 512, seconds)
    turns = results.take_turns(contestants)
    for mode, peer in (("fetched", "Reverb"), ("resident", "cpprb")):
        what = f"Sample + update, {mode}, {kind}"
        results.add(f"{what}, batch 512", "items/s", turns[mode, 512], peer, turns[peer, 512])
        results.add(f"{what}, batch 32", "items/s", turns[mode, 32], peer, turns[peer, 32])
        results.add(f"{what}, batch 32", "items/s", turns[mode, 32], "batch 512", turns[mode, 512])
        results.add(f"{what}, batch 512, no prefetching", "items/s", turns[mode, "direct"], peer, turns[peer, 512])


def as_it_grows(results: Results) -> None:
    recording, sizes = Recording(*KINDS["vectors"]), {"small": 100_000, "large": 10_000_000}
    with LocalServer() as server:
        storages = {name: recording.replay(Store(server.url), name, size) for name, size in sizes.items()}

        def time_per_item(storage: Storage, sampler: Sampler) -> float:
            return 1e6 / prefetched_rate(storage, sampler, 512, results.seconds)

        def time_to_attach() -> float:
            started = time.perf_counter()
            with Replay.open(server.url, "large", resident=False) as replay:
                replay.sample(512)
            return time.perf_counter() - started

        samplers = {name: Sampler(storage, resident=False) for name, storage in storages.items()}
        turns = results.take_turns({name: partial(time_per_item, storages[name], samplers[name]) for name in sizes})
        results.add(
            "Sample + update, fetched, 10M items", "µs per item", turns["large"], "100,000 items", turns["small"]
        )
        results.add("A new sampler's first batch, 10M items", "s", results.take_turns({"": time_to_attach})[""])
