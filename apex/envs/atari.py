"""Atari games through ALE's native vector environment, under the SABER or the classic protocol."""

import csv
import logging
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import ale_py
import numpy as np
from ale_py.vector_env import AtariVectorEnv

from apex.config.sections import AtariSettings
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import Episode, TimeStep
from apex.envs.vector import LockstepEnvs

log = logging.getLogger(__name__)

FRAMES_PER_STEP = 4
_STEPS_PER_MINUTE = 60 * 60 // FRAMES_PER_STEP
_MILESTONES = {5 * _STEPS_PER_MINUTE: "return_5min", 30 * _STEPS_PER_MINUTE: "return_30min"}


@dataclass(frozen=True)
class _Protocol:
    sticky_actions: float
    actions: str
    noops: int
    max_steps: int
    max_idle_steps: float
    """Steps without a reward, after which a game is cut."""


_PROTOCOLS = {
    # Toromanoff et al., 2019, "Is Deep Reinforcement Learning Really Superhuman on Atari?"
    "saber": _Protocol(0.25, "full", 0, 100 * 60 * _STEPS_PER_MINUTE, 5 * _STEPS_PER_MINUTE),
    "classic": _Protocol(0.0, "minimal", 30, 30 * _STEPS_PER_MINUTE, np.inf),
}


class Game:
    """The score of one game in progress."""

    def __init__(self) -> None:
        self.score = 0.0
        self.steps = 0
        self.idle_steps = 0
        self._displayed = 0.0
        self._milestones: dict[str, float] = {}

    def count(self, reward: float) -> float:
        """Count a step, and return its true reward.

        ALE's reward is the change in the score on the screen, which in some games rolls over to 0.
        """
        modulus = 10 ** len(str(int(self._displayed))) if self._displayed > 0 else 0
        self._displayed += reward
        if modulus >= 100_000 and reward < -modulus / 2:
            reward += modulus
        self.score += reward
        self.steps += 1
        self.idle_steps = 0 if reward else self.idle_steps + 1
        if self.steps in _MILESTONES:
            self._milestones[_MILESTONES[self.steps]] = self.score
        return reward

    def milestones(self) -> dict[str, float]:
        """Return the scores after 5 and 30 minutes. A game that ended earlier has its final score there."""
        return {name: self._milestones.get(name, self.score) for name in _MILESTONES.values()}


class AtariEnvs(LockstepEnvs):
    """Games that step on ALE's threads between `send` and `recv`.

    An observation is the last 4 frames, grey, 84 by 84, padded with black at a game's start.
    """

    def __init__(
        self, game: str, settings: AtariSettings, *, seeds: list[int], max_steps: int | None, threads: int, render: bool
    ) -> None:
        super().__init__()
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        protocol = _PROTOCOLS[settings.protocol]
        sticky = protocol.sticky_actions if settings.sticky_actions is None else settings.sticky_actions
        options: dict[str, Any] = {
            "num_threads": threads,
            "repeat_action_probability": sticky,
            "full_action_space": (settings.actions or protocol.actions) == "full",
            "noop_max": protocol.noops,
            "use_fire_reset": settings.fire_reset,
            "frameskip": FRAMES_PER_STEP,
            "reward_clipping": False,
            "max_num_frames_per_episode": 2**31 - 1,  # Games are cut here, where the reason is known.
            "autoreset_mode": "SameStep",
        }
        self._ale = AtariVectorEnv(game, len(seeds), **options)
        # The vector environment cannot render. A twin in colour, with the same seed and actions, plays the same game.
        colour: dict[str, Any] = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
        self._twin = AtariVectorEnv(game, 1, **options | colour) if render else None
        self._name = game
        self._life_loss = settings.life_loss
        self._max_steps = max_steps or protocol.max_steps
        self._max_idle_steps = protocol.max_idle_steps
        self._games = [Game() for _ in seeds]
        self.observations, info = self._ale.reset(seed=np.array(seeds))
        self._lives = info["lives"]
        self._screens: Array = self._twin.reset(seed=seeds[0])[0] if self._twin else np.empty(0)
        actions = len(self._ale.ale.get_action_set())
        self.spaces = EnvironmentSpec(
            self.observations.shape[1:], "uint8", actions, stacked=True, frames_per_step=FRAMES_PER_STEP
        )

    def _begin_step(self, actions: Array) -> None:
        if actions.min() < 0 or actions.max() >= self.spaces.actions:  # ALE would hang for good.
            raise ValueError(f"actions must be from 0 to {self.spaces.actions - 1}, not {actions}")
        self._ale.send(actions)

    def _finish_step(self, actions: Array) -> TimeStep:
        observations, raw_rewards, terminated, truncated, info = self._ale.recv()
        rewards = np.array([game.count(reward) for game, reward in zip(self._games, raw_rewards.tolist(), strict=True)])
        step = TimeStep.of(self.env_ids, actions, rewards, observations)
        is_cut = np.zeros(len(actions), bool)
        for row, game in enumerate(self._games):
            lost_life = self._life_loss and bool(info["lives"][row] < self._lives[row])
            if terminated[row] or truncated[row]:
                step.end(row, info["final_obs"][row], terminated=bool(terminated[row]))
                step.episodes.append(self._end_game(row))
            elif row in self._cuts or game.steps >= self._max_steps or game.idle_steps >= self._max_idle_steps:
                is_cut[row] = True
                step.end(row, observations[row], terminated=lost_life)
                step.episodes.append(self._end_game(row))
            elif lost_life:
                step.end(row, observations[row], terminated=True)
        if is_cut.any():
            step.observations, info = self._ale.reset(options={"reset_mask": is_cut})
        if self._twin:
            self._screens = self._twin.step(actions[:1])[0]
            if is_cut[0]:
                self._screens = self._twin.reset()[0]
        self._lives = info["lives"]
        return step

    def restart(self, seeds: list[int] | None = None) -> None:
        """Only take the cuts back. An emulator stands still between steps, and an evaluation has one for each seed."""
        assert seeds is None
        self._cuts.clear()

    def render(self) -> Array:
        screen: Array = self._screens[0, -1]
        return screen

    def close(self) -> None:
        self.recv()  # ALE's threads may still be stepping.
        self._ale.close()
        if self._twin:
            self._twin.close()

    def _end_game(self, index: int) -> Episode:
        game = self._games[index]
        self._games[index] = Game()
        if game.steps >= _PROTOCOLS["saber"].max_steps:
            log.warning("a game of %s was cut at 100 hours, with a score of %.0f", self._name, game.score)
        extras = {"frames": game.steps * FRAMES_PER_STEP, **game.milestones(), **score_shares(self._name, game.score)}
        return Episode(index, game.score, game.steps, extras)


def score_shares(game: str, score: float) -> dict[str, float]:
    """Express a score as shares of published ones: 0 is random play, and 1 the human score or the world record.

    In atari_scores.csv, the random and human scores are as DeepMind's DQN Zoo lists them. The world records are those
    of the SABER paper, as DreamerV2 lists them. A game without a figure has no share.
    """
    row = _references().get(game, {})
    return {
        name: round((score - float(row["random"])) / (float(row[column]) - float(row["random"])), 6)
        for name, column in (("human_share", "human"), ("record_share", "world_record"))
        if row.get(column)
    }


@cache
def _references() -> dict[str, dict[str, str]]:
    lines = (resources.files("apex.envs") / "atari_scores.csv").read_text().splitlines()
    return {row["game"]: row for row in csv.DictReader(lines)}
