"""The writer: compresses and inserts what an actor hands over, and keeps the actor's lease alive."""

import json
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from apex.core.arrays import Array
from apex.core.scheduler import Stopwatch
from apex.errors import ApexError, UsageError
from apex.replay.blocks import Block
from apex.replay.inserter import Inserter
from apex.run.demo_buffers import create_kept
from apex.run.lease import Lease

_LENGTHS = struct.Struct("<QQ")


@dataclass(frozen=True)
class Flush:
    """All that an actor has to tell since its last flush."""

    blocks: list[Block]
    priorities: Array | None
    """One per item, or None for the highest seen."""
    env_steps: int
    episodes: list[dict[str, Any]]
    note: dict[str, Any]
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    interventions: list[Block] = field(default_factory=list)
    """Copies of the items in which something took over."""

    def to_bytes(self) -> bytes:
        blocks = [*self.blocks, *self.interventions]
        sizes = [(len(block.data), block.items) for block in blocks]
        header = json.dumps(
            [sizes, len(self.blocks), self.env_steps, self.episodes, self.note, self.evaluations]
        ).encode()
        priorities = b"" if self.priorities is None else self.priorities.astype(np.float64).tobytes()
        lengths = _LENGTHS.pack(len(header), len(priorities))
        return b"".join([lengths, header, priorities, *(block.data for block in blocks)])

    @classmethod
    def from_message(cls, message: memoryview) -> "Flush":
        header_end, start = (_LENGTHS.size + end for end in accumulate(_LENGTHS.unpack_from(message)))
        sizes, played, env_steps, episodes, note, evaluations = json.loads(bytes(message[_LENGTHS.size : header_end]))
        priorities, blocks = np.frombuffer(message[header_end:start]) if start > header_end else None, []
        for size, items in sizes:
            blocks.append(Block(message[start : start + size], items))
            start += size
        return cls(blocks[:played], priorities, env_steps, episodes, note, evaluations, blocks[played:])

    @classmethod
    def merged(cls, flushes: Sequence["Flush"]) -> "Flush":
        priorities = [flush.priorities for flush in flushes if flush.priorities is not None]
        return cls(
            [block for flush in flushes for block in flush.blocks],
            np.concatenate(priorities) if priorities else None,
            sum(flush.env_steps for flush in flushes),
            [episode for flush in flushes for episode in flush.episodes],
            flushes[-1].note,
            [row for flush in flushes for row in flush.evaluations],
            [block for flush in flushes for block in flush.interventions],
        )


class Writer:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._inserter = Inserter(lease.run.storage)
        self._note: dict[str, Any] = {}
        self._stopwatch = Stopwatch("idle", "writing")
        self._stepped_at = self._rate_expires_at = time.monotonic()

    def submit(self, flush: Flush) -> None:
        """Items go in before their steps are counted, so a step that is counted and complete is stored."""
        self._stopwatch.enter("writing")
        try:
            self._inserter.insert(flush.blocks, flush.priorities)
            if flush.interventions:
                self._interventions.insert(flush.interventions, None)
        except UsageError as error:
            raise ApexError(f"a flush of {self._lease.member} was refused, since its {error}") from None
        shares = flush.note.get("time", {}) | {"writer": self._stopwatch.shares()["writing"]}
        self._note = flush.note | {"time": shares}
        self._lease.report(self._note, env_steps=flush.env_steps, events=flush.episodes)
        if flush.evaluations:
            self._lease.report(self._note, stream="evaluations", events=flush.evaluations)
        self._stopwatch.enter("idle")
        if flush.env_steps or flush.note.get("uncounted_steps"):
            self._stepped_at = time.monotonic()
        # A slow simulator keeps its rate until a flush is twice as late as that rate lets one expect.
        rate = flush.note.get("steps_per_second")
        self._rate_expires_at = self._stepped_at + (2 * flush.env_steps / rate if rate else 0)

    @cached_property
    def _interventions(self) -> Inserter:
        return Inserter(create_kept(self._lease.run, "interventions"))

    def keep_alive(self, awaited: str = "") -> None:
        """For an actor that has gone silent in a long call of its simulator, which `awaited` names."""
        now = time.monotonic()
        note = self._note | {"waiting_for": awaited or None, "seconds_without_step": round(now - self._stepped_at, 1)}
        self._lease.report(note if now < self._rate_expires_at else note | {"steps_per_second": 0.0, "time": None})

    def close(self) -> None:
        self._lease.release()
