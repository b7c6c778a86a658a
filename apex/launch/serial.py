"""A whole run in one process. Its parts take turns, so a debugger works and a seed fixes the result."""

from collections import deque
from contextlib import ExitStack

from apex.actor.build import open_actor
from apex.config.resolving import RunSpec
from apex.core.scheduler import INLINE, BackgroundTasks
from apex.core.signals import Stop
from apex.envs.isolation import boundary
from apex.launch.command import first_start
from apex.learner.build import open_learner
from apex.report.view import OnProgress, View
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.status import Status, read_status
from apex.store.connection import Store


def run_serially(
    spec: RunSpec,
    store: Store,
    name: str,
    folder: RunFolder,
    actors: int,
    stop: Stop,
    show: View,
    on_progress: OnProgress,
) -> None:
    with ExitStack() as stack:
        learner = stack.enter_context(
            open_learner(spec, store, name, folder, stop, scheduler=INLINE, started=first_start())
        )
        stack.enter_context(stop.rescuing(learner.save))
        # Each role has a `Run` of its own, as it would in a process of its own, since that carries its fence.
        steps = [learner.step]
        for actor_id in range(actors):
            steps.append(stack.enter_context(open_actor(Run.open(store, name), actor_id, stop, scheduler=INLINE)).step)
        display, run, unseen = BackgroundTasks(), Run.open(store, name), deque[Status](maxlen=1)
        stack.callback(display.close)

        def look() -> None:
            unseen.append(status := read_status(run))
            show(status)

        display.add(look, every=0.25)
        while not (stop.is_set() or learner.is_finished):
            for step in steps:
                step()
            if unseen:
                with boundary.in_callback():
                    reason = on_progress(unseen.pop())
                if reason:
                    run.request_stop(reason)
