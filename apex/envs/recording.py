"""Writes play to a .npz file of steps, which `--demos` and `apex replay import` take."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from apex.envs.describing import describe
from apex.envs.observer import executed_action, observe, reward_of
from apex.envs.wrappers import MaskFromMethod
from apex.errors import UsageError
from apex.experience.spaces import MASK, Spaces
from apex.files import absolute, replacing, writing
from apex.replay.fields import Array


class PlayedStep(NamedTuple):
    """As agents see observations and number actions."""

    observation: Array
    action: Any
    reward: float
    next_observation: Array
    terminated: bool


class StepsFile:
    """It holds the steps in memory until it is closed. Play may be hard to repeat, so it replaces no file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = absolute(Path(path).expanduser())
        self._columns: dict[str, list[Any]] = defaultdict(list)
        if self._path.suffix != ".npz" or self._path.exists():
            raise UsageError(f"cannot record to {path}: name a .npz file that does not exist yet")
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()  # So that a folder which cannot be written to shows before the play.
            self._path.unlink()

    def add_episode(self, steps: list[PlayedStep], spaces: Spaces) -> None:
        for number, step in enumerate(steps, 1):
            row: dict[str, Any] = {"reward": step.reward, "terminated": step.terminated}
            row["truncated"] = number == len(steps) and not step.terminated
            action = spaces.for_env(step.action)
            row |= {part.name: part.of(action) for part in spaces.action_parts} or {"action": action}
            for prefix, observation in (("", step.observation), ("next_", step.next_observation)):
                for path, part in spaces.inputs.items():
                    value = np.asarray(part.of(observation))
                    row[f"{prefix}obs/{path}".rstrip("/")] = value[-1] if part.stacked else value
                if spaces.mask:
                    row[f"{prefix}{'' if spaces.mask == 'info' else 'obs/'}{MASK}"] = observation[MASK]
            for name, value in row.items():
                self._columns[name].append(np.array(value))

    def close(self) -> None:
        if self._columns:
            with replacing(self._path) as file:
                np.savez_compressed(file, **{name: np.array(rows) for name, rows in self._columns.items()})  # type: ignore[arg-type]
            self._columns.clear()


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records whatever plays `env`, and writes it to `path` on `close`, or at the end of a `with` block."""

    def __init__(self, env: gymnasium.Env[Any, Any], path: str | os.PathLike[str]) -> None:
        super().__init__(MaskFromMethod.if_needed(env))
        self._file = StepsFile(path)
        self._steps: list[PlayedStep] = []
        self._spaces: Spaces | None = None

    def reset(self, **arguments: Any) -> Any:
        self._end_episode()
        raw, info = self.env.reset(**arguments)
        given = self.observation_space, self.action_space
        self._spaces = self._spaces or describe("the environment", *given, frame_stack=1, masks=True, info=info)
        self._seen = observe(self._spaces, raw, info, None).copy()
        return raw, info

    def step(self, action: Any) -> Any:
        if (spaces := self._spaces) is None:
            raise UsageError("call reset before step")
        taken = spaces.flattened(action).copy()  # The environment may overwrite it.
        raw, reward, terminated, truncated, info = returned = self.env.step(action)
        executed = executed_action(spaces, info, self._seen)
        seen = observe(spaces, raw, info, None, is_last=terminated or truncated).copy()
        action = (taken if executed is None else executed).tolist()
        self._steps.append(PlayedStep(self._seen, action, reward_of(reward), seen, bool(terminated)))
        self._seen = seen
        if terminated or truncated:
            self._end_episode()
        return returned

    def close(self) -> None:
        self._end_episode()
        self._file.close()
        super().close()

    def _end_episode(self) -> None:
        if self._spaces:
            self._file.add_episode(self._steps, self._spaces)
        self._steps = []
