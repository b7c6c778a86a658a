"""What a learner and its actors tell each other about evaluations."""

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Trial:
    """The learner's request that actors play a candidate's weights greedily, for a number of episodes."""

    id: str
    shares: dict[str, int]
    """The episodes that each actor is to play, by the name of its lease."""
    horizon: int | None
    """The steps after which an episode is scored as it stands."""
    endless_after: int | None
    """An episode of this many steps may never end, so the candidate takes it over where it stands."""
    is_final: bool
    """Training is over. Actors step only for this trial, and store nothing."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes | None) -> "Trial | None":
        return cls(**json.loads(text)) if text else None


@dataclass(frozen=True)
class Score:
    """The result of one trial."""

    metric: str
    mean: float
    ci_low: float
    ci_high: float
    """The ends of Student's 95% interval of the metric's mean."""
    mean_return: float
    intervention_share: float
    """Of the steps, those at which something else took over from the policy."""
    episodes: int
    horizon: int | None
    """The steps at which episodes were cut, if any was."""
    env_steps: int
    learner_steps: int
    """The run's counts when the weights were set aside."""
    previous_mean: float | None
    """The mean of the trial before, if it was of the same weights."""
    steered: int = 0
    """How many commands the environments had been given. Scores with different counts are of different tasks."""
    failure_reward: float | None = None
    """If steps cost and every end had a penalty on top, the mildest. A trial without an end keeps the last one's."""
    value_of_going_on: float | None = None
    """If most episodes reached the horizon, the discounted return of playing on for ever at their mean reward."""

    def confirms(self, goal: float) -> bool:
        """Whether two trials in a row have reached the goal. One alone may have been lucky."""
        return self.previous_mean is not None and min(self.mean, self.previous_mean) >= goal

    def beats(self, other: "Score") -> bool:
        """Whether its policy is the better one. Of two that tie, neither beats the other."""
        if self._outlasts(other) or other._outlasts(self):
            return self._outlasts(other)
        return self._rank > other._rank

    def _outlasts(self, other: "Score") -> bool:
        """Whether it goes on where the other fails. Where each step costs, failing early may have the higher return."""
        if self.value_of_going_on is None or other.value_of_going_on is not None or other.failure_reward is None:
            return False
        return other.failure_reward < self.value_of_going_on < 0

    @property
    def _rank(self) -> tuple[float, float, float]:
        """Of two equal means, the one that needs less help wins, and then the higher return."""
        return self.mean, -self.intervention_share, self.mean_return


def scores_state(newest: Score | None, best: Score | None) -> dict[str, str]:
    """The fields of a run's state that hold its scores."""
    scores = {"score": newest, "best": best}
    return {name: json.dumps(asdict(score)) if score else "" for name, score in scores.items()}


def score_from_json(text: bytes | None) -> Score | None:
    return Score(**json.loads(text)) if text else None
