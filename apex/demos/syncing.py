"""Keeps the server's demonstrations and interventions equal to those in the run's folder."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from apex.core.files import writing
from apex.errors import ApexError
from apex.replay.blocks import FORMAT, RAW, Block, Layout
from apex.replay.inserter import Inserter
from apex.replay.shard import ShardState
from apex.replay.storage import Storage
from apex.run.demo_buffers import DemoFile, create_kept, demo_files, fields_text, open_kept, stage
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.store.address import key

_ITEMS_PER_FILE = 256
_ITEMS_PER_READ = 256
_BLOCKS_PER_INSERT = 16
_CAPACITIES_ON_DISK = 2


class InterventionFiles:
    """A log of blocks in numbered files. The newest file is replaced by a longer one until it is full."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder = folder
        self._fields = fields_text(layout)
        numbers = sorted(int(path.stem) for path in folder.glob("*.lz4") if path.stem.isdecimal())
        self.items = {number: sum(block.items for block in self._read(number)) for number in numbers}
        """By the file's number, from the oldest."""

    def blocks(self) -> Iterator[Block]:
        """From the oldest."""
        for number in self.items:
            yield from self._read(number)

    def append(self, blocks: Sequence[Block], *, keep: int) -> None:
        """Then delete the oldest files, as long as `keep` items are left."""
        number = max(self.items, default=0)
        if self.items.get(number, _ITEMS_PER_FILE) >= _ITEMS_PER_FILE:
            number += 1
        content = [*self._read(number), *blocks]
        with writing(self._path(number)):
            self._folder.mkdir(exist_ok=True)
            stage(partial := self._folder / ".partial", self._fields, content)
            partial.replace(self._path(number))
        self.items[number] = sum(block.items for block in content)
        while sum(self.items.values()) - self.items[oldest := min(self.items)] >= keep:
            self._path(oldest).unlink(missing_ok=True)
            del self.items[oldest]

    def _read(self, number: int) -> Iterator[Block]:
        if self._path(number).exists():
            yield from DemoFile(self._path(number)).blocks(self._fields)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:06d}.lz4"


class InterventionBackup:
    """Copies the server's new interventions into the folder, and gives a server back those that it has lost.

    Blocks are matched by their content, since a server that has lost data counts its items anew.
    """

    def __init__(self, run: Run, folder: Path) -> None:
        self._run = run
        self._files = InterventionFiles(folder, run.storage.layout)
        self._storage = create_kept(run, "interventions") if self._files.items else open_kept(run, "interventions")
        if self._storage:
            self._storage.complete()  # A primary of a cluster may have lost its shard.
        self._epoch: int | None = None
        self._copied_until = 0
        """The counter of the first item on the server that has not been looked at."""

    def synchronize(self) -> None:
        self._storage = storage = self._storage or open_kept(self._run, "interventions")
        if storage is None:
            return
        state = storage.shards[0].state()
        if state.epoch == self._epoch:
            self._copy(storage, state, known=Counter())
            return
        self._copied_until = 0
        on_server = self._copy(storage, state, known=Counter(map(_digest, self._files.blocks())))
        restored = self._restore(storage, on_server)
        self._copy(storage, storage.shards[0].state(), known=restored)
        self._epoch = state.epoch

    def _copy(self, storage: Storage, state: ShardState, known: Counter[bytes]) -> Counter[bytes]:
        """Append the server's further blocks to the folder, less those that are `known` there. Returns them all."""
        seen = Counter[bytes]()
        for until, blocks in _pages(storage, state, max(self._copied_until, state.oldest)):
            new = []
            for block in blocks:
                seen[digest := _digest(block)] += 1
                if seen[digest] > known[digest]:
                    new.append(block)
            if new:
                # With more on disk than the server holds, an old block of a restarted server is still known.
                self._files.append(new, keep=_CAPACITIES_ON_DISK * storage.manifest.capacity)
            self._copied_until = until
        return seen

    def _restore(self, storage: Storage, on_server: Counter[bytes]) -> Counter[bytes]:
        """Insert what the server lacks of the newest blocks that fit into it. Returns those that were inserted."""
        restored = Counter[bytes]()

        def missing() -> Iterator[Block]:
            seen, items_from_here = Counter[bytes](), sum(self._files.items.values())
            for block in self._files.blocks():
                if items_from_here <= storage.manifest.capacity:
                    seen[digest := _digest(block)] += 1
                    if seen[digest] > on_server[digest]:
                        restored[digest] += 1
                        yield block
                items_from_here -= block.items

        blocks, inserter = missing(), Inserter(storage, imports=True)
        while page := list(islice(blocks, _BLOCKS_PER_INSERT)):
            inserter.insert(page, None)
        return restored


def _pages(storage: Storage, state: ShardState, start: int) -> Iterator[tuple[int, list[Block]]]:
    """The blocks from the counter `start` on. Each page comes with the counter at which it ends."""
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


def _digest(block: Block) -> bytes:
    return hashlib.blake2b(block.data, digest_size=16).digest()


log = logging.getLogger(__name__)

_BLOCKS_PER_INSERT = 16


class DemoLoader:
    def __init__(self, run: Run, folder: RunFolder) -> None:
        self._run = run
        self._folder = folder
        self._storage: Storage | None = None
        self._interventions = InterventionBackup(run, folder.interventions)
        self._has_warned = False

    def load_new(self) -> None:
        """Give the server what it lacks of the folder's, and the folder the server's new interventions."""
        self._load_demos()
        try:
            self._interventions.synchronize()
        except OSError as error:
            if isinstance(error, ApexError):
                raise
            if not self._has_warned:
                log.warning("new interventions are only on the server until the folder takes them: %s", error)
            self._has_warned = True

    def _load_demos(self) -> None:
        """A load that was cut short, or partly lost, shows in the count. That, or one of other files, is redone."""
        if not (files := demo_files(self._folder.demos)):
            return
        storage = self._storage = self._storage or create_kept(self._run, "demos")
        home = key(self._run.name, "demos")
        loaded = json.loads(storage.store.call("HGET", home, "files") or "{}")
        if storage.stats().size != sum(loaded.values()) or loaded.keys() - {file.path.name for file in files}:
            storage.shards[0].clear()
            storage.store.call("HDEL", home, "files")
            loaded = {}
        for file in files:
            if file.path.name not in loaded:
                blocks, inserter = file.blocks(fields_text(storage.layout)), Inserter(storage, imports=True)
                while page := list(islice(blocks, _BLOCKS_PER_INSERT)):
                    inserter.insert(page, None)
                loaded[file.path.name] = file.items
                storage.store.call("HSET", home, "files", json.dumps(loaded))
                log.info("loaded %s items of demonstrations", f"{file.items:,}")
