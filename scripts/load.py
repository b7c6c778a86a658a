"""Loads a cluster of three primaries with 512 writers and a sampler, at twice the rates of the Ape-X paper.

    python -m scripts.load [--seconds 20]

Each writer has its own lease, token and connections, and makes the three trips per flush that an actor and its writer
make. Its blocks are recorded ones of Space Invaders, compressed beforehand, since that is the work of other hosts.
The audit finds every block once, unchanged, under the id that its writer was given. Everything stays on loopback.
It exits with 0 only if the rates, the audit and the primaries' shares hold.
"""

import argparse
import math
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np

from apex.config.sources import Overrides
from apex.core.scheduler import INLINE
from apex.launch.planning import plan
from apex.learner.dataset import Prefetcher
from apex.replay.blocks import Block
from apex.replay.inserter import Inserter
from apex.replay.reader import Reader
from apex.replay.sampler import Sampler
from apex.replay.shard import split_ids
from apex.replay.storage import Storage
from apex.run.folder import RunFolder
from apex.run.lease import Lease
from apex.run.state import Run
from apex.store.connection import Store
from scripts.benchmark.play import Recording
from scripts.benchmark.replays import LAG
from scripts.benchmark.runs import Bench
from tests.support.cluster import Cluster

ENV, WRITERS, PROCESSES, BATCH = "ALE/SpaceInvaders-v5", 512, 4, 512
INSERTS_PER_SECOND, SAMPLES_PER_SECOND = 2 * 12_500, 2 * 9_700
PACE = 1.04  # The load is offered a little faster than the rates that it must reach.
FLUSH_BLOCKS, BLOCK_ITEMS = 16, 8
FLUSH = FLUSH_BLOCKS * BLOCK_ITEMS
_COUNTERS = ("used_cpu_sys", "used_cpu_user", "total_net_input_bytes", "total_net_output_bytes")


