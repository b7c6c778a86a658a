"""The choice among candidates whose episodes are noisy, over many simulated runs."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

from apex.config.sections import EvalSettings, RunSettings
from apex.core.steps import Episode
from apex.learner.selection import Selector
from apex.run.checkpoints import Checkpoint
from apex.run.state import Counters


def run(true_means, rng, goal=None):
    """Returns the score that the run ends on, and the true mean of what it delivers. Returns have a deviation of 1."""

    def play(weights, episodes, *, is_final):
        yield
        return [Episode(0, score, 1) for score in rng.normal(weights["mean"], 1, episodes).tolist()]

    def snapshot(progress):
        counters = Counters(progress.env_steps, progress.learner_steps)
        return Checkpoint(None, counters, {"online.mean": true_means[counters.learner_steps - 1]})

    polls = count()
    saved, ignore = [], lambda *arguments, **options: None
    checkpointer = Mock(snapshot=snapshot, save_best=saved.append, is_scored=lambda progress: False)
    settings = SimpleNamespace(eval=EvalSettings(every=1000), run=replace(RunSettings(), stop_at_return=goal))
    settings.agent = SimpleNamespace(gamma=0.99)
    selector = Selector(
        SimpleNamespace(report=ignore, publish=ignore),
        settings,
        SimpleNamespace(play=play, widen_horizon=ignore, horizon=None, agents=1),
        checkpointer,
        lambda: SimpleNamespace(trial=None, steered=0, env_steps=next(polls)),
        best=None,
        unpublished=set(),
    )
    for number in range(1, len(true_means) + 1):
        progress = SimpleNamespace(env_steps=1000 * number, learner_steps=number)
        if number == len(true_means) or selector.reached_goal:
            selector.finish(progress)
        else:
            selector.set_aside_if_due(progress)
        for _ in range(8):
            selector.poll()
        if selector.is_done:
            break
    assert selector.is_done and selector.score == saved[-1].score
    return selector.score, saved[-1].tensors["online.mean"]


def test_the_luckiest_of_equal_candidates_does_not_set_the_score():
    """The highest of 100 means of 10 would lie 0.8 above the truth, and its interval would mostly miss that."""
    rng = np.random.default_rng(0)
    scores = [run(np.zeros(100), rng)[0] for _ in range(60)]
    assert np.mean([score.ci_low < 0 < score.ci_high for score in scores]) >= 0.85
    assert abs(np.mean([score.mean for score in scores])) < 0.2


def test_the_one_better_candidate_is_delivered_wherever_it_comes():
    rng = np.random.default_rng(0)
    for place in range(12):
        assert run(2.5 * (np.arange(12) == place), rng)[1] == 2.5


def test_one_lucky_evaluation_does_not_end_the_run():
    """A mean of 10 reaches 0.65 by chance once in 50 times, so a third of these runs see that happen."""
    rng = np.random.default_rng(0)
    assert sum(run(np.zeros(20), rng, goal=0.65)[0].mean >= 0.65 for _ in range(60)) <= 6
