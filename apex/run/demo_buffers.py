"""The demo buffers: two replays beside a run's own, for demonstrations and for interventions.

Play does not evict from them, and each is made when it gets its first item. The run's folder has their blocks too, in
files from which a server that has lost them is filled again.
"""

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from os import fsync
from pathlib import Path
from typing import Literal, NamedTuple

import lz4.frame

from apex.core.files import writing
from apex.errors import FormatError, NotFoundError, check_format
from apex.replay.blocks import MAX_BODY_BYTES, Block, Layout
from apex.replay.storage import Manifest, Storage
from apex.run.state import Run
from apex.store.address import key

Kind = Literal["demos", "interventions"]
KINDS: tuple[Kind, ...] = ("demos", "interventions")
MAX_DEMOS = 2_000_000
"""The most items of demonstrations. The learner's sum tree for them is this large from the start."""

FORMAT = 1
_SIZES = struct.Struct("<IQ")  # A block's items and bytes.
_SUFFIX = ".lz4"


def create_demo_buffer(run: Run, kind: Kind) -> Storage:
    """Open a demo buffer, and create it first if there is none."""
    capacity = MAX_DEMOS if kind == "demos" else run.manifest.settings["replay"]["intervention_capacity"]
    main = run.storage.manifest
    wanted = Manifest(main.fields, capacity, main.alpha, (f"{run.name}.{kind}",))
    storage = Storage.create(run.store, run.name, wanted, home=kind)
    storage.fence = run.storage.fence
    return storage


def open_demo_buffer(run: Run, kind: Kind) -> Storage | None:
    if not run.store.call("HGET", key(run.name, kind), "ready"):
        return None
    storage = Storage.open(run.store, run.name, home=kind)
    storage.fence = run.storage.fence
    return storage


def demo_buffer_sizes(run: Run) -> dict[str, int]:
    sizes = dict.fromkeys(map(str, KINDS), 0)
    for kind in KINDS:
        with suppress(NotFoundError):
            if storage := open_demo_buffer(run, kind):
                sizes[kind] = storage.stats().size
    return sizes


class DemoFile(NamedTuple):
    """A compressed file of blocks.

    One of demonstrations is named by a hash of its blocks and their number of items. The same items thus have one
    file, whichever source they came from.
    """

    path: Path

    @property
    def items(self) -> int:
        return int(self.path.stem.partition("-")[2])

    def blocks(self, layout: Layout) -> Iterator[Block]:
        """Read the blocks. Raises `FormatError` if they were written with another layout."""
        try:
            with lz4.frame.open(self.path) as file:
                header = json.loads(file.readline(1 << 24))
                check_format(str(self.path), header["format"], FORMAT)
                if header["fields"] != _fields_text(layout):
                    raise FormatError(f"{self.path} has the items of another kind of run: remove it")
                while sizes := file.read(_SIZES.size):
                    items, size = _SIZES.unpack(sizes)
                    yield Block(file.read(min(size, 2 * MAX_BODY_BYTES)), items)
        except (RuntimeError, EOFError, ValueError, KeyError, TypeError, struct.error) as error:
            raise FormatError(f"{self.path} is damaged ({error}): remove it, and add its source again") from None


def demo_files(folder: Path) -> list[DemoFile]:
    return [DemoFile(path) for path in sorted(folder.glob(f"*-*{_SUFFIX}")) if path.stem.partition("-")[2].isdecimal()]


def write_blocks(path: Path, layout: Layout, blocks: Iterable[Block]) -> DemoFile:
    """Write blocks to `path`. Returns the file of demonstrations, beside it, that `path` may be renamed to."""
    digest = hashlib.sha256()
    items = 0
    with writing(path), path.open("wb") as raw:
        with lz4.frame.open(raw, "wb", content_checksum=True, block_checksum=True) as file:
            file.write(json.dumps({"format": FORMAT, "fields": _fields_text(layout)}).encode() + b"\n")
            for block in blocks:
                content = _SIZES.pack(block.items, len(block.data)) + block.data
                file.write(content)
                digest.update(content)
                items += block.items
        raw.flush()
        fsync(raw.fileno())
    return DemoFile(path.with_name(f"{digest.hexdigest()[:32]}-{items}{_SUFFIX}"))


def _fields_text(layout: Layout) -> str:
    return json.dumps({name: asdict(field) for name, field in layout.fields.items()})
