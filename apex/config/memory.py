"""Estimates the server memory that a run will need, and compares it with what there is."""

import logging
from contextlib import suppress

import lz4.block
import numpy as np

from apex.config.settings import Settings
from apex.core.arrays import Array
from apex.core.spaces import ArraySpec, EnvironmentSpec
from apex.errors import FormatError, NotFoundError, StoreError
from apex.replay.blocks import LZ4_SHARE, Layout, allocated_bytes
from apex.replay.storage import Manifest
from apex.report.text import size_text
from apex.run.catalog import stored_names
from apex.run.state import Run
from apex.store.connection import Store

log = logging.getLogger(__name__)

_ITEM_BYTES = 16  # An item's table entry, and its share of the journal.
_BLOCK_BYTES = 80  # A block's header and checksum, and its place in the server's hash.
_STEP_BYTES = 20  # The action, reward, return and so on, of each step of a sequence.
_LZ4_REACH = 64 << 10  # How far back it finds repeated bytes.
_STACKED_SHARE = 0.5  # What a frame costs beside its neighbours, as a share of what it costs alone.
_MARGIN = {"raw": 1.25, "compressed": 4.0}  # How far an estimate may be too high.


def estimate_item_bytes(settings: Settings, spaces: EnvironmentSpec, observations: Array) -> int:
    """From consecutive observations of one environment. The first is a reset's, and counts only if it is alone."""
    if windows := settings.windows():
        frames = sum(_rows_bytes(part, observations, windows.size) for part in spaces.leaves)
        return allocated_bytes(windows.size * _STEP_BYTES + 4 * windows.state_size + frames) + _BLOCK_BYTES
    replay, fields, n = settings.replay, settings.item_fields(spaces), settings.agent.n_step
    manifest = Manifest.new("estimate", fields, capacity=replay.capacity, alpha=replay.alpha, shards=replay.shards or 1)
    layout = Layout(fields)
    items = min(manifest.block_items, layout.most_items(n))
    frames = sum(_rows_bytes(part, observations, items + n) for part in spaces.leaves)
    return round((allocated_bytes(items * layout.record.itemsize + frames) + _BLOCK_BYTES) / items) + _ITEM_BYTES


def check_memory(store: Store, name: str, spaces: EnvironmentSpec, *, item_bytes: int, capacity: int) -> None:
    """Refuse a run that cannot fit under the server's `maxmemory`, and warn of one that may not fit."""
    memory = store.memory()
    max_memory = memory["maxmemory"]
    limit = max_memory or memory["total_system_memory"]
    growth = {other: _growth(store, other) for other in stored_names(store)}
    needed = growth.pop(name, item_bytes * capacity)
    promised, used = sum(growth.values()), memory["used_memory"]
    if not limit or not needed or used + promised + needed <= 0.9 * limit:
        return
    others = f", and other runs will grow by {size_text(promised)}" if promised else ""
    message = (
        f"the replay will need about {size_text(needed)} more, but {store.address} has {size_text(limit)}, of which "
        f"{size_text(used)} are in use{others}: lower replay.capacity, give the server more, or `apex rm` a run"
    )
    margin = _MARGIN["compressed" if any(map(_compresses, spaces.leaves)) else "raw"]
    if max_memory and used + (promised + needed) / margin > max_memory:
        raise StoreError(message)
    log.warning("%s", message)


def _rows_bytes(part: ArraySpec, observations: Array, steps: int) -> int:
    """What one block stores of a part, for so many consecutive observations."""
    values = np.asarray(part.of(observations))
    frames = values[:, -1] if part.stacked else values
    rows = steps + (part.shape[0] - 1 if part.stacked else 0)
    raw: int = rows * frames[0].nbytes
    is_blank = len(frames) == 1 and frames.min() == frames.max()  # It tells nothing of the frames to come.
    if is_blank or not _compresses(part):
        return raw
    first, further = _compressed_bytes(frames[1:] if len(frames) > 1 else frames, is_stacked=part.stacked)
    packed = round(first + (rows - 1) * further)
    return packed if packed < LZ4_SHARE * raw else raw


def _compressed_bytes(frames: Array, *, is_stacked: bool) -> tuple[float, float]:
    """What the first frame of a block costs, and what each further one does beside its neighbours."""
    alone = float(np.mean([len(lz4.block.compress(frame.tobytes())) for frame in frames]))
    if len(frames) > 1:
        return alone, max(0, len(lz4.block.compress(frames.tobytes())) - alone) / (len(frames) - 1)
    sees_neighbours = is_stacked and alone / LZ4_SHARE < frames.nbytes < _LZ4_REACH
    return alone, alone * (_STACKED_SHARE if sees_neighbours else 1)


def _compresses(part: ArraySpec) -> bool:
    return len(part.frame_shape) > 1


def _growth(store: Store, name: str) -> int:
    """The bytes that a run will yet add. A finished one adds none, and of a bare replay nothing is known."""
    with suppress(NotFoundError, FormatError, StoreError):  # An ACL may hide the runs of others.
        run = Run.open(store, name)
        progress = run.progress()
        if not progress.finished:
            return run.manifest.item_bytes * (run.storage.manifest.capacity - progress.replay.size)
    return 0
