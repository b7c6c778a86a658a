"""A checkpoint's policy outside a run, as an object."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from apex.agents.deployed import NEXT_STATE, REWARD, STATE, Deployed
from apex.agents.devices import choose_device
from apex.config.settings import Settings
from apex.envs.observer import observe, reward_of
from apex.experience.spaces import Spaces
from apex.replay.fields import Array
from apex.run.checkpoints import load_checkpoint
from apex.run.tensors import WEIGHTS_PREFIX, with_prefix


class TrainedPolicy:
    """Plays one environment greedily. It keeps frame stacks and memory itself: call `reset` when an episode begins."""

    def __init__(self, module: Deployed[Any], spaces: Spaces, device: torch.device) -> None:
        self._module = module
        self._spaces = spaces
        self._device = device
        self.reset()

    def reset(self) -> None:
        self._previous: Array | None = None
        self._memory = {
            name: torch.zeros(1, *shape, device=self._device) for name, shape in self._module.memory.items()
        }

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, *, reward: float | None = None) -> Any:
        """Take what the environment returned, after its wrappers. The action is one of its action space.

        `info` is needed if it holds the action mask, and the last step's `reward` by a policy with memory.
        """
        seen = observe(self._spaces, observation, info or {}, self._previous).copy()
        if REWARD in self._memory and self._previous is not None:
            self._memory[REWARD] = torch.tensor([_checked(reward)], device=self._device)
        parts = [torch.from_numpy(part.of(seen)[None].copy()).to(self._device) for part in self._spaces.leaves]
        with torch.inference_mode():
            outputs = dict(zip(self._module.outputs, self._module(*parts, *self._memory.values()), strict=True))
        self._previous = seen
        if NEXT_STATE in outputs:
            self._memory[STATE] = outputs[NEXT_STATE]
        return self._spaces.for_env(outputs["action"][0].tolist())


def _checked(reward: float | None) -> float:
    if reward is None:
        warnings.warn("this policy sees the last reward, and takes it for 0: pass act(..., reward=...)", stacklevel=3)
        return 0.0
    return reward_of(reward)


def load_policy(
    path: str | os.PathLike[str], *, checkpoint: str | int | None = None, device: str = "cpu"
) -> TrainedPolicy:
    """`path` is a run's folder, with `checkpoint` "last", "best" or a step; or a checkpoint's file.

    It needs no environment and no server. An encoder or agent of your own must be registered first.
    """
    place = choose_device(device)
    return TrainedPolicy(*load_deployed(Path(path), None if checkpoint is None else str(checkpoint), place), place)


def load_deployed(path: Path, name: str | None, device: torch.device) -> tuple[Deployed[Any], Spaces]:
    checkpoint = load_checkpoint(path, name)
    settings = Settings.from_sections(checkpoint.manifest.settings)
    spaces = Spaces.from_dict(checkpoint.manifest.spaces)
    agent = settings.make_agent(spaces, device)
    with torch.random.fork_rng(devices=[]):  # Building draws first weights, which must not disturb the caller's draws.
        return agent.make_deployed(with_prefix(checkpoint.tensors, WEIGHTS_PREFIX)), spaces
