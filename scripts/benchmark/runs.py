"""A real run on a private server, whose roles a benchmark opens one at a time."""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from apex.actor.build import open_actor
from apex.config.resolving import RunSpec
from apex.config.sources import Overrides
from apex.core.scheduler import INLINE, THREADED, Scheduler
from apex.core.signals import Stop
from apex.launch.planning import plan
from apex.learner.build import open_learner
from apex.learner.loop import Learner
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.store.connection import Store
from apex.store.server import LocalServer
from scripts.benchmark.workers.timing import rate

_ENDLESS = ("run.steps=1e12", "replay.min_size=2000")


@dataclass(frozen=True)
class Bench:
    spec: RunSpec
    store: Store
    folder: RunFolder

    def run(self) -> Run:
        return Run.open(self.store, "bench")

    def learner(self, scheduler: Scheduler = THREADED) -> AbstractContextManager[Learner]:
        return open_learner(self.spec, self.store, "bench", self.folder, Stop(), scheduler=scheduler)

    def updates_per_second(self, seconds: float) -> float:
        """Of a learner without actors. It is opened anew, so that its threads do not slow a peer's turns."""
        with self.learner() as learner:
            for _ in range(8):  # Until the update and the statistics have been traced.
                learner.step()
            rate(learner.step, seconds)  # Until most items are resident.
            before = learner.updater.steps
            started = time.perf_counter()
            rate(learner.step, seconds)
            return (learner.updater.steps - before) / (time.perf_counter() - started)

    def fill(self, items: int) -> None:
        """By a real actor, beside a learner that takes the updates that the throttle asks for."""
        with self.learner(INLINE) as learner, open_actor(run := self.run(), 0, Stop(), scheduler=INLINE) as actor:
            while (progress := run.progress()).replay.inserted < items or not progress.learner_steps:
                actor.step()
                if self.spec.settings.replay.least_ratio or progress.replay.inserted >= items:
                    learner.step()


@contextmanager
def bench(env: str, *assignments: str) -> Iterator[Bench]:
    spec = plan(Overrides.load(assignments=[f"env.id={env}", *_ENDLESS, *assignments]))
    with LocalServer() as server, tempfile.TemporaryDirectory() as folder:
        yield Bench(spec, Store(server.url, retry_timeout=math.inf), RunFolder(Path(folder)))
