"""Estimates the server memory that one item of a run takes."""

import lz4.block
import numpy as np

from apex.config.settings import Settings
from apex.core.arrays import Array
from apex.core.spaces import ArraySpec, EnvironmentSpec
from apex.replay.blocks import LZ4_SHARE, Layout, allocated_bytes
from apex.replay.storage import Manifest

_ITEM_BYTES = 16  # An item's table entry, and its share of the journal.
_BLOCK_BYTES = 80  # A block's header and checksum, and its place in the server's hash.
_STEP_BYTES = 20  # The action, reward, return and so on, of each step of a sequence.
_LZ4_REACH = 64 << 10  # How far back it finds repeated bytes.
_STACKED_SHARE = 0.5  # What a frame costs beside its neighbours, as a share of what it costs alone.


def estimate_item_bytes(settings: Settings, spaces: EnvironmentSpec, observations: Array) -> int:
    """Estimate an item's bytes from consecutive observations of one environment.

    The first is that of a reset, and counts only if it is alone.
    """
    if windows := settings.windows():
        frames = sum(_rows_bytes(part, observations, windows.size) for part in spaces.leaves)
        return allocated_bytes(windows.size * _STEP_BYTES + 4 * windows.state_size + frames) + _BLOCK_BYTES
    replay = settings.replay
    n = settings.agent.n_step
    fields = settings.item_fields(spaces)
    manifest = Manifest.new("estimate", fields, capacity=replay.capacity, alpha=replay.alpha, shards=replay.shards or 1)
    layout = Layout(fields)
    items = min(manifest.block_items, layout.most_items(n))
    frames = sum(_rows_bytes(part, observations, items + n) for part in spaces.leaves)
    return round((allocated_bytes(items * layout.record.itemsize + frames) + _BLOCK_BYTES) / items) + _ITEM_BYTES


def _rows_bytes(part: ArraySpec, observations: Array, steps: int) -> int:
    """What one block stores of a part, for so many consecutive observations."""
    values = np.asarray(part.of(observations))
    frames = values[:, -1] if part.stacked else values
    rows = steps + (part.shape[0] - 1 if part.stacked else 0)
    raw: int = rows * frames[0].nbytes
    is_blank = len(frames) == 1 and frames.min() == frames.max()  # It tells nothing of the frames to come.
    if is_blank or not is_compressed(part):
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


def is_compressed(part: ArraySpec) -> bool:
    """Whether blocks store this part of an observation compressed."""
    return len(part.frame_shape) > 1
