"""Chooses the policy that a run delivers: sets candidates aside, has them scored, and keeps the best."""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

from apex.config.settings import Settings
from apex.core.arrays import WEIGHTS_PREFIX, with_prefix
from apex.core.scores import evaluation_row, metric_values, with_interval
from apex.core.steps import INTERVENTION_SHARE, Episode
from apex.learner.checkpointer import Checkpointer
from apex.learner.trials import Trials
from apex.run.checkpoints import Checkpoint
from apex.run.evaluation import Score, scores_state
from apex.run.lease import Lease
from apex.run.state import RunProgress

log = logging.getLogger(__name__)

_LEAST_STEPS_BETWEEN = 1000
_LEAST_GROWTH = 0.02
"""Where episodes are short, the run grows by this share of its steps between candidates."""
_LARGEST_SHARE = 0.5
_EPISODES_TO_CONFIRM = 3
"""A trial that may end the run has this many times the usual episodes."""


class Selector:
    """The learner's thread sets candidates aside. `poll` does the talking to Redis, and may run on another.

    The plans are generators, which yield whenever they wait for the actors.
    """

    def __init__(
        self,
        lease: Lease,
        settings: Settings,
        trials: Trials,
        checkpointer: Checkpointer,
        progress: Callable[[], RunProgress],
        *,
        best: Checkpoint | None,
        unpublished: set[str],
    ) -> None:
        """`best` may lack a score. `unpublished` names the weights that actors have no use for."""
        self.score = best.score if best and settings.eval.share else None
        """The newest."""
        self.is_done = False
        self._lease = lease
        self._settings = settings.eval
        self._goal = math.inf if settings.run.stop_at_return is None else settings.run.stop_at_return
        self._trials = trials
        self._checkpointer = checkpointer
        self._progress = progress
        self._best = best
        self._unpublished = unpublished
        self._candidate: Checkpoint | None = None
        self._judged_steps = best.counters.learner_steps if best else 0
        self._steps_played = 0
        self._polled_at = -1
        self._due = self._due_after(0)
        self._is_final = self._has_warned = False
        self._plan: Iterator[None] = self._during_training() if settings.eval.share else iter(())

    @property
    def reached_goal(self) -> Score | None:
        """The best score, once fresh episodes have confirmed that it is high enough to stop at."""
        score = self._best.score if self._best else None
        return score if score and score.confirms(self._goal) else None

    def poll(self) -> None:
        """During training, an actor has news only if it has stepped."""
        env_steps = self._progress().env_steps
        if self._is_final or env_steps != self._polled_at:
            self._polled_at = env_steps
            next(self._plan, None)

    def set_aside_if_due(self, progress: RunProgress) -> None:
        if not (progress.learner_steps or self._settings.every):  # The first has trained for as long as the warm-up.
            self._due = max(self._due, 2 * progress.env_steps)
        is_new = progress.learner_steps not in (0, self._judged_steps)
        if is_new and self._wants_candidate(progress):
            self._candidate = self._checkpointer.snapshot(progress)

    def updates_until_due(self, progress: RunProgress) -> float:
        """Candidates fall due by environment steps. One that is due already lacks only new weights."""
        return 1 if self._wants_candidate(progress) else math.inf

    def finish(self, progress: RunProgress) -> None:
        """Training is over. Judge the final weights, and set `is_done` once the best has its last score."""
        if self._is_final:
            return
        self._is_final = True
        has_policy = progress.learner_steps > 0 or self._best is not None
        is_settled = self.reached_goal or (self.score and self._checkpointer.is_scored(progress))
        if self._settings.share and has_policy and progress.env_steps and not is_settled:
            self._checkpointer.save_now(progress)
            self._plan = self._at_the_end(self._checkpointer.snapshot(progress))
        else:
            self._plan, self.is_done = iter(()), True

    def _wants_candidate(self, progress: RunProgress) -> bool:
        return self._settings.share > 0 and progress.env_steps >= self._due and self._candidate is None

    def _during_training(self) -> Iterator[None]:
        while True:
            yield from self._check_best()
            while self._candidate is None:
                if self._progress().trial:
                    self._trials.close()
                yield
            self._steps_played, self._judged_steps = 0, self._candidate.counters.learner_steps
            yield from self._judge(self._candidate)
            self._due = self._due_after(self._candidate.counters.env_steps)
            self._candidate = None

    def _at_the_end(self, final: Checkpoint) -> Iterator[None]:
        """The last episodes are always those of the policy that is delivered, so the run ends on its score."""
        score = yield from self._judge(final)
        if score and self.score != self._best_score:
            yield from self._score_best_again()
            if self._best_score and score.rank > self._best_score.rank:  # The best one had won by luck.
                self._keep(final, score)
                yield from self._score_best_again()
        if score:
            yield from self._check_best()
            self._checkpointer.note_score(score)
        self.is_done = True

    def _judge(self, candidate: Checkpoint) -> Generator[None, None, Score | None]:
        """Make it the best if it wins. A win within the noise must be repeated on fresh episodes."""
        yield from self._check_best()
        if self._best and not self._best.score:
            return None
        if self._best and self._best.counters.learner_steps == candidate.counters.learner_steps:
            return self._best.score
        score, rival = (yield from self._evaluate(candidate)), self._best_score
        if score and rival and score.rank >= rival.rank and score.ci_low < rival.mean:
            score = yield from self._evaluate(candidate, previous=score)
        if score and (rival is None or score.rank >= rival.rank):
            self._keep(candidate, score)
        return score

    def _check_best(self) -> Iterator[None]:
        """Play the best again if its score is missing, is of another horizon, or would end the run unconfirmed."""
        score = self._best_score
        self._trials.widen_horizon(at_least=(score.horizon or 0) if score else 0)
        if self._best and (score is None or score.horizon not in (None, self._trials.horizon)):
            self._best = replace(self._best, score=None)
            yield from self._score_best_again()
        if (score := self._best_score) and score.mean >= self._goal and not score.confirms(self._goal):
            yield from self._score_best_again()

    def _score_best_again(self) -> Iterator[None]:
        assert self._best
        if score := (yield from self._evaluate(self._best, previous=self._best.score)):
            self._keep(self._best, score)

    def _evaluate(self, candidate: Checkpoint, *, previous: Score | None = None) -> Generator[None, None, Score | None]:
        weights = with_prefix(candidate.tensors, WEIGHTS_PREFIX)
        weights = {name: tensor for name, tensor in weights.items() if name not in self._unpublished}
        may_end_run = previous is not None and previous.mean >= self._goal
        count = self._settings.episodes * (_EPISODES_TO_CONFIRM if may_end_run else 1)
        episodes = yield from self._trials.play(weights, count, is_final=self._is_final)
        if episodes is None:
            return None
        if not may_end_run:  # A near miss should not put the next candidate off.
            self._steps_played += sum(episode.length for episode in episodes) * candidate.manifest.spaces.get(
                "agents", 1
            )
        row, counters = evaluation_row(episodes), candidate.counters
        self.score = score = Score(
            self._settings.metric,
            *with_interval(self._metric_values(episodes)),
            mean_return=row["mean_return"],
            intervention_share=row.get(INTERVENTION_SHARE, 0.0),
            episodes=len(episodes),
            horizon=None if all(episode.is_whole for episode in episodes) else self._trials.horizon,
            env_steps=counters.env_steps,
            learner_steps=counters.learner_steps,
            previous_mean=previous.mean if previous else None,
        )
        row |= {"env_steps": score.env_steps, "learner_steps": score.learner_steps, "score": score.mean}
        row |= {"horizon": score.horizon} if score.horizon else {}
        self._lease.report(None, stream="evaluations", events=[row])
        self._lease.publish(scores_state(score, self._best_score))
        return score

    def _metric_values(self, episodes: list[Episode]) -> list[float]:
        metric = self._settings.metric
        if not (metric == "return" or self._has_warned or any(metric in episode.extras for episode in episodes)):
            log.warning("no episode of this evaluation has told its %s, which eval.metric counts as 0", metric)
            self._has_warned = True
        return metric_values(episodes, metric)

    def _keep(self, candidate: Checkpoint, score: Score) -> None:
        best = replace(candidate, score=score)
        self._checkpointer.save_best(best)
        self._lease.publish(scores_state(self.score, score))
        self._best = best

    def _due_after(self, env_steps: int) -> float:
        """When the next candidate is due, if the last was set aside at these steps."""
        if every := self._settings.every:
            return max((env_steps // every + 1) * every, env_steps + self._steps_played / _LARGEST_SHARE)
        rest = self._steps_played / self._settings.share if self._settings.share else math.inf
        return env_steps + max(rest, _LEAST_STEPS_BETWEEN, _LEAST_GROWTH * env_steps)

    @property
    def _best_score(self) -> Score | None:
        return self._best.score if self._best else None
