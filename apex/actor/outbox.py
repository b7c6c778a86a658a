"""Gathers what an actor produces, and decides when to hand it to the writer."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from apex.actor.writer import Flush
from apex.adders.adder import Items
from apex.config.settings import Settings
from apex.core.scheduler import Rates
from apex.core.scores import evaluation_row
from apex.core.steps import INTERVENTION_SHARE, Episode, TimeStep
from apex.replay.blocks import Layout

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 10.0
_SECONDS_PER_EVALUATION = 5.0
_LONGEST_SILENCE = 0.25  # Seconds. Slow environments and long waits still show in `apex status`.
_UNTHROTTLED_PAUSE = 0.05  # Seconds between flushes, if there is no ratio to keep.


class Sink(Protocol):
    """A writer, in this process or in its own."""

    def submit(self, flush: Flush) -> None: ...

    def close(self) -> None: ...


class Outbox:
    """`close_blocks` returns the items of unfinished blocks. With a constant `clock`, timing decides nothing."""

    def __init__(
        self,
        sink: Sink,
        layout: Layout,
        settings: Settings,
        *,
        actor: int,
        with_priorities: bool,
        close_blocks: Callable[[], list[Items]],
        clock: Callable[[], float],
        has_interventions: bool = False,
    ) -> None:
        self.steps = self._flushed_steps = self._uncounted_steps = 0
        self._sink = sink
        self._layout = layout
        self._settings = settings.actor
        self._pause = 0 if settings.replay.samples_per_insert else _UNTHROTTLED_PAUSE
        self._actor = actor
        self._with_priorities = with_priorities
        self._close_blocks = close_blocks
        self._clock = clock
        self._items: list[Items] = []
        self._episodes: list[dict[str, Any]] = []
        self._has_interventions = has_interventions
        self._greedy: list[Episode] = []
        self._greedy_since = 0.0
        self._evaluations: list[dict[str, Any]] = []
        self._evaluation_episodes = settings.eval.episodes
        self._error: str | None = None
        self._warned_at = -math.inf
        self._flushed_at = self._blocks_closed_at = clock()
        self._rates = Rates({"steps_per_second": 0})

    def add_items(self, items: list[Items]) -> None:
        self._items += items

    def add_outcome(self, outcome: TimeStep, first_env: int, *, is_counted: bool = True) -> None:
        """The steps and episodes of a final evaluation are not counted, since they are no part of training."""
        if is_counted:
            self.steps += outcome.steps
        else:
            self._uncounted_steps += outcome.steps
        self._has_interventions |= bool(outcome.interventions)
        for episode in outcome.episodes if is_counted else ():
            row = {"actor": self._actor, "return": episode.score, "length": episode.length}
            self._episodes.append(row | ({INTERVENTION_SHARE: 0} if self._has_interventions else {}) | episode.extras)
        for episode in outcome.greedy_episodes:
            self._greedy_since = self._greedy_since if self._greedy else self._clock()
            self._greedy.append(episode)
            if len(self._greedy) == self._evaluation_episodes:
                self.close_evaluation()
        for env, cause in (outcome.failures | outcome.reset_failures).items():
            self._error = f"environment {first_env + env} failed: {cause}"[:500]
            if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                log.warning("%s; it was built again", self._error)
                self._warned_at = time.monotonic()

    def close_evaluation(self) -> None:
        """Make one row of the greedy episodes that have gathered."""
        if self._greedy:
            self._evaluations.append(evaluation_row(self._greedy))
            self._greedy = []

    def is_due(self) -> bool:
        silence = self._clock() - self._flushed_at
        is_full = self.steps - self._flushed_steps + self._uncounted_steps >= self._settings.flush
        return silence > _LONGEST_SILENCE or (is_full and not 0 < silence < self._pause)

    def flush(self, note: dict[str, Any]) -> None:
        """`note` is what the actor has to add for `apex status`."""
        if self._clock() - self._blocks_closed_at > self._settings.max_block_age:
            self._items += self._close_blocks()
            self._blocks_closed_at = self._clock()
        if self._clock() - self._greedy_since > _SECONDS_PER_EVALUATION:
            self.close_evaluation()
        blocks = [items.pack(self._layout) for items in self._items]
        priorities = (
            np.concatenate([items.priorities for items in self._items]) if self._with_priorities and blocks else None
        )
        taken_over = [each.only(each.intervened, self._layout) for each in self._items if each.intervened is not None]
        note = {"error": self._error, "uncounted_steps": self._uncounted_steps} | note
        note |= self._rates.of({"steps_per_second": self.steps})
        flush = Flush(
            blocks,
            priorities,
            self.steps - self._flushed_steps,
            self._episodes,
            note,
            [row | {"learner_steps": note.get("weights_steps", 0)} for row in self._evaluations],
            [items.pack(self._layout) for items in taken_over],
        )
        self._flushed_steps, self._items, self._episodes, self._evaluations = self.steps, [], [], []
        self._uncounted_steps = 0
        self._sink.submit(flush)
        self._flushed_at = self._clock()
