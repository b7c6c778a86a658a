"""Keeps the demo buffers on the server equal to their copies in the run's folder.

Demonstrations go one way, from the folder to the server. Interventions reach the server first, from the actors. They
are copied to the folder, and go back to a server that has lost them.
"""

import hashlib
import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from apex.core.files import writing
from apex.errors import ApexError
from apex.replay.blocks import FORMAT, RAW, Block, Layout
from apex.replay.inserter import Inserter
from apex.replay.shard import ShardState
from apex.replay.storage import Storage
from apex.run.demo_buffers import DemoFile, create_demo_buffer, demo_files, open_demo_buffer, write_blocks
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.store.address import key

log = logging.getLogger(__name__)

_ITEMS_PER_FILE = 256
_ITEMS_PER_READ = 256
_BLOCKS_PER_INSERT = 16
_CAPACITIES_ON_DISK = 2
"""With more on disk than the server holds, an old block of a server that has restarted is still known."""


class DemoLoader:
    """The learner's side of both demo buffers."""

    def __init__(self, run: Run, folder: RunFolder) -> None:
        self._run = run
        self._folder = folder
        self._storage: Storage | None = None
        self._interventions = _InterventionBackup(run, folder.interventions)
        self._has_warned = False

    def load_new(self) -> None:
        """Give the server what it lacks of the folder's, and the folder the server's new interventions."""
        self._load_demos()
        try:
            self._interventions.synchronize()
        except ApexError:  # That the server is unreachable is an `OSError` too.
            raise
        except OSError as error:
            if not self._has_warned:
                log.warning("new interventions are only on the server until the folder takes them: %s", error)
            self._has_warned = True

    def _load_demos(self) -> None:
        """Insert the new files. If the server's size shows a loss or a load that was cut short, insert all again."""
        files = demo_files(self._folder.demos)
        if not files:
            return
        storage = self._storage = self._storage or create_demo_buffer(self._run, "demos")
        home = key(self._run.name, "demos")
        loaded = json.loads(storage.store.call("HGET", home, "files") or "{}")
        removed = loaded.keys() - {file.path.name for file in files}
        if removed or storage.stats().size != sum(loaded.values()):
            storage.shards[0].clear()
            storage.store.call("HDEL", home, "files")
            loaded = {}
        for file in files:
            if file.path.name not in loaded:
                _insert(storage, file.blocks(storage.layout))
                loaded[file.path.name] = file.items
                storage.store.call("HSET", home, "files", json.dumps(loaded))
                log.info("loaded %s items of demonstrations", f"{file.items:,}")


class _InterventionBackup:
    """Copies the server's new interventions into the folder, and gives a server back those that it has lost.

    Blocks are matched by their content, since a server that has lost data counts its items anew.
    """

    def __init__(self, run: Run, folder: Path) -> None:
        self._run = run
        self._log = _BlockLog(folder, run.storage.layout)
        self._storage = (
            create_demo_buffer(run, "interventions") if self._log.items else open_demo_buffer(run, "interventions")
        )
        if self._storage:
            self._storage.complete()  # A primary of a cluster may have lost its shard.
        self._epoch: int | None = None
        self._copied_until = 0
        """The counter of the first item on the server that has not been looked at."""

    def synchronize(self) -> None:
        storage = self._storage = self._storage or open_demo_buffer(self._run, "interventions")
        if storage is None:
            return
        state = storage.shards[0].state()
        if state.epoch == self._epoch:
            self._copy(storage, state, known=Counter())
            return
        # This is the first look, or the server has restarted. Either side may then lack some of the other's blocks.
        self._copied_until = 0
        on_server = self._copy(storage, state, known=_digests(self._log.newest(math.inf)))
        fitting = storage.manifest.capacity
        _insert(storage, _without(self._log.newest(fitting), on_server.copy()))
        restored = _digests(self._log.newest(fitting)) - on_server
        self._copy(storage, storage.shards[0].state(), known=restored)
        self._epoch = state.epoch

    def _copy(self, storage: Storage, state: ShardState, known: Counter[bytes]) -> Counter[bytes]:
        """Append the server's further blocks to the log, less those that are `known` there. Counts all that it read."""
        read = Counter[bytes]()
        for until, blocks in _pages(storage, state, max(self._copied_until, state.oldest)):
            read.update(_digests(blocks))
            if new := list(_without(blocks, known)):
                self._log.append(new, keep=_CAPACITIES_ON_DISK * storage.manifest.capacity)
            self._copied_until = until
        return read


