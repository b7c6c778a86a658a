"""A whole run in one process. Its parts take turns, so a debugger works and a seed fixes the result."""

from contextlib import ExitStack

from apex.launch.actor import open_actor
from apex.launch.evaluation import open_evaluator
from apex.launch.learner import open_learner
from apex.launch.plan import Plan
from apex.launch.signals import Stop
from apex.report.view import View
from apex.roles.background import Chores
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.status import read_status
from apex.store.connection import Store


def run_serially(plan: Plan, store: Store, name: str, folder: RunFolder, actors: int, stop: Stop, show: View) -> None:
    with ExitStack() as stack:
        session = stack.enter_context(open_learner(plan, store, name, folder, stop, serial=True))
        stop.rescues.append(session.learner.save)
        # Each role has a `Run` of its own, as it would in a process of its own, since that carries its fence.
        steps = [session.learner.step]
        for actor_id in range(actors):
            steps.append(stack.enter_context(open_actor(Run.open(store, name), actor_id, stop, serial=True)).step)
        evaluator = None
        if plan.settings.eval.every:
            evaluator = stack.enter_context(
                open_evaluator(
                    Run.open(store, name),
                    stop,
                    actor=actors,
                    serial=True,
                    is_late=lambda: session.learner.seconds_left == 0,
                )
            )
        display = Chores()
        stack.callback(display.close)
        display.add(lambda: show(read_status(session.run)), every=0.5)
        while not (stop.is_set() or session.learner.ending):
            for step in steps:
                step()
            if evaluator:
                evaluator.step()
