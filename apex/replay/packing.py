"""Packs a long series of whole items, such as an export, so that those which share frames share a block."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.replay.blocks import Block, Layout

Page = tuple[dict[str, Array], Array | None]
"""The columns of some items, and their priorities if they have any."""


class _Item(NamedTuple):
    columns: dict[str, Array]
    priority: float | None
    frames: set[int]
    """The hashes of its rows in the widest pool."""


def pack_pages(layout: Layout, pages: Iterable[Page], block_items: int) -> Iterator[tuple[list[Block], Array | None]]:
    """Blocks and their priorities, in the order of the items. A page may hold fewer of a camera's than a block does."""
    if not layout.is_camera:
        yield from ((layout.pack_all(columns, block_items), priorities) for columns, priorities in pages)
        return
    items = (item for page in pages for item in _split(layout, *page))
    waiting = deque(islice(items, block_items))
    while waiting:
        run = [waiting.popleft() for _ in range(_first_break(list(waiting)))]
        columns = {name: np.concatenate([item.columns[name] for item in run]) for name in layout.fields}
        priorities = None if run[0].priority is None else np.array([item.priority for item in run])
        yield layout.pack_all(columns, len(run)), priorities
        waiting += islice(items, len(run))


def _split(layout: Layout, columns: dict[str, Array], priorities: Array | None) -> Iterator[_Item]:
    widest = max(layout.pools.values(), key=lambda field: field.row_bytes)
    names = [name for name, field in layout.fields.items() if field.pool == widest.pool]
    for at in range(len(columns[names[0]])):
        yield _Item(
            {name: column[at : at + 1] for name, column in columns.items()},
            None if priorities is None else float(priorities[at]),
            {hash(row.tobytes()) for name in names for row in columns[name][at].reshape(-1, *widest.row_shape)},
        )


def _first_break(items: list[_Item]) -> int:
    """The fewest leading items that share no frame with the others."""
    last_use = {frame: at for at, item in enumerate(items) for frame in item.frames}
    reach = np.maximum.accumulate([max(last_use[frame] for frame in item.frames) for item in items])
    return int((reach == np.arange(len(items))).argmax()) + 1
