"""Gathers what an actor produces between two flushes."""

import logging
import math
import time
from typing import Any, Protocol

import numpy as np

from apex.experience.adder import Items
from apex.experience.steps import Outcome
from apex.replay.blocks import Layout
from apex.roles.stopwatch import Rates
from apex.roles.writer import Flush

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 10.0


class Sink(Protocol):
    """A writer, in this process or in its own."""

    def submit(self, flush: Flush) -> None: ...

    def close(self) -> None: ...


class Outbox:
    def __init__(
        self, sink: Sink, layout: Layout, *, actor: int, with_priorities: bool, error: str | None = None
    ) -> None:
        self.steps = 0
        """Since the last flush."""
        self._sink = sink
        self._layout = layout
        self._actor = actor
        self._with_priorities = with_priorities
        self._items: list[Items] = []
        self._episodes: list[dict[str, Any]] = []
        self._error = error
        self._warned_at = -math.inf
        self._total_steps = 0
        self._rates = Rates({"steps_per_second": 0})

    def add_items(self, items: list[Items]) -> None:
        self._items += items

    def add_outcome(self, outcome: Outcome, first_env: int = 0) -> None:
        self.steps += outcome.steps
        for episode in outcome.episodes:
            row = {"actor": self._actor, "return": episode.score, "length": episode.length}
            self._episodes.append(row | episode.extras)
        for env, cause in (outcome.failures | outcome.reset_failures).items():
            self._error = f"environment {first_env + env} failed: {cause}"[:500]
            if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                log.warning("%s; it was built again", self._error)
                self._warned_at = time.monotonic()

    def flush(self, note: dict[str, Any]) -> None:
        """`note` is what the actor has to add for `apex status`."""
        blocks = [items.pack(self._layout) for items in self._items]
        priorities = (
            np.concatenate([items.priorities for items in self._items]) if self._with_priorities and blocks else None
        )
        self._total_steps += self.steps
        note = note | self._rates.of({"steps_per_second": self._total_steps}) | {"error": self._error}
        flush = Flush(blocks, priorities, self.steps, self._episodes, note)
        self.steps, self._items, self._episodes = 0, [], []
        self._sink.submit(flush)
