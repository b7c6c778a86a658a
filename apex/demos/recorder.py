"""Writes play to a .npz file of steps, which `--demos` and `apex replay import` take."""

import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from apex.core.arrays import Array
from apex.core.files import absolute
from apex.core.spaces import MASK, EnvironmentSpec
from apex.demos.journal import Journal
from apex.envs.describing import describe
from apex.envs.observer import executed_action, observe, reward_of
from apex.envs.wrappers import MaskFromMethod
from apex.errors import UsageError


class PlayedStep(NamedTuple):
    """As agents see observations and number actions."""

    observation: Array
    action: Any
    reward: float
    next_observation: Array
    terminated: bool


class StepsFile:
    """A new recording, which has each episode on disk once it has ended. It never replaces a file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute(Path(path).expanduser())
        if self.path.suffix != ".npz":
            raise UsageError(f"cannot record to {path}: name a new .npz file")
        self._journal = Journal(self.path)
        weakref.finalize(self, _close_if_owner, self._journal, os.getpid())

    @property
    def is_closed(self) -> bool:
        return self._journal.is_closed

    def add_step(self, step: PlayedStep, spaces: EnvironmentSpec) -> None:
        self._journal.add(_row(step, spaces))

    def end_episode(self) -> None:
        self._journal.end_episode()

    def add_episode(self, steps: list[PlayedStep], spaces: EnvironmentSpec) -> None:
        for step in steps:
            self.add_step(step, spaces)
        self.end_episode()

    def close(self) -> None:
        self._journal.close()


def _close_if_owner(journal: Journal, owner: int) -> None:
    """For a recording that nobody has closed. A forked child leaves it to its parent."""
    if os.getpid() == owner:
        journal.close()


def _row(step: PlayedStep, spaces: EnvironmentSpec) -> dict[str, Any]:
    """The step's value in each of the file's arrays."""
    row: dict[str, Any] = {"reward": float(step.reward), "terminated": bool(step.terminated), "truncated": False}
    action = spaces.for_env(step.action)
    row |= {part.name: part.of(action) for part in spaces.action_parts} or {"action": action}
    for prefix, observation in (("", step.observation), ("next_", step.next_observation)):
        for path, part in spaces.inputs.items():
            value = np.asarray(part.of(observation))
            row[f"{prefix}obs/{path}".rstrip("/")] = value[-1] if part.stacked else value
        if spaces.mask:
            row[f"{prefix}{'' if spaces.mask == 'info' else 'obs/'}{MASK}"] = observation[MASK]
    return row


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records whatever plays `env` into a new .npz file. Each episode is on disk as soon as it has ended.

    NumPy can read the file after `close`, after a `with` block, or once the process has ended.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], path: str | os.PathLike[str]) -> None:
        super().__init__(MaskFromMethod.if_needed(env))
        self._file = StepsFile(path)
        self._spaces: EnvironmentSpec | None = None

    def reset(self, **arguments: Any) -> Any:
        self._check_open()
        self._file.end_episode()
        raw, info = self.env.reset(**arguments)
        given = self.observation_space, self.action_space
        self._spaces = self._spaces or describe("the environment", *given, frame_stack=1, masks=True, info=info)
        self._seen = observe(self._spaces, raw, info, None).copy()
        return raw, info

    def step(self, action: Any) -> Any:
        self._check_open()
        if (spaces := self._spaces) is None:
            raise UsageError("call reset before step")
        taken = spaces.flattened(action).copy()  # The environment may overwrite it.
        raw, reward, terminated, truncated, info = returned = self.env.step(action)
        executed = executed_action(spaces, info, self._seen)
        before = self._seen
        self._seen = observe(spaces, raw, info, None, is_last=terminated or truncated).copy()
        action = (taken if executed is None else executed).tolist()
        self._file.add_step(PlayedStep(before, action, reward_of(reward), self._seen, terminated), spaces)
        if terminated or truncated:
            self._file.end_episode()
        return returned

    def close(self) -> None:
        try:
            self._file.close()
        finally:
            super().close()

    def _check_open(self) -> None:
        if self._file.is_closed:
            raise UsageError(f"the recording {self._file.path} is finished: make a new Recorder, with another path")
