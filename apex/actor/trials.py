"""The actor's side of evaluations: fetches the learner's candidate, and reports the episodes that it has played."""

from concurrent.futures import Executor, Future
from typing import Any

from apex.actor.env_groups import EnvGroups
from apex.core.arrays import Tensors
from apex.run.evaluation import Trial
from apex.run.state import ProgressClient, Run, SettingsChangedError


class TrialClient:
    """It goes by the last poll of `progress`, and downloads on `executor`. `member` is the actor's name."""

    def __init__(self, run: Run, member: str, progress: ProgressClient, groups: EnvGroups, executor: Executor) -> None:
        self._run = run
        self._member = member
        self._progress = progress
        self._groups = groups
        self._executor = executor
        self._trial: Trial | None = None
        self._download: Future[Tensors | None] | None = None
        self._has_weights = False
        self._has_reported = False

    @property
    def is_final(self) -> bool:
        """Whether training is over, so that steps are neither stored nor counted."""
        return self._trial is not None and self._trial.is_final

    @property
    def is_playing(self) -> bool:
        """Whether it has the candidate, and episodes of it still to play."""
        return self._has_weights and self._played < self._share

    @property
    def has_news(self) -> bool:
        """Whether its episodes are all played, and the learner has yet to be told."""
        return self._has_weights and not self._has_reported and self._played >= self._share

    def refresh(self) -> None:
        """Take up a change of the learner's trial, and load a candidate that has arrived."""
        trial = self._progress.latest.trial
        if trial is not self._trial:
            self._follow(trial)
        if trial and self._share and not (self._has_weights or self._download):
            self._download = self._executor.submit(self._run.candidate, trial.id)
        if self._download and self._download.done():
            self._load(self._download.result())

    def note(self) -> dict[str, Any]:
        """For the learner. Each note tells all, so one that is lost or sent twice does no harm."""
        if not (self._trial and self._has_weights):
            return {}
        policies = [group.policy for group in self._groups.each]
        episodes = [vars(episode) for each in policies for episode in each.played]
        self._has_reported = len(episodes) >= self._share
        return {"trial": {"id": self._trial.id, "episodes": episodes, "broken": sum(each.broken for each in policies)}}

    @property
    def _share(self) -> int:
        return self._trial.shares.get(self._member, 0) if self._trial else 0

    @property
    def _played(self) -> int:
        return sum(len(group.policy.played) for group in self._groups.each)

    def _follow(self, trial: Trial | None) -> None:
        before, self._trial = self._trial, trial
        if trial == before:
            return
        if before and before.is_final and not (self.is_final or self._progress.latest.finished):
            raise SettingsChangedError("a learner has taken up training again")  # Our episodes have unstored steps.
        if not (trial and before and trial.id == before.id and self._share):
            self._download, self._has_weights, self._has_reported = None, False, False
            for group in self._groups.idle():
                group.policy.end_trial()
        if self._has_weights:
            self._divide()

    def _load(self, weights: Tensors | None) -> None:
        """There are none if the server has another trial by now."""
        self._download = None
        if weights is not None:
            for group in self._groups.idle():
                group.policy.begin_trial(weights)
            self._has_weights = True
            self._divide()

    def _divide(self) -> None:
        assert self._trial
        groups = self._groups.idle()
        for index, group in enumerate(groups):
            group.policy.set_share(self._trial, len(range(index, self._share, len(groups))))
        self._has_reported = False
