"""The writer: compresses and inserts what an actor hands over, and keeps the actor's lease alive."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from apex.replay.inserter import Block, Inserter
from apex.run.lease import Lease
from apex.store.errors import ApexError, UsageError


@dataclass(frozen=True)
class Flush:
    """All that an actor has to tell since its last flush."""

    blocks: list[Block]
    priorities: list[float] | None
    """One per item, or None for the highest seen."""
    env_steps: int
    episodes: list[dict[str, Any]]
    note: dict[str, Any]

    def to_bytes(self) -> bytes:
        sizes = [(len(block.data), block.items) for block in self.blocks]
        header = json.dumps([sizes, self.priorities, self.env_steps, self.episodes, self.note])
        return b"".join([header.encode(), b"\n", *(block.data for block in self.blocks)])

    @classmethod
    def from_bytes(cls, message: bytes) -> "Flush":
        start = message.index(b"\n") + 1
        sizes, *rest = json.loads(message[:start])
        blocks = []
        for size, items in sizes:
            blocks.append(Block(message[start : start + size], items))
            start += size
        return cls(blocks, *rest)


class Writer:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._inserter = Inserter(lease.run.storage)
        self._note: dict[str, Any] = {}

    def submit(self, flush: Flush) -> None:
        """Items go in before their steps are counted, so a step that is counted and complete is stored."""
        try:
            self._inserter.insert(flush.blocks, None if flush.priorities is None else np.array(flush.priorities))
        except UsageError as error:
            raise ApexError(f"a flush of {self._lease.member} was refused, since its {error}") from None
        self._note = flush.note
        self._lease.report(flush.note, env_steps=flush.env_steps, events=flush.episodes)

    def keep_alive(self) -> None:
        self._lease.report(self._note)

    def close(self) -> None:
        self._lease.release()
