"""Whether priorities that are some updates old cost learning. It counts steps, so the machine may be busy."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import fmean

from apex.actor.build import open_actor
from apex.core.host import cores
from apex.core.scheduler import INLINE
from apex.core.signals import Stop
from scripts.benchmark.goals import episode_seeds, greedy_return
from scripts.benchmark.measure import Results
from scripts.benchmark.runs import bench

CASES = {"CartPole-v1": (5_000, 16, 0), "Acrobot-v1": (12_000, 8, -500)}
"""The steps of a run, the number of seeds, and the lowest return that there is."""
RATIO = 128
"""That of a slow simulator, whose replay is small. There, one request draws each item about twice."""
SCORES = 8
_SMALL_REPLAY = ("replay.min_size=200", "learner.compile=true", "actor.compile=false", "eval.share=0")


def against_single_updates(results: Results) -> None:
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        for task, (steps, seeds, _) in CASES.items():
            ours, single = (pool.map(partial(_area_under_curve, task, per_call), range(seeds)) for per_call in (32, 1))
            title = f"{task}, mean return over {steps:,} steps"
            results.add(title, "above the lowest", list(ours), "one update a call", list(single))


def _area_under_curve(task: str, per_call: int, seed: int) -> float:
    """The mean of evenly spaced scores. The actor and the learner take turns, so that only a request's size differs."""
    steps, _, lowest = CASES[task]
    given = f"run.seed={seed}", f"replay.samples_per_insert={RATIO}", f"learner.updates_per_call={per_call}"
    scores: list[float] = []
    with (
        bench(task, *_SMALL_REPLAY, *given) as setup,
        setup.learner(INLINE) as learner,
        open_actor(run := setup.run(), 0, Stop(), scheduler=INLINE) as actor,
    ):
        while len(scores) < SCORES:
            actor.step()
            learner.step()
            while not learner.rate_limiter.learner_waits_for(learner.publisher.progress):
                learner.step()
            if actor.outbox.steps >= steps * (len(scores) + 1) / SCORES:
                scores.append(max(0, greedy_return(run, task, episode_seeds(task)[0]) - lowest))
    return fmean(scores)
