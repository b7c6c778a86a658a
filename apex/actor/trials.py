"""The actor's side of evaluations: it plays the learner's candidates between the episodes that explore."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from apex.agents.policy import Policy
from apex.core.arrays import Array, Tensors
from apex.core.steps import Episode, PolicyOutput, TimeStep
from apex.jit import Compiler
from apex.run.evaluation import Trial
from apex.run.state import ProgressClient, Run, SettingsChangedError


class ActorPolicy:
    """An exploring policy that lends environments to a greedy one, for whole episodes.

    A trial is one evaluation of a candidate, which is a copy of the learner's weights. The greedy policy plays those.
    An episode is chosen for a trial when it begins, and counts however long it takes. Taking the first ones to end
    would favour short episodes. For the same reason, the environments take turns: none plays another until all have
    begun as many. An environment has `agents` ids in a row, and is known by the first.
    """

    def __init__(
        self,
        exploring: Policy,
        greedy: Policy,
        *,
        envs: int,
        agents: int,
        episodes: int,
        can_reset: bool,
        are_numbered: bool = False,
    ) -> None:
        """`envs` counts ids. A trial has up to `episodes`. An actor that `can_reset` does so for a final trial.

        Environments that `are_numbered` may differ, so a trial takes the first ones, whichever begin sooner.
        """
        self.agents = agents
        self.weights: Tensors = {}
        """The learner's, as last loaded."""
        self.played: list[Episode] = []
        """The trial's finished episodes."""
        self.broken = 0
        """The trial's episodes that failed or were abandoned, and so are played again."""
        self._exploring = exploring
        self._greedy = greedy
        self._episodes = episodes
        self._can_reset = can_reset
        self._are_numbered = are_numbered
        self._exists = np.zeros(envs, bool)
        self._turns = np.zeros(envs, int)
        """The episodes of this trial that each environment has begun."""
        self._ages = np.zeros(envs, int)
        self._returns = np.zeros(envs)
        self._last_rewards = np.zeros(envs)
        self._is_lent = np.zeros(envs, bool)
        self._lent_at: dict[int, int] = {}
        """The age at which the candidate got each environment that it has now."""
        self._lent_steps = np.zeros(envs, int)
        """Of each id's episode, the steps that candidates have taken."""
        self._changes = 0
        self._acted_after = np.zeros(envs, int)
        self._began_after = np.zeros(envs, int)
        """How many changes of the environments had come before each id's last action, and before its episode."""
        self._trial: Trial | None = None
        self._share = 0
        self._batch_size = 0

    def act(self, observations: Array, env_ids: Array) -> PolicyOutput:
        """Choose actions. The exploring policy values every row, since a trial's items need initial priorities too."""
        output = self._exploring.act(observations, env_ids)
        if self._changes:
            self._acted_after[env_ids] = self._changes
        if self._trial is None:
            return output
        if self._unstarted > 0:
            self._lend(env_ids, self._trial)
        is_lent = self._is_lent[env_ids]
        lent = int(np.count_nonzero(is_lent))
        if not lent:
            return output
        # Compiled code takes one size of batch, so other rows fill it up.
        batch = np.argsort(~is_lent, kind="stable")[: max(lent, self._batch_size)]
        actions = output.actions.copy()
        actions[batch[:lent]] = self._greedy.act(observations[batch], env_ids[batch]).actions[:lent]
        return self._with_actions(observations, output, actions)

    def as_executed(self, observations: Array, output: PolicyOutput, step: TimeStep) -> PolicyOutput:
        """Return the output with the actions that the environments executed, and with the values of those."""
        return self._with_actions(observations, output, step.actions) if np.count_nonzero(step.intervened) else output

    def observe(self, step: TimeStep) -> list[Episode]:
        """Hear of a step. Returns the episodes of training that it has ended: those that mostly explored."""
        self._exploring.observe(step)
        has_all = len(step.env_ids) == len(self._ages)
        self._ages[slice(None) if has_all else step.env_ids] += 1  # A slice is much faster.
        self._exists[slice(None) if has_all else step.env_ids] = True
        if self._trial:
            self._greedy.observe(step)
            self._returns[step.env_ids] += step.rewards
            self._last_rewards[step.env_ids] = step.rewards
            self._lent_steps[step.env_ids] += self._is_lent[step.env_ids]
        if self.agents == 1 and step.steps < len(step.valid):  # Waiting for a reset is no part of an episode.
            self._ages[step.env_ids[~step.valid]] -= 1
        of_training = self._end_episodes(step.episodes) if step.episodes else []
        if np.count_nonzero(step.abandoned):
            for env_id in step.env_ids[step.abandoned].tolist():
                self._abandon(env_id - env_id % self.agents)
        if self._trial and self._trial.horizon:
            self._score_at(self._trial.horizon)
        return of_training

    def load(self, weights: Tensors) -> None:
        self._exploring.load(weights)
        self.weights = weights

    def compile(self, compiler: Compiler) -> None:
        self._exploring.compile(compiler)
        self._greedy.compile(compiler)
        self._batch_size = self._episodes * self.agents

    def note_change(self) -> None:
        """Hear that the environments are steered. An episode that was reset before that is not fit for a trial."""
        self._changes += 1

    def begin_trial(self, weights: Tensors) -> None:
        self._greedy.load(weights)
        self._greedy.reset()

    def set_share(self, trial: Trial, share: int) -> None:
        self._trial = trial
        self._share = share

    def end_trial(self) -> None:
        for env_id in list(self._lent_at):
            self._take_back(env_id)
        self._trial = None
        self._share = 0
        self._turns[:] = 0
        self.played = []
        self.broken = 0

    def envs_in_the_way(self, env_ids: Array) -> list[int]:
        """Choose among these as many exploring environments as the trial is still waiting for."""
        chosen: list[int] = self._exploring_among(env_ids)[: max(0, self._unstarted)].tolist()
        return chosen

    @property
    def envs_seen(self) -> int:
        """How many environments have stepped so far."""
        return int(np.count_nonzero(self._exists)) // self.agents

    @property
    def _unstarted(self) -> int:
        """The episodes of its share that the candidate has yet to begin."""
        return self._share - len(self.played) - len(self._lent_at)

    def _with_actions(self, observations: Array, output: PolicyOutput, actions: Array) -> PolicyOutput:
        output = output._replace(actions=actions)
        return output._replace(action_values=self._exploring.revalue(observations, output))

    def _exploring_among(self, env_ids: Array) -> Array:
        """Those of these environments that explore, and whose turn it is to play for the trial."""
        first_ids: Array = env_ids[(env_ids % self.agents == 0) & ~self._is_lent[env_ids]]
        if not self._can_reset:  # A client's episode has its id by chance.
            return first_ids
        self._exists[env_ids] = True
        takers = np.flatnonzero(self._exists)[:: self.agents]
        if self._are_numbered:
            takers = takers[: max(1, self._share)]
        is_next = (first_ids <= takers[-1]) & (self._turns[first_ids] == self._turns[takers].min())
        next_ids: Array = first_ids[is_next]
        return next_ids

    def _lend(self, env_ids: Array, trial: Trial) -> None:
        """Give the candidate the episodes that begin now, and those that seem never to end."""
        exploring = self._exploring_among(env_ids)
        is_ready = (self._ages[exploring] == 0) & (self._began_after[exploring] == self._changes)
        if trial.endless_after and not (trial.is_final and self._can_reset):
            is_ready |= self._ages[exploring] >= trial.endless_after
        for env_id in exploring[is_ready][: self._unstarted].tolist():
            self._lent_at[env_id] = int(self._ages[env_id])
            self._turns[env_id] += 1
            self._is_lent[self._ids_of(env_id)] = True
            self._returns[self._ids_of(env_id)] = 0

    def _take_back(self, env_id: int) -> None:
        del self._lent_at[env_id]
        self._is_lent[self._ids_of(env_id)] = False

    def _end_episodes(self, episodes: list[Episode]) -> list[Episode]:
        """Score those that the candidate has played. Returns those that mostly explored."""
        env_ids = np.array([episode.env for episode in episodes])
        has_explored = 2 * self._lent_steps[env_ids] < self._ages[env_ids]
        for episode in episodes if self._lent_at else ():
            if episode.env in self._lent_at:
                # If the candidate took it over midway, only its end is the candidate's.
                played = self._played_so_far(episode.env) if self._lent_at[episode.env] else episode
                last_reward = float(self._last_rewards[self._ids_of(episode.env)].min())
                self.played.append(replace(played, last_reward=last_reward))
                self._take_back(episode.env)
        if self.agents > 1:
            env_ids = env_ids[:, None] + np.arange(self.agents)
        self._ages[env_ids] = 0
        self._began_after[env_ids] = self._acted_after[env_ids]
        self._lent_steps[env_ids] = 0
        return list(compress(episodes, has_explored.tolist()))

    def _abandon(self, env_id: int) -> None:
        if env_id in self._lent_at:
            self.broken += 1
            self._take_back(env_id)
        self._ages[self._ids_of(env_id)] = 0
        self._lent_steps[self._ids_of(env_id)] = 0

    def _score_at(self, horizon: int) -> None:
        """Score the episodes that the candidate has played for so many steps. They go on with exploration."""
        for env_id, age in list(self._lent_at.items()):
            if self._ages[env_id] - age >= horizon:
                self.played.append(self._played_so_far(env_id))
                self._take_back(env_id)

    def _played_so_far(self, env_id: int) -> Episode:
        length = int(self._ages[env_id]) - self._lent_at[env_id]
        return Episode(env_id, float(self._returns[self._ids_of(env_id)].mean()), length, is_whole=False)

    def _ids_of(self, env_id: int) -> slice:
        return slice(env_id, env_id + self.agents)


