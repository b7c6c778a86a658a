"""A checkpoint's policy outside a run, as an object."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from apex.agents.devices import choose_device
from apex.agents.export import NEXT_STATE, REWARD, STATE, ExportedPolicy
from apex.agents.registry import make_agent
from apex.config.settings import Settings
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.envs.batches import column, converter_to, env_actions, first_part, observe_batch, to_numpy
from apex.envs.convert import observe, reward_of
from apex.envs.isolation import import_user_code
from apex.envs.make import LIFE_LOST, hidden_differences, make_as_trained
from apex.envs.registry import EnvSource, named
from apex.errors import UsageError
from apex.run.checkpoints import load_checkpoint


@dataclass(frozen=True)
class LoadedPolicy:
    """A checkpoint's network, and what it was trained on."""

    module: ExportedPolicy
    spaces: EnvironmentSpec
    settings: Settings

    @property
    def hidden_differences(self) -> str:
        """Why it would play the plain environment wrongly, without any error. Empty if it would not."""
        return hidden_differences(self.settings.env, self.spaces, sees_rewards=REWARD in self.module.memory)


class TrainedPolicy:
    """Plays greedily. It keeps frame stacks and memory itself: call `reset` when an episode begins."""

    def __init__(self, loaded: LoadedPolicy, device: torch.device, *, as_trained: bool) -> None:
        self._module = loaded.module
        self._spaces = loaded.spaces
        self._settings = loaded.settings
        self._device = device
        self._differences = "" if as_trained else loaded.hidden_differences
        self.reset()

    def make_env(self, env: EnvSource | None = None, /, **kwargs: Any) -> Any:
        """Build the environment as it was trained, with the run's arguments, wrappers and time limit.

        `env` is an id, class or function to use in place of the run's id. `kwargs` go on top of `env.kwargs`.
        """
        with named(env) as full_id:
            module, _, env_id = (full_id or self._settings.env.id).rpartition(":")
            if module and full_id:  # Never because a checkpoint says so.
                import_user_code([module])
            trained = self._settings.env
            arguments = trained.kwargs if env_id == trained.id else {}
            wanted = replace(trained, id=env_id, kwargs=arguments | kwargs, native=trained.native and env is None)
            built = make_as_trained(wanted, self._settings.atari, self._spaces)
        self._differences = ""
        return built

    def reset(self, where: ArrayLike | None = None) -> None:
        """Forget the frames and the memory of the last episode. In a batch, `where` has a flag for each row."""
        if where is None:
            self._previous = self._spaces.empty(0)
            self._begins = np.ones(0, bool)
        elif len(self._begins):
            self._begins |= column(where, len(self._begins), "where").astype(bool)

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, *, reward: float | None = None) -> Any:
        """Choose an action of the environment's action space, for what it returned after its wrappers.

        `info` is needed if it holds the action mask, and the last step's `reward` by a policy with memory.
        """
        if self._settings.atari.life_loss and info and info.get(LIFE_LOST):
            self.reset()
        with self._observing(rows=1):
            seen = observe(self._spaces, observation, info or {}, None if self._begins[0] else self._previous[0])
        return self._spaces.for_env(self._choose(seen[None].copy(), None if reward is None else [reward])[0].tolist())

    def act_batch(self, observations: Any, info: Mapping[str, Any] | None = None, *, rewards: Any = None) -> Any:
        """Like `act`, with all of it in batches, as a Gymnasium `VectorEnv` gives and takes them."""
        rows = len(first_part(observations))
        if self._settings.atari.life_loss and info and LIFE_LOST in info and len(self._begins):
            self.reset(info[LIFE_LOST])
        with self._observing(rows=rows):
            is_last = np.zeros(rows, bool)
            seen = observe_batch(
                self._spaces, observations, info or {}, self._previous, begins=self._begins, is_last=is_last
            )
        return env_actions(self._spaces, self._choose(seen, rewards), converter_to(observations))

    @contextmanager
    def _observing(self, *, rows: int) -> Iterator[None]:
        """Get ready for so many observations, and explain why they may not fit."""
        if self._differences:
            raise UsageError(
                f"this policy was trained {self._differences}, and would play the plain environment wrongly. Get the "
                "environment from policy.make_env(), or if yours is the same, pass as_trained=True to load_policy"
            )
        if rows != len(self._begins):
            if len(self._begins) and (self._module.memory or any(part.stacked for part in self._spaces.leaves)):
                raise UsageError(f"this policy remembers {len(self._begins)} episodes, not {rows}: call reset() first")
            self._previous = self._spaces.empty(rows)
            self._begins = np.ones(rows, bool)
            shapes = self._module.memory
            self._memory = {name: torch.zeros(rows, *shape, device=self._device) for name, shape in shapes.items()}
        try:
            yield
        except ValueError as error:
            names = [entry["name"] for entry in self._settings.env.wrappers]
            if not names:
                raise
            raise ValueError(f"{error}. It was trained under {', '.join(names)}: see policy.make_env()") from None

    @torch.inference_mode()
    def _choose(self, seen: Array, rewards: Any) -> Array:
        if REWARD in self._memory and not self._begins.all():
            if rewards is None:
                raise UsageError(
                    "this policy sees the last reward: pass act(..., reward=...), or call reset() if an episode has "
                    "begun. To play where there are no rewards, train with r2d2.sees_reward = false"
                )
            checked = list(map(reward_of, column(rewards, len(seen), "rewards")))
            self._memory[REWARD] = torch.tensor(checked, device=self._device)
        for memory in self._memory.values():
            memory[torch.from_numpy(self._begins).to(self._device)] = 0
        parts = [torch.from_numpy(part.of(seen).copy()).to(self._device) for part in self._spaces.leaves]
        outputs = dict(zip(self._module.outputs, self._module(*parts, *self._memory.values()), strict=True))
        self._previous = seen
        self._begins[:] = False
        if NEXT_STATE in outputs:
            self._memory[STATE] = outputs[NEXT_STATE]
        return to_numpy(outputs["action"])


def load_policy(
    path: str | os.PathLike[str], *, checkpoint: str | int | None = None, device: str = "cpu", as_trained: bool = False
) -> TrainedPolicy:
    """Load a policy from a checkpoint's file, or from a run's folder, where `checkpoint` is "last", "best" or a step.

    The default is `best`, or `last` in a run without evaluations. It needs no environment and no server, but an encoder
    or agent of your own must be registered first. `as_trained` says that your own environment has the run's wrappers
    or Atari settings, as the one from `make_env` does.
    """
    torch_device = choose_device(device)
    name = None if checkpoint is None else str(checkpoint)
    return TrainedPolicy(load_exported(Path(path), name, torch_device), torch_device, as_trained=as_trained)


def load_exported(path: Path, name: str | None, device: torch.device) -> LoadedPolicy:
    """Build the policy of the checkpoint at `path`, or of the one that has this `name` in a run's folder."""
    checkpoint = load_checkpoint(path, name)
    settings = Settings.from_sections(checkpoint.manifest.settings)
    spaces = EnvironmentSpec.from_dict(checkpoint.manifest.spaces)
    agent = make_agent(settings, spaces, device)
    with torch.random.fork_rng(devices=[]):  # Building draws first weights, which must not disturb the caller's draws.
        module = agent.make_exported_policy(checkpoint.policy)
    return LoadedPolicy(module, spaces, settings)
