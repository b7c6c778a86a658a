"""A serial run, whose roles take turns in one process."""

from collections import deque
from contextlib import ExitStack, closing

from apex.config.resolving import RunSpec
from apex.core.scheduler import INLINE, BackgroundTasks
from apex.core.signals import Stop
from apex.envs.isolation import boundary
from apex.launch.command import first_start
from apex.launch.options import TrainOptions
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
    options: TrainOptions,
    stop: Stop,
    show: View,
    on_progress: OnProgress,
) -> None:
    """Run the learner and the actors by turns in this process, so that a debugger works and a seed fixes the result."""
    from apex.actor.build import open_actor  # A supervisor does without torch.
    from apex.learner.build import open_learner

    with ExitStack() as stack:
        learner = stack.enter_context(
            open_learner(spec, store, name, folder, stop, scheduler=INLINE, started=first_start())
        )
        stack.enter_context(stop.rescuing(learner.save))
        steps = [learner.step]
        for actor_id in range(options.actors or 1):
            # Each role has a `Run` of its own, as it would in a process of its own, since that carries its fence.
            opened = open_actor(Run.open(store, name), actor_id, stop, scheduler=INLINE, steer=options.steer)
            steps.append(stack.enter_context(opened).step)
        run = Run.open(store, name)
        unseen: deque[Status] = deque(maxlen=1)

        def show_status() -> None:
            status = read_status(run)
            unseen.append(status)
            show(status)

        stack.enter_context(closing(BackgroundTasks())).add(show_status, every=0.25)
        while not (stop.is_set() or learner.is_finished):
            for step in steps:
                step()
            if unseen:
                with boundary.in_callback():
                    reason = on_progress(unseen.pop())
                if reason:
                    run.request_stop(reason)
