"""Acting. An agent gives one function of tensors, and `Policy` does all else for actors and evaluations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.exploration import ActingNoise, Exploration
from apex.agents.networks.encoders import Observations
from apex.agents.networks.heads import DiscreteActions
from apex.agents.networks.statistics import ReturnScale
from apex.agents.networks.weights import load_weights, to_tensors
from apex.core.arrays import Array, Tensors
from apex.core.spaces import MASK, EnvironmentSpec
from apex.core.steps import NO_ACTION, Memory, PolicyOutput, TimeStep
from apex.jit import Compiler, TensorFunction
from apex.replay.blocks import nest


class RecurrentInputs(NamedTuple):
    """What a recurrent network gets besides the observations. All are zeros at an episode's start."""

    states: Tensor
    last_actions: Tensor
    """One-hot."""
    last_rewards: Tensor
    """After clipping and scaling."""


class PolicyTensors(NamedTuple):
    """What a `PolicyFn` returns, with a row per observation: either `actions`, or `q_values` to choose them by."""

    actions: Tensor | None = None
    state_values: Tensor | None = None
    action_values: Tensor | None = None
    """The values of `actions`, if they differ from the states'."""
    q_values: Tensor | None = None
    """[batch, actions], without the mask applied."""
    next_states: Tensor | None = None


@dataclass(frozen=True)
class Recurrence:
    """What a recurrent policy carries from one step to the next."""

    state_size: int
    sees_reward: bool
    shape_rewards: Callable[[Any], Any]


@dataclass(frozen=True)
class PolicyFn:
    """An agent's way to act, which actors, evaluations and the ONNX export all use."""

    call: Callable[[Any, Observations, RecurrentInputs | None, Tensor | None], PolicyTensors]
    """Takes the network, observations, recurrent inputs and `Exploration.inputs`, which are None for its best play."""
    has_values: bool = True
    """Whether it gives the values that initial priorities are made from."""
    has_q_values: bool = False
    """Whether it gives `q_values` in place of `actions`."""
    action_values: Callable[[Any, Observations, Tensor], Tensor] | None = None
    """Values actions that it did not choose itself, if it has a critic for that."""
    recurrence: Recurrence | None = None
    check: Callable[[Array, Array | None, Array], Array] | None = None
    """For code that may be a user's. Takes actions, state values and observations, and returns the actions to take."""


