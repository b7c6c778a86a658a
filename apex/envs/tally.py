"""What is counted of one episode, wherever it is played."""

from collections.abc import Mapping
from typing import Any

from apex.core.steps import INTERVENTION_SHARE, Episode
from apex.envs.convert import numbers_in
from apex.envs.settings import EnvSettings

SUCCESS = "is_success"


class EpisodeStatistics:
    def __init__(self, settings: EnvSettings) -> None:
        self.score = 0.0
        self.length = 0
        self._settings = settings
        self._sums: dict[str, float] = {}
        self._interventions = 0

    def add(self, reward: float, info: Mapping[str, Any], *, is_intervention: bool = False) -> None:
        self.score += reward
        self.length += 1
        self._interventions += is_intervention
        if self._settings.info_sum:
            for path, value in numbers_in(info, self._settings.info_sum).items():
                self._sums[path] = self._sums.get(path, 0) + value

    def episode(self, env: int, last_info: Mapping[str, Any]) -> Episode:
        values = numbers_in(last_info, [*self._settings.info_last, *[SUCCESS] * (SUCCESS in last_info)]) | self._sums
        extras = {f"info_{path}": value for path, value in values.items()}
        if self._interventions:
            extras[INTERVENTION_SHARE] = self._interventions / self.length
        return Episode(env, self.score, self.length, extras)