class _BlockLog:
    """A log of blocks in numbered files. The newest file is replaced by a longer one until it is full."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder = folder
        self._layout = layout
        numbers = sorted(int(path.stem) for path in folder.glob("*.lz4") if path.stem.isdecimal())
        self.items = {number: sum(block.items for block in self._read(number)) for number in numbers}
        """The items in each file, by its number, from the oldest."""

    def newest(self, items: float) -> Iterator[Block]:
        """Yield the newest blocks that together have at most so many items, from the oldest of them."""
        left = sum(self.items.values())
        for number in self.items:
            for block in self._read(number):
                if left <= items:
                    yield block
                left -= block.items

    def append(self, blocks: Sequence[Block], *, keep: int) -> None:
        """Add blocks, and then delete the oldest files as long as `keep` items are left."""
        number = max(self.items, default=0)
        if self.items.get(number, _ITEMS_PER_FILE) >= _ITEMS_PER_FILE:
            number += 1
        content = [*self._read(number), *blocks]
        partial = self._folder / ".partial"
        with writing(self._path(number)):
            self._folder.mkdir(exist_ok=True)
            written = write_blocks(partial, self._layout, content)
            partial.replace(self._path(number))
        self.items[number] = written.items
        for oldest in list(self.items):
            if sum(self.items.values()) - self.items[oldest] < keep:
                break
            self._path(oldest).unlink(missing_ok=True)
            del self.items[oldest]

    def _read(self, number: int) -> Iterator[Block]:
        if self._path(number).exists():
            yield from DemoFile(self._path(number)).blocks(self._layout)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:06d}.lz4"


def _insert(storage: Storage, blocks: Iterator[Block]) -> None:
    inserter = Inserter(storage, imports=True)
    while page := list(islice(blocks, _BLOCKS_PER_INSERT)):
        inserter.insert(page, None)


def _pages(storage: Storage, state: ShardState, start: int) -> Iterator[tuple[int, list[Block]]]:
    """Read the server's blocks from the counter `start` on. Each page comes with the counter at which it ends."""
    (shard,) = storage.shards
    while start < state.next:
        slot = start % shard.capacity
        count = min(_ITEMS_PER_READ, shard.capacity - slot, state.next - start)
        firsts = start + np.flatnonzero(shard.read_table(slot, slot + count)["offset"] == 0)
        sealed = shard.store.ask(shard.request_blocks(state.epoch, firsts))
        start += count
        yield start, [_unsealed(storage.layout, block) for block in sealed if block is not None]


def _unsealed(layout: Layout, sealed: bytes) -> Block:
    (header,), (size,) = layout.check([sealed])
    data = bytes([FORMAT, RAW]) + sealed[2 : layout.header.itemsize] + layout.body(sealed, int(size))
    return Block(data, int(header["items"]))


def _without(blocks: Iterable[Block], known: Counter[bytes]) -> Iterator[Block]:
    """Yield the blocks, less as many of each as `known` counts. Each that is left out is taken off that count."""
    for block in blocks:
        digest = _digest(block)
        if known[digest]:
            known[digest] -= 1
        else:
            yield block


def _digests(blocks: Iterable[Block]) -> Counter[bytes]:
    return Counter(map(_digest, blocks))


def _digest(block: Block) -> bytes:
    return hashlib.blake2b(block.data, digest_size=16).digest()