class Policy:
    """Acts on batches of observations. It owns the weights, the exploration, and each environment's recurrent state.

    Noisy layers are redrawn every `noise_every` steps, or use their mean weights if that is None. `unpublished` is the
    agent's, and `owner` is the object whose attributes `fn` might change.
    """

    def __init__(
        self,
        network: nn.Module,
        fn: PolicyFn,
        spaces: EnvironmentSpec,
        exploration: Exploration,
        *,
        noise_every: int | None,
        unpublished: tuple[str, ...] = (),
        owner: object = None,
    ) -> None:
        self.has_values = fn.has_values
        self.returns = ReturnScale()
        """Scales a return into the unit of the policy's values."""
        self._network = network
        self._device = next(network.parameters()).device
        self._fn = fn
        self._spaces = spaces
        self._exploration = exploration
        self._unpublished = unpublished
        self._owner = owner
        self._noise = ActingNoise(network, noise_every)
        self._memory = _Memories(fn.recurrence, spaces) if fn.recurrence else None
        self._actions = DiscreteActions(spaces).to(self._device) if fn.recurrence else None
        # Inference mode is faster, but a tensor that a user's `act` made in it could not be used in a loss.
        self._without_gradients = torch.no_grad if fn.check else torch.inference_mode
        self._part_names = spaces.empty(0).dtype.names or ()
        self._output_names: list[str] = []
        self._step: TensorFunction = self._eager_step

    def load(self, weights: Tensors) -> None:
        """Take what `Trainer.weights` returned. Until the first call, the policy acts at random."""
        load_weights(self._network, weights, optional=self._unpublished)
        self._noise.fold()
        self._exploration.load(weights)
        self.returns.load(weights)

    def compile(self, compiler: Compiler) -> None:
        """Let the compiler replace the network's work in `act` with one graph."""
        self._step = compiler.jit(self._eager_step, (self._owner, self._network))

    def act(self, observations: Array, env_ids: Array | None = None) -> PolicyOutput:
        """Choose an action for each row. Without `env_ids`, a row's number is its environment's."""
        memory = self._memory.of(env_ids, len(observations)) if self._memory else None
        exploration_inputs = self._exploration.inputs(len(observations), env_ids)
        with self._without_gradients():
            tensors = self._step(*self._inputs(observations, memory, exploration_inputs))
        output = self._output(tensors, self._output_names, observations)

        actions = self._exploration.randomize(output.actions, observations, env_ids)
        if actions is not output.actions:
            output = output._replace(actions=actions)
            if output.q_values is not None:
                output = output._replace(action_values=self._values_of(actions, output.q_values))

        if self._memory and memory:
            self._memory.remember(env_ids, output)
            output = output._replace(states=memory.states)
        return output

    def observe(self, step: TimeStep) -> None:
        """Take note of what came of the last actions."""
        self._noise.step()
        if self._memory:
            self._memory.observe(step)

    def reset(self) -> None:
        """Forget every episode: the next observations all begin one."""
        if self._memory:
            self._memory.clear()

    def state_values(self, observations: Array, memory: Memory | None = None) -> Array:
        """Value observations that are not acted on, such as an episode's last. A recurrent policy needs `memory`."""
        if not self.has_values:
            return np.zeros(len(observations), np.float32)
        with self._without_gradients():
            tensors = self._call(self._inputs(observations, memory, None))
        return self._output(list(tensors.values()), list(tensors), observations).state_values

    def revalue(self, observations: Array, output: PolicyOutput) -> Array:
        """The `action_values` of one of its outputs whose actions have been replaced."""
        if output.q_values is not None:
            return self._values_of(output.actions, output.q_values)
        if self._fn.action_values is None:
            return output.action_values
        with self._without_gradients():
            inputs = (to_tensors(each, self._device) for each in (observations, output.actions))
            return self._fn.action_values(self._network, *inputs).cpu().numpy()

    # A compiled function takes and returns flat lists of tensors. The methods below convert on either side of it.

    def _inputs(self, observations: Array, memory: Memory | None, exploration_inputs: Array | None) -> list[Tensor]:
        """The parts of the observations, then the memory if there is any, then the exploration's if there are any."""
        if self._part_names:
            arrays = [observations[name].copy() for name in self._part_names]
        else:  # A user's code might change the observations, which are yet to be stored.
            arrays = [observations.copy() if self._fn.check else observations]
        if memory:
            arrays += [memory.states, memory.last_actions, memory.last_rewards.astype(np.float32)]
        if exploration_inputs is not None:
            arrays.append(exploration_inputs)
        return [torch.from_numpy(array).to(self._device) for array in arrays]

    def _eager_step(self, *inputs: Tensor) -> list[Tensor]:
        tensors = self._call(inputs)
        self._noise.after_forward()
        self._output_names = list(tensors)
        return list(tensors.values())

    def _call(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Call the agent's function. Returns the fields of `PolicyTensors` that it has filled."""
        remaining = iter(inputs)
        if self._part_names:
            observations: Observations = nest({name: next(remaining) for name in self._part_names})
        else:
            observations = next(remaining)
        recurrent = None
        if self._actions:
            states, last_actions, last_rewards = islice(remaining, 3)
            recurrent = RecurrentInputs(states, self._actions.one_hot(last_actions), last_rewards)
        tensors = self._fn.call(self._network, observations, recurrent, next(remaining, None))
        return {name: tensor for name, tensor in zip(tensors._fields, tensors, strict=True) if tensor is not None}

    def _output(self, tensors: Sequence[Tensor], names: list[str], observations: Array) -> PolicyOutput:
        """The function's own choice as arrays, before any random actions."""
        arrays = {name: tensor.cpu().numpy() for name, tensor in zip(names, tensors, strict=True)}
        q_values = arrays.get("q_values")
        if q_values is None:
            actions = arrays["actions"]
            state_values = arrays.get("state_values")
        else:
            legal_values = np.where(observations[MASK], q_values, -np.inf) if self._spaces.mask else q_values
            actions = self._spaces.best_actions(legal_values)
            state_values = self._values_of(actions, q_values)
        if self._fn.check:
            actions = self._fn.check(actions, state_values, observations)
        if state_values is None:
            state_values = np.zeros(len(observations), np.float32)
        action_values = arrays.get("action_values", state_values)
        return PolicyOutput(actions, action_values, state_values, q_values, next_states=arrays.get("next_states"))

    def _values_of(self, actions: Array, q_values: Array) -> Array:
        """An action that has branches is worth the mean of its choices."""
        if actions.ndim == 1:
            return q_values[np.arange(len(q_values)), actions]
        means: Array = np.take_along_axis(q_values, actions + self._spaces.branches.offsets, 1).mean(axis=1)
        return means


class _Memories:
    """The `Memory` of each environment. It is wiped when an episode ends or breaks, and new weights leave it be."""

    def __init__(self, recurrence: Recurrence, spaces: EnvironmentSpec) -> None:
        self._recurrence = recurrence
        self._action_shape = spaces.action_shape
        self.clear()

    def clear(self) -> None:
        self._all = self._blank(0)

    def of(self, env_ids: Array | None, count: int) -> Memory:
        """A copy of these environments' rows, or else of the first `count`."""
        env_ids = np.arange(count) if env_ids is None else env_ids
        self._grow_to(int(env_ids.max()) + 1)
        return Memory(*(array[env_ids] for array in self._all))

    def remember(self, env_ids: Array | None, output: PolicyOutput) -> None:
        rows = slice(len(output.actions)) if env_ids is None else env_ids
        self._all.states[rows] = output.next_states

    def observe(self, step: TimeStep) -> None:
        self._grow_to(int(step.env_ids.max()) + 1)
        self._all.last_actions[step.env_ids] = step.actions
        self._all.last_rewards[step.env_ids] = self._recurrence.shape_rewards(step.rewards)
        ended = step.env_ids[step.ended]
        self._all.states[ended] = 0
        self._all.last_actions[ended] = NO_ACTION
        self._all.last_rewards[ended] = 0

    def _grow_to(self, count: int) -> None:
        missing = count - len(self._all.states)
        if missing > 0:
            self._all = Memory(*map(np.concatenate, zip(self._all, self._blank(missing), strict=True)))

    def _blank(self, count: int) -> Memory:
        return Memory(
            states=np.zeros((count, self._recurrence.state_size), np.float32),
            last_actions=np.full((count, *self._action_shape), NO_ACTION),
            last_rewards=np.zeros(count),
        )
