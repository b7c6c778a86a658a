"""Plays the learner's candidates in an actor's own environments, between the episodes that explore."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from apex.agents.policy import Policy
from apex.core.arrays import Array, Tensors
from apex.core.steps import Episode, PolicyOutput, TimeStep
from apex.jit import Compiler
from apex.run.evaluation import Trial


class ActorPolicy:
    """An exploring policy that lends environments to a greedy one, for whole episodes.

    An episode is chosen for a trial when it begins, and counts however long it takes. Taking the first ones to end
    would favour short episodes. An environment has `agents` slots in a row, and is known by the first.
    """

    def __init__(
        self, exploring: Policy, greedy: Policy, *, slots: int, agents: int, episodes: int, can_reset: bool
    ) -> None:
        """A trial has up to `episodes`. An actor that `can_reset` its environments does so for a final one."""
        self.exploring = exploring
        self.played: list[Episode] = []
        """The trial's finished episodes."""
        self.broken = 0
        """The trial's episodes that failed or were abandoned, and so are played again."""
        self._greedy = greedy
        self._agents = agents
        self._episodes = episodes
        self._can_reset = can_reset
        self._all_slots = np.arange(slots)
        self._ages = np.zeros(slots, int)
        self._returns = np.zeros(slots)
        self._is_lent = np.zeros(slots, bool)
        self._lent_at: dict[int, int] = {}
        """The age at which the candidate got each environment that it has now."""
        self._lent_steps = np.zeros(slots, int)
        """Of each slot's episode, the steps that candidates have taken."""
        self._greedy_actions: dict[int, Array] = {}
        self._trial: Trial | None = None
        self._share = 0
        self._batch_size = 0

    @property
    def unstarted(self) -> int:
        """The episodes of its share that the candidate has yet to begin."""
        return self._share - len(self.played) - len(self._lent_at)

    def compile(self, compiler: Compiler) -> None:
        self.exploring.compile(compiler)
        self._greedy.compile(compiler)
        self._batch_size = self._episodes * self._agents

    def begin_trial(self, weights: Tensors) -> None:
        self._greedy.load(weights)
        self._greedy.reset()

    def set_share(self, trial: Trial, share: int) -> None:
        self._trial, self._share = trial, share

    def end_trial(self) -> None:
        self._take_back(list(self._lent_at))
        self._trial, self._share, self.played, self.broken = None, 0, [], 0

    def envs_in_the_way(self) -> list[int]:
        """As many exploring environments as the trial is waiting for, by their numbers."""
        exploring = np.flatnonzero(~self._is_lent[:: self._agents])
        return [int(env) for env in exploring[: max(0, self.unstarted)]]

    def act(self, observations: Array, slots: Array | None = None) -> PolicyOutput:
        """The exploring policy values every row, since the items of a trial need first priorities too."""
        decision = self.exploring.act(observations, slots)
        if self._trial is None:
            return decision
        slots = self._all_slots if slots is None else slots
        if self.unstarted > 0:
            self._lend(slots, self._trial)
        is_lent = self._is_lent[slots]
        if not (lent := np.count_nonzero(is_lent)):
            return decision
        # Compiled code takes one size of batch, so other rows fill it up.
        batch = np.argsort(~is_lent, kind="stable")[: max(lent, self._batch_size)]
        rows, actions = batch[:lent], decision.actions.copy()
        actions[rows] = chosen = self._greedy.act(observations[batch], slots[batch]).actions[:lent]
        self._greedy_actions.update(zip(slots[rows].tolist(), chosen, strict=True))
        return with_actions(decision, actions, observations, self.exploring)

    def observe(self, outcome: TimeStep) -> TimeStep:
        """Returns the outcome with only the episodes of training: those that were mostly played with exploration."""
        self.exploring.observe(self._as_told_to_exploring(outcome))
        stepped = slice(None) if outcome.slots is None else list(outcome.slots)
        self._ages[stepped] += 1
        if self._trial:
            self._greedy.observe(outcome)
            self._returns[stepped] += outcome.rewards
            self._lent_steps[stepped] += self._is_lent[stepped]
        if outcome.episodes or outcome.failures or outcome.cut_slots:
            outcome = self._close_episodes(outcome)
        if self._trial and self._trial.horizon:
            self._score_at(self._trial.horizon)
        return outcome

    def _lend(self, slots: Array, trial: Trial) -> None:
        envs = slots[(slots % self._agents == 0) & ~self._is_lent[slots]]
        is_ready = self._ages[envs] == 0
        if trial.endless_after and not (trial.is_final and self._can_reset):
            is_ready |= self._ages[envs] >= trial.endless_after
        for env in envs[is_ready][: self.unstarted].tolist():
            self._lent_at[env] = int(self._ages[env])
            self._is_lent[self._slots_of(env)] = True
            self._returns[self._slots_of(env)] = 0

    def _take_back(self, envs: Iterable[int]) -> None:
        for env in envs:
            del self._lent_at[env]
            self._is_lent[self._slots_of(env)] = False

    def _as_told_to_exploring(self, outcome: TimeStep) -> TimeStep:
        """A policy with memory must hear which actions were taken in place of its own."""
        if not self._greedy_actions:
            return outcome
        slots = enumerate(outcome.row_slots)
        taken = {row: self._greedy_actions.pop(slot) for row, slot in slots if slot in self._greedy_actions}
        for slot in outcome.cut_slots:
            self._greedy_actions.pop(slot, None)
        return replace(outcome, interventions=taken | outcome.interventions)

    def _close_episodes(self, outcome: TimeStep) -> TimeStep:
        slots, of_training = outcome.row_slots, []
        for episode in outcome.episodes:
            env = slots[episode.env]
            if 2 * self._lent_steps[env] < self._ages[env]:
                of_training.append(episode)
            if self._lent_at.get(env) == 0:
                self.played.append(episode)
                self._take_back([env])
            elif env in self._lent_at:  # The candidate took it over midway, so only its end is the candidate's.
                self._score_so_far(env)
            self._begin_episode(env)
        for slot in (*(slots[row] for row in outcome.failures), *outcome.cut_slots):
            env = slot - slot % self._agents
            if env in self._lent_at:
                self.broken += 1
                self._take_back([env])
            self._begin_episode(env)
        return outcome if len(of_training) == len(outcome.episodes) else replace(outcome, episodes=of_training)

    def _begin_episode(self, env: int) -> None:
        self._ages[self._slots_of(env)] = 0
        self._lent_steps[self._slots_of(env)] = 0

    def _score_at(self, horizon: int) -> None:
        """The environment is not reset. Its episode goes on with exploration."""
        for env, age in list(self._lent_at.items()):
            if self._ages[env] - age >= horizon:
                self._score_so_far(env)

    def _score_so_far(self, env: int) -> None:
        length = int(self._ages[env]) - self._lent_at[env]
        self.played.append(Episode(env, float(self._returns[self._slots_of(env)].mean()), length, is_whole=False))
        self._take_back([env])

    def _slots_of(self, env: int) -> slice:
        return slice(env, env + self._agents)


def with_actions(decision: PolicyOutput, actions: Array, observations: Array, policy: Policy) -> PolicyOutput:
    """One of this policy's decisions with other actions, and their values."""
    decision = decision._replace(actions=actions)
    return decision._replace(action_values=policy.revalue(observations, decision))
