"""Whether priorities that are some updates old cost learning. It counts steps, so the machine may be busy."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from apex.actor.build import open_actor
from apex.core.host import cores
from apex.core.scheduler import INLINE
from apex.core.signals import Stop
from scripts.benchmark.goals import reaches_goal
from scripts.benchmark.measure import Results
from scripts.benchmark.runs import bench

CASES = {"Acrobot-v1": (128, 20_000, 8), "CartPole-v1": (128, 20_000, 8)}
"""The replay ratio, the most steps, and the number of seeds. A slow simulator has 128, and so a small replay."""
_SMALL_REPLAY = ("replay.min_size=200", "learner.compile=true", "actor.compile=false", "eval.share=0")


def against_single_updates(results: Results) -> None:
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        for task, (ratio, most, seeds) in CASES.items():
            ours, single = (pool.map(partial(_steps_to_goal, task, per_call), range(seeds)) for per_call in (32, 1))
            title = f"{task} at a ratio of {ratio}, stopped at {most:,}"
            results.add(title, "steps", list(ours), "one update a call", list(single), is_time=True)


def _steps_to_goal(task: str, per_call: int, seed: int) -> float:
    """The actor and the learner take turns, so that only the size of a request differs."""
    ratio, most, _ = CASES[task]
    given = f"run.seed={seed}", f"replay.samples_per_insert={ratio}", f"learner.updates_per_call={per_call}"
    with (
        bench(task, *_SMALL_REPLAY, *given) as setup,
        setup.learner(INLINE) as learner,
        open_actor(run := setup.run(), 0, Stop(), scheduler=INLINE) as actor,
    ):
        due = 1000.0
        while (steps := actor.outbox.steps) < most:
            if steps >= due:
                due = 1.1 * steps
                if reaches_goal(run, task):
                    return steps
            actor.step()
            learner.step()
            while not learner.rate_limiter.learner_waits_for(learner.publisher.progress):
                learner.step()
    return most