def wait_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def write(url: str, index: int, recorded: list[Block], flushes: int, start: Barrier, receipts: Path) -> None:
    """Saves the first id of each block, with the block's place in `recorded`."""
    runs = [Run.open(Store(url, retry_timeout=30), "bench") for _ in range(WRITERS // PROCESSES)]
    for run in runs:
        run.storage.layout.seal = bytes  # type: ignore[method-assign, assignment]
    leases = [Lease(run, f"actor {index * len(runs) + number}", 1) for number, run in enumerate(runs)]
    writers, sent = cycle([(lease, Inserter(lease.run.storage)) for lease in leases]), []
    start.wait()
    began = time.monotonic()
    for number in range(index, flushes, PROCESSES):
        wait_until(began + number * FLUSH / INSERTS_PER_SECOND / PACE)
        lease, inserter = next(writers)
        places = (number * FLUSH_BLOCKS + np.arange(FLUSH_BLOCKS)) % len(recorded)
        lease.run.progress()
        ids = inserter.insert([recorded[place] for place in places], np.ones(FLUSH))
        lease.report({}, env_steps=FLUSH)
        sent.append([ids[::BLOCK_ITEMS], places])
    np.save(receipts / f"{index}.npy", np.concatenate(sent, axis=1))
    start.wait()


def sample(storage: Storage, count: int) -> float:
    """Returns the items per second."""
    sampler, rng = Sampler(storage, resident=False, reader=Reader(storage.layout, threads=1)), np.random.default_rng(0)
    sampler.sample(1, beta=0, timeout=60)
    with closing(Prefetcher(storage, sampler, ThreadPoolExecutor(1), batch_size=BATCH, priority_lag=LAG)) as batches:
        began = time.monotonic()
        for done in range(0, count, BATCH):
            wait_until(began + done / SAMPLES_PER_SECOND / PACE)
            batches.update_priorities(batches.next().ids, rng.random(BATCH))
        return (done + BATCH) / (time.monotonic() - began)


def counters(cluster: Cluster) -> np.ndarray:
    infos = [member.call("INFO").decode().split() for member in cluster.members]
    values = [dict(line.split(":", 1) for line in info if ":" in line) for info in infos]
    return np.array([[float(info[name]) for name in _COUNTERS] for info in values])


def passes_audit(storage: Storage, recorded: list[Block], receipts: Path, count: int) -> bool:
    ids, places = np.concatenate([np.load(path) for path in receipts.glob("*.npy")], axis=1)
    for epoch, shard, positions, firsts in split_ids(ids):
        stored = storage.store.ask(storage.shards[shard].request_blocks(epoch, firsts))
        if stored.tolist() != [recorded[place].data for place in places[positions]]:
            return False
    return len(set(ids.tolist())) * BLOCK_ITEMS == count == storage.stats().inserted == storage.stats().size


def load(cluster: Cluster, run: Run, seconds: float, receipts: Path) -> list[str]:
    """Returns what fell short."""
    storage, flushes = run.storage, math.ceil(seconds * INSERTS_PER_SECOND / FLUSH)
    (played,) = Recording(ENV, 2400).flushes(storage, steps=2400)
    whole = [block for items in played for block in items.pack(storage.layout) if block.items == BLOCK_ITEMS]
    recorded = [Block(storage.layout.seal(block.data), BLOCK_ITEMS) for block in whole]
    context = multiprocessing.get_context("spawn")
    start = context.Barrier(PROCESSES + 1)
    arguments = [(cluster.url, index, recorded, flushes, start, receipts) for index in range(PROCESSES)]
    processes = [context.Process(target=write, args=each, daemon=True) for each in arguments]
    for process in processes:
        process.start()
    start.wait(timeout=300)
    before, began = counters(cluster), time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample, storage, round(seconds * SAMPLES_PER_SECOND))
        start.wait(timeout=10 * seconds)
        inserted, sampled = flushes * FLUSH / (time.monotonic() - began), sampling.result()
    system, user, received, sent = ((counters(cluster) - before) / (time.monotonic() - began)).T
    counts = dict(
        zip((cluster.owner(s.state_key) for s in storage.shards), storage.stats().shard_inserted, strict=True)
    )
    items = np.array([counts[member] for member in cluster.members])

    print(f"{WRITERS} writers inserted {inserted:,.0f} items a second, and {sampled:,.0f} were sampled")
    print("| Primary | Items | CPU, share of a core | Received, MB/s | Sent, MB/s |\n|---|---|---|---|---|")
    for row in zip(range(len(items)), items, system + user, received / 1e6, sent / 1e6, strict=True):
        print("| {} | {:,} | {:.1%} | {:.1f} | {:.1f} |".format(*row))
    checks = {
        "the insert rate": inserted >= INSERTS_PER_SECOND,
        "the sample rate": sampled >= SAMPLES_PER_SECOND,
        "the audit": passes_audit(storage, recorded, receipts, flushes * FLUSH),
        "the count of steps": run.progress().env_steps == flushes * FLUSH,
        "the primaries' shares": all((abs(each / each.mean() - 1) < 0.1).all() for each in (items, received, sent)),
    }
    return [name for name, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, most_files), most_files))
    capacity = round(1.5 * seconds * INSERTS_PER_SECOND)
    spec = plan(Overrides.load(assignments=[f"env.id={ENV}", "run.preset=atari-cpu", f"replay.capacity={capacity}"]))
    with closing(Cluster()) as cluster, tempfile.TemporaryDirectory() as folder:
        setup = Bench(spec, Store(cluster.url, retry_timeout=30), RunFolder(Path(folder)))
        with setup.learner(INLINE):  # It only creates the run.
            pass
        failed = load(cluster, setup.run(), seconds, Path(folder))
    if failed:
        sys.exit(f"these fell short: {', '.join(failed)}")
    print("every item is stored once")


if __name__ == "__main__":
    main()
