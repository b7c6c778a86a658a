"""Chooses the policy that a run delivers: sets candidates aside, has them scored, and keeps the best."""

import logging
import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from apex.config.settings import Settings
from apex.core.scores import evaluation_row, metric_values, with_interval
from apex.core.steps import INTERVENTION_SHARE, Episode
from apex.learner.checkpointing import Checkpointer
from apex.learner.trials import Trials
from apex.run.checkpoints import Checkpoint
from apex.run.evaluation import Score, scores_state
from apex.run.lease import Lease
from apex.run.state import RunProgress
from apex.run.steering import Command, steering_state

log = logging.getLogger(__name__)

_LEAST_STEPS_BETWEEN = 1000
_LEAST_GROWTH = 0.02
"""Where episodes are short, the run grows by this share of its steps between candidates."""
_LARGEST_SHARE = 0.5
_EPISODES_TO_CONFIRM = 3
"""A trial that may end the run has this many times the usual episodes."""
_UNSCORED_CHANGES_TO_WARN = 10


class Selector:
    """Has candidates scored one after another, and saves each that beats the best so far.

    The learner's thread sets them aside. `poll` talks to Redis, and may run on another thread. It advances a plan,
    which is a generator that yields whenever it waits for the actors.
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
        commands: Callable[[], Sequence[Command]] = tuple,
    ) -> None:
        """`best` may lack a score. `unpublished` names the weights that actors have no use for.

        `commands` returns those that the environments are to obey. A new one outdates every score.
        """
        self._commands = commands
        self._steered = len(commands())
        if best and best.score and best.score.steered != self._steered:
            best = replace(best, score=None)
        self.score = best.score if best and settings.eval.share else None
        """The score of the newest evaluation."""
        self.is_done = False
        self._lease = lease
        self._settings = settings.eval
        self._gamma = settings.agent.gamma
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
        self._is_final = False
        self._unscored_changes = 0
        self._lock = threading.Lock()
        self._has_warned = False
        self._plan: Iterator[None] = self._during_training() if settings.eval.share else iter(())

    @property
    def reached_goal(self) -> Score | None:
        """The best score, once fresh episodes have confirmed that it is high enough to stop at."""
        score = self._best_score
        return score if score and score.confirms(self._goal) else None

    def poll(self) -> None:
        """Advance the plan. During training that is skipped until actors have stepped, since they have no news."""
        progress = self._progress()
        with self._lock:
            if not self._is_final:
                self._pass_commands_on(progress)
            if self._is_final or progress.env_steps != self._polled_at:
                self._polled_at = progress.env_steps
                next(self._plan, None)

    def set_aside_if_due(self, progress: RunProgress) -> None:
        """Copy the trainer's state as the next candidate, if one is due and its weights are new."""
        if not (progress.learner_steps or self._settings.every):  # Train for as long as the warm-up took, at least.
            self._due = max(self._due, 2 * progress.env_steps)
        is_new = progress.learner_steps not in (0, self._judged_steps)
        if is_new and self._wants_candidate(progress):
            self._candidate = self._checkpointer.snapshot(progress)

    def updates_until_due(self, progress: RunProgress) -> float:
        """1 if a candidate is due and lacks only new weights. Otherwise no limit, since updates make none due."""
        return 1 if self._wants_candidate(progress) else math.inf

    def finish(self, progress: RunProgress) -> None:
        """Begin to judge the final weights. `is_done` is set once the best has its last score."""
        if self._is_final:
            return
        with self._lock:
            self._is_final = True
        has_policy = progress.learner_steps > 0 or self._best is not None
        is_settled = self.reached_goal or (self.score and self._checkpointer.is_scored(progress))
        if self._settings.share and has_policy and progress.env_steps and not is_settled:
            self._checkpointer.save_now(progress)
            self._plan = self._at_the_end(self._checkpointer.snapshot(progress))
        else:
            self._plan = iter(())
            self.is_done = True

    def _pass_commands_on(self, progress: RunProgress) -> None:
        """Publish new commands, and judge afresh. A server that has lost some is told again."""
        commands = self._commands()
        if len(commands) != self._steered:
            self._steered = len(commands)
            self._unscored_changes = 0 if self.score else self._unscored_changes + 1
            if self._unscored_changes == _UNSCORED_CHANGES_TO_WARN and self._settings.share:
                log.warning("the environments are steered faster than a policy can be scored: send commands less often")
            self.score = None
            self._best = self._best and replace(self._best, score=None)
            if self._settings.share:
                self._plan = self._during_training()
        elif progress.steered == self._steered:
            return
        self._lease.publish(steering_state(commands) | scores_state(self.score, self._best_score))

    def _wants_candidate(self, progress: RunProgress) -> bool:
        return self._settings.share > 0 and progress.env_steps >= self._due and self._candidate is None

    def _during_training(self) -> Iterator[None]:
        while True:
            yield from self._check_best()
            while self._candidate is None:
                if self._progress().trial:
                    self._trials.close()
                yield
            self._steps_played = 0
            self._judged_steps = self._candidate.counters.learner_steps
            yield from self._judge(self._candidate)
            self._due = self._due_after(self._candidate.counters.env_steps)
            self._candidate = None

    def _at_the_end(self, final: Checkpoint) -> Iterator[None]:
        """Judge the final weights. The delivered policy plays the last episodes, so the run ends on its score."""
        score = yield from self._judge(final)
        if score and self.score != self._best_score:
            yield from self._score_best_again()
            if self._best_score and score.beats(self._best_score):  # The best one had won by luck.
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
        score = yield from self._evaluate(candidate)
        rival = self._best_score
        if score and rival and not rival.beats(score) and score.ci_low < rival.mean:
            score = yield from self._evaluate(candidate, previous=score)
        if score and not (rival and rival.beats(score)):
            self._keep(candidate, score)
        return score

    def _check_best(self) -> Iterator[None]:
        """Play the best again if its score is missing, is of another horizon, or would end the run unconfirmed."""
        score = self._best_score
        self._trials.widen_horizon(
            at_least=(score.horizon or 0) if score else 0,
            ends_are_failures=self.score is not None and self.score.failure_reward is not None,
        )
        if self._best and (score is None or score.horizon not in (None, self._trials.horizon)):
            self._best = replace(self._best, score=None)
            yield from self._score_best_again()
        score = self._best_score
        if score and score.mean >= self._goal and not score.confirms(self._goal):
            yield from self._score_best_again()

    def _score_best_again(self) -> Iterator[None]:
        assert self._best
        score = yield from self._evaluate(self._best, previous=self._best.score)
        if score:
            self._keep(self._best, score)

    def _evaluate(self, candidate: Checkpoint, *, previous: Score | None = None) -> Generator[None, None, Score | None]:
        """Have the candidate played, and report its score. Returns None if the actors cannot play it."""
        weights = {name: tensor for name, tensor in candidate.policy.items() if name not in self._unpublished}
        may_end_run = previous is not None and previous.mean >= self._goal
        count = self._settings.episodes * (_EPISODES_TO_CONFIRM if may_end_run else 1)
        episodes = yield from self._trials.play(weights, count, is_final=self._is_final)
        if episodes is None:
            return None
        if not may_end_run:  # A near miss should not put the next candidate off.
            self._steps_played += sum(episode.length for episode in episodes) * self._trials.agents
        row = evaluation_row(episodes)
        counters = candidate.counters
        score = Score(
            self._settings.metric,
            *with_interval(self._metric_values(episodes)),
            mean_return=row["mean_return"],
            intervention_share=row.get(INTERVENTION_SHARE, 0.0),
            episodes=len(episodes),
            horizon=None if all(episode.is_whole for episode in episodes) else self._trials.horizon,
            env_steps=counters.env_steps,
            learner_steps=counters.learner_steps,
            previous_mean=previous.mean if previous else None,
            steered=self._steered,
            failure_reward=self._failure_reward(episodes),
            value_of_going_on=self._value_of_going_on(episodes),
        )
        self.score = score
        row |= {"env_steps": score.env_steps, "learner_steps": score.learner_steps, "score": score.mean}
        if score.metric != "return":
            row |= {"score_low": score.ci_low, "score_high": score.ci_high}
        if score.steered:
            row["steered"] = score.steered
        if score.horizon:
            row["horizon"] = score.horizon
        self._lease.report(None, stream="evaluations", events=[row])
        self._lease.publish(scores_state(score, self._best_score))
        return score

    def _failure_reward(self, episodes: list[Episode]) -> float | None:
        ended = [each for each in episodes if each.length != self._trials.horizon]
        if not ended:
            return self.score.failure_reward if self.score else None
        are_failures = self._settings.metric == "return" and all(map(_ends_with_a_penalty, ended))
        return max(each.last_reward for each in ended) if are_failures else None

    def _value_of_going_on(self, episodes: list[Episode]) -> float | None:
        cut = [each for each in episodes if each.length == self._trials.horizon]
        if 2 * len(cut) <= len(episodes):
            return None
        return fmean(each.score for each in cut) / max(1, (1 - self._gamma) * cut[0].length)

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


def _ends_with_a_penalty(episode: Episode) -> bool:
    """Whether its steps cost, and the last one over twice as much as the others did on average."""
    usual = (episode.score - episode.last_reward) / max(1, episode.length - 1)
    return episode.last_reward < 2 * usual < 0