@dataclass
class TrialClient:
    """Follows the learner's trials: downloads each candidate for `policy`, and reports what that has played.

    It goes by the last poll of `progress`, and downloads on `executor`. `role` is that of the actor's lease.
    """

    run: Run
    role: str
    progress: ProgressClient
    policy: ActorPolicy
    executor: Executor

    def __post_init__(self) -> None:
        self.is_final = False
        """Whether training is over, so that steps are neither stored nor counted."""
        self._trial: Trial | None = None
        self._share = 0
        self._download: Future[Tensors | None] | None = None
        self._has_weights = False
        self._has_reported = False

    @property
    def awaits_candidate(self) -> bool:
        """Whether it has a share of a trial, but not yet the weights to play it with."""
        return bool(self._share) and not self._has_weights

    @property
    def is_playing(self) -> bool:
        """Whether it has the candidate, and episodes of it still to play."""
        return self._has_weights and len(self.policy.played) < self._share

    @property
    def has_news(self) -> bool:
        """Whether its episodes are all played, and the learner has yet to be told."""
        return self._has_weights and not self._has_reported and not self.is_playing

    def refresh(self) -> None:
        """Take up a change of the learner's trial, and load a candidate that has arrived."""
        trial = self.progress.latest.trial
        if trial is not self._trial:
            self._follow(trial)
        if trial and self.awaits_candidate and not self._download:
            self._download = self.executor.submit(self.run.candidate, trial.id)
        if trial and self._download and self._download.done():
            weights = self._download.result()
            self._download = None
            if weights is not None:  # There are none if the server has another trial by now.
                self.policy.begin_trial(weights)
                self._has_weights = True
                self._set_share(trial)

    def heartbeat(self) -> dict[str, Any]:
        """Report to the learner. Each heartbeat tells all, so one that is lost or sent twice does no harm."""
        if not (self._trial and self._has_weights):
            return {}
        self._has_reported = not self.is_playing
        episodes = [vars(episode) for episode in self.policy.played]
        report = {"episodes": episodes, "broken": self.policy.broken, "agents": self.policy.agents}
        return {"trial": {"id": self._trial.id, **report}}

    def _follow(self, trial: Trial | None) -> None:
        before = self._trial
        self._trial = trial
        if trial == before:
            return
        self.is_final = trial is not None and trial.is_final
        self._share = trial.shares.get(self.role, 0) if trial else 0
        if before and before.is_final and not (self.is_final or self.progress.latest.finished):
            raise SettingsChangedError("a learner has taken up training again")  # Our episodes have unstored steps.
        if not (trial and before and trial.id == before.id and self._share):
            self._download = None
            self._has_weights = False
            self.policy.end_trial()
        elif self._has_weights:
            self._set_share(trial)

    def _set_share(self, trial: Trial) -> None:
        self.policy.set_share(trial, self._share)
        self._has_reported = False
