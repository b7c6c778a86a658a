"""Decompresses many blocks into one buffer, which is used again.

On Atari, that makes sampling about twice as fast as joining the bytes that `lz4` returns for each block. `cramjam` is
here because `lz4` cannot write into a given buffer.
"""

from collections.abc import Sequence
from contextlib import suppress

import cramjam
import numpy as np

from apex.core.arrays import Array
from apex.replay.blocks import CRC_BYTES, LZ4, Layout
from apex.replay.buffers import Buffers

_WORTH_ALIGNING = 1024
_MEGABYTE = 1 << 20


def unpack(
    layout: Layout, blocks: Sequence[bytes], headers: Array, sizes: Array, scratch: Buffers
) -> tuple[bytes | Array, Array]:
    """The bodies of checked blocks in one buffer, and where each begins."""
    head, codecs = layout.header.itemsize, headers["codec"]
    lengths = np.fromiter(map(len, blocks), np.int64, len(blocks))
    is_sound = ((codecs == LZ4) | ((codecs == 0) & (lengths == head + sizes + CRC_BYTES))).all()
    if is_sound and not codecs.any():
        return b"".join(blocks), lengths.cumsum() - lengths + head
    if is_sound:
        ends = (_gaps(layout, headers, sizes) + sizes).cumsum()
        data = scratch.take(int(ends[-1] + -ends[-1] % _MEGABYTE))[: ends[-1]]
        view, spans = data.data, zip(blocks, ends.tolist(), sizes.tolist(), strict=True)
        with suppress(cramjam.DecompressionError):
            if all(
                _unpack_into(view[end - size : end], block[head:-CRC_BYTES], block[1]) for block, end, size in spans
            ):
                return data, ends - sizes
    # This way names what is wrong.
    return b"".join(map(layout.body, blocks, sizes.tolist())), sizes.cumsum() - sizes


def _gaps(layout: Layout, headers: Array, sizes: Array) -> Array:
    """Room before each body, so that its widest pool begins on a multiple of a row, and can be indexed as rows."""
    widths = [field.row_bytes for field in layout.pools.values()]
    if (widest := max(widths, default=0)) < _WORTH_ALIGNING:
        return np.zeros_like(sizes)
    before = layout.pool_starts(headers)[:, widths.index(widest)]
    gaps: Array = -np.concatenate([before[:1], (sizes - before)[:-1] + before[1:]]) % widest
    return gaps


def _unpack_into(out: memoryview, body: bytes, codec: int) -> bool:
    if codec == LZ4:
        return cramjam.lz4.decompress_block_into(body, out, len(out)) == len(out)
    out[:] = body
    return True
