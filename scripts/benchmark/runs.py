"""A real run on a private server, whose roles a benchmark opens one at a time."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from apex.launch.actor import open_actor
from apex.launch.learner import Session, open_learner
from apex.launch.plan import Plan, Request, make_plan
from apex.launch.signals import Stop
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.store.connection import Store
from apex.store.server import LocalServer

_ENDLESS = ("run.steps=1e12", "replay.min_size=2000")


@dataclass(frozen=True)
class Bench:
    plan: Plan
    store: Store
    folder: RunFolder

    def run(self) -> Run:
        return Run.open(self.store, "bench")

    def learner(self, *, serial: bool = False) -> AbstractContextManager[Session]:
        return open_learner(self.plan, self.store, "bench", self.folder, Stop(), serial=serial)

    def fill(self, items: int) -> None:
        """By a real actor, beside a learner that takes the updates that the throttle asks for."""
        with self.learner(serial=True) as session, open_actor(self.run(), 0, Stop(), serial=True) as actor:
            while (progress := session.run.progress()).replay.inserted < items or not progress.learner_steps:
                actor.step()
                if self.plan.settings.replay.samples_per_insert or progress.replay.inserted >= items:
                    session.learner.step()


@contextmanager
def bench(env: str, *assignments: str) -> Iterator[Bench]:
    plan = make_plan(Request.load(assignments=[f"env.id={env}", *_ENDLESS, *assignments]))
    with LocalServer() as server, tempfile.TemporaryDirectory() as folder:
        yield Bench(plan, Store(server.url, patience=math.inf), RunFolder(Path(folder)))
