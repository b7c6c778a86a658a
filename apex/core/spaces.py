"""What an environment gives and takes.

A Dict or Tuple observation is a NumPy record with a field per part, so a batch of any kind is one array.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from apex.core.actions import ActionPart, Branches, flatten, unflatten
from apex.core.arrays import Array

MASK = "action_mask"
UNMASKED = "observation"
"""The name of the environment's own observation, when `info` has given a mask to put beside it."""
ACHIEVED_GOAL = "achieved_goal"
DESIRED_GOAL = "desired_goal"

_MOST_LISTED = 256
_NOT_STORED = ("left_out", "agents", "has_goals", "is_native", "native_envs")


class OutOfBoundsError(ValueError):
    """A continuous action lies outside its Box."""


@dataclass(frozen=True)
class ArraySpec:
    """One array of an observation."""

    name: str
    """Its path, such as "sensors/0". Empty if it is the whole observation."""
    shape: tuple[int, ...]
    dtype: str
    stacked: bool = False
    """Within an episode, each value is the one before, less its first slice, plus a new last one."""
    classes: tuple[tuple[int, int], ...] = ()
    """For a Discrete or MultiDiscrete space: the first value and the number of values, of each element."""
    keys: tuple[str, ...] = ()
    """The way to it in the environment's own observation, if a key on that way cannot be part of a path."""

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.stacked else self.shape

    @property
    def is_image(self) -> bool:
        axes = len(self.frame_shape)
        return not self.classes and (axes in (3, 4) or (axes == 2 and self.dtype in ("uint8", "bool")))

    def of(self, observations: Array) -> Array:
        return observations[self.name] if self.name else observations


@dataclass(frozen=True)
class Bounds:
    """The range of continuous actions. `low` and `high` are flat.

    In a mixed action, a discrete element holds the number of its choice, from 0 to its `high`.
    """

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        """`low` and `high` in the shape and dtype of an action."""
        return np.array(self.low, self.dtype).reshape(self.shape), np.array(self.high, self.dtype).reshape(self.shape)

    @cached_property
    def stored_limits(self) -> tuple[Array, Array]:
        """The `limits`, rounded to float32, as actions are in the replay."""
        low, high = self.limits
        return low.astype(np.float32), high.astype(np.float32)


@dataclass(frozen=True)
class ObservationBox:
    """The bounds of one part of an observation, which tell whether recorded play can be this environment's.

    `low` and `high` are flat, or one number for all elements.
    """

    name: str
    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, name: str, box: Box) -> Self:
        """Take a Box's bounds. Of a large one only the outermost are kept, since every checkpoint stores them."""
        if box.low.size > _MOST_LISTED:
            return cls(name, box.shape, _finite(box.low.min()), _finite(box.high.max()))
        return cls(name, box.shape, _finite(box.low), _finite(box.high))

    def holds_any(self, values: Array) -> bool:
        """Whether at least one of these values lies within the bounds. They may have any leading axes."""
        rows = np.reshape(values, (-1, math.prod(self.shape)))
        return bool(((self.low <= rows) & (rows <= self.high)).all(axis=1).any())


class BoxCheck:
    """Refuses play of which not one observation lies within a part's bounds.

    It asks no more than that, since environments often leave their own bounds, as on a terminal step.
    """

    def __init__(self, boxes: Iterable[ObservationBox]) -> None:
        self._unmet = list(boxes)
        self._is_empty = True

    def add(self, parts: Mapping[str, Array]) -> None:
        """Take one or more observations, by the names of their parts."""
        self._unmet = [box for box in self._unmet if not box.holds_any(parts[box.name])]
        self._is_empty = False

    def finish(self) -> None:
        if self._unmet and not self._is_empty:
            name = self._unmet[0].name
            what = f"the {name!r} of every observation" if name else "every observation"
            raise ValueError(
                f"{what} lies outside the run's observation space: record the same environment, "
                "with the recorder around the same wrappers"
            )


def _finite(bounds: Array) -> tuple[float, ...]:
    """Flatten bounds. JSON has no infinity, so the largest float stands for it."""
    return tuple(np.nan_to_num(np.ravel(bounds).astype(float)).tolist())


@dataclass(frozen=True)
class EnvironmentSpec:
    """An environment's observations and actions, as agents see them.

    An observation of one array has a shape and a dtype, like an `ArraySpec`. Any other has `parts` instead.
    """

    shape: tuple[int, ...]
    dtype: str
    actions: int
    """How many there are, numbered from 0 whatever the environment's own first number is.

    With `bounds`, it is the number of elements in one action, which is float32 in the environment's own units.
    With `choices`, it is their sum.
    """
    stacked: bool = False
    frames_per_step: int = 1
    classes: tuple[tuple[int, int], ...] = ()
    parts: tuple[ArraySpec, ...] = ()
    mask: Literal["", "info", "observation"] = ""
    """Where the environment says which actions are legal. If anywhere, a part is named `MASK`."""
    first_action: int = 0
    bounds: Bounds | None = None
    choices: tuple[int, ...] = ()
    """For an action that is made of several discrete ones: how many values each has."""
    action_parts: tuple[ActionPart, ...] = ()
    """How the environment's own action is laid out, unless it is a Discrete or a Box of floats."""
    dropped_wrappers: tuple[str, ...] = field(default=(), compare=False)
    """The environment's own wrappers that the run goes without, since they keep running statistics."""
    boxes: tuple[ObservationBox, ...] = field(default=(), compare=False)
    """The observation's bounds, where they are known. Only imports are checked against them."""
    left_out: tuple[str, ...] = field(default=(), compare=False)
    """The paths of the environment's parts that hold nothing for a network. They are not stored."""
    agents: int = field(default=1, compare=False)
    """The rows that one environment has in a batch. It is not stored."""
    has_goals: bool = field(default=False, compare=False)
    """Whether hindsight can relabel its steps. It is not stored."""
    is_native: bool = field(default=False, compare=False)
    """Whether one simulator steps a whole batch of environments. It is not stored."""
    native_envs: int = field(default=0, compare=False)
    """How many that has, or 0 if it is built with as many as are wanted. It is not stored."""

    @cached_property
    def leaves(self) -> tuple[ArraySpec, ...]:
        """The arrays of an observation, whether it has parts or not."""
        return self.parts or (ArraySpec("", self.shape, self.dtype, self.stacked, self.classes),)

    @cached_property
    def inputs(self) -> dict[str, ArraySpec]:
        """The parts that a network sees, by their paths in the environment's own observation."""
        seen = [part for part in self.leaves if not (self.mask and part.name == MASK)]
        prefix = UNMASKED if self.mask == "info" else ""
        return {part.name.removeprefix(prefix).removeprefix("/"): part for part in seen}

    @cached_property
    def keys(self) -> dict[str, tuple[str, ...]]:
        """The way to each of `inputs` in the environment's own observation."""
        return {path: part.keys or tuple(filter(None, path.split("/"))) for path, part in self.inputs.items()}

    @cached_property
    def branches(self) -> Branches:
        """The branches of a discrete action. A Discrete space has a single one."""
        return Branches(self.choices or (self.actions,))

    @cached_property
    def mixed_choices(self) -> tuple[int, ...]:
        """If an action is part discrete and part continuous: how many values each element has, or 0 for a float."""
        if not (self.bounds and any(part.starts for part in self.action_parts)):
            return ()
        is_discrete = [bool(part.starts) for part in self.action_parts for _ in range(part.size)]
        return tuple(int(last) + 1 if each else 0 for each, last in zip(is_discrete, self.bounds.high, strict=True))

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of one action, as agents give it and items hold it."""
        if self.bounds:
            return self.bounds.shape
        return (len(self.choices),) if self.choices else ()

    def for_env(self, action: Any) -> Any:
        """Convert one action for the environment. It is clipped, since rounding may have left it out of bounds."""
        if self.bounds:
            action = np.array(action, self.bounds.dtype)
            action.clip(*self.bounds.limits, out=action)
        if self.action_parts:
            return unflatten(self.action_parts, np.asarray(action))
        return action if self.bounds else action + self.first_action

    def from_env(self, action: Any, observation: Array, *, clips: bool = False) -> Array:
        """The inverse of `for_env`. Raises `ValueError` unless the action could be taken at this observation.

        If it `clips`, a continuous element may lie outside its bounds, and is moved to the nearer one.
        """
        flat = self.flattened(action)
        if not self.has_choices(flat):
            raise ValueError(f"the action is {action}, which the environment does not have")
        if self.bounds:
            low, high = self.bounds.stored_limits
            taken: Array = (flat.clip(low, high) if clips else flat).astype(np.float32)
            if not ((low <= taken) & (taken <= high)).all():
                raise OutOfBoundsError(f"the action is {action}, which is outside the environment's bounds")
            return taken
        if self.mask and not observation[MASK][flat.astype(int) + self.branches.offsets].all():
            raise ValueError(f"the action is {action}, which its {MASK} forbids")
        return flat.astype(np.int64)

    def has_choices(self, actions: Array) -> bool:
        """Whether each discrete element of these flat actions is the number of one of its choices."""
        counts = np.array(self.mixed_choices or 0) if self.bounds else self.branches.counts
        return bool(((counts == 0) | ((actions >= 0) & (actions < counts) & (actions == actions.round()))).all())

    def flattened(self, action: Any) -> Array:
        """The environment's own action in `action_shape`, and numbered from 0. Only its size is checked."""
        whole = ActionPart((), self.action_shape, "", () if self.bounds else (self.first_action,))
        return flatten(self.action_parts or (whole,), action).reshape(self.action_shape)

    def action_space(self) -> "Box | Discrete[Any] | MultiDiscrete[Any]":
        """The action space as an agent sees it: flat if it has parts, and numbered from 0 or in float32."""
        if self.bounds:
            return Box(*self.bounds.stored_limits)
        return MultiDiscrete(list(self.choices)) if self.choices else Discrete(self.actions)

    def best_actions(self, scores: Array) -> Array:
        """The actions with the highest scores, from scores of shape [batch, `actions`]."""
        return self.branches.best(scores) if self.choices else scores.argmax(axis=1)

    def random_actions(self, observations: Array, rng: np.random.Generator) -> Array:
        """Draw a legal action for each observation."""
        if self.bounds:
            actions = rng.uniform(*self.bounds.stored_limits, (len(observations), *self.bounds.shape))
            if counts := self.mixed_choices:
                actions = np.where(counts, rng.integers(np.maximum(counts, 1), size=actions.shape), actions)
            return actions.astype(np.float32)
        draws = rng.random((len(observations), self.actions))
        return self.best_actions(np.where(observations[MASK], draws, -1) if self.mask else draws)

    def empty(self, *batch: int) -> Array:
        """An uninitialised array of observations."""
        return np.empty((*batch, *self.shape), self._dtype)

    @cached_property
    def _dtype(self) -> np.dtype[Any]:
        return np.dtype([(part.name, part.dtype, part.shape) for part in self.parts] or self.dtype, align=True)

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return {name: value for name, value in stored.items() if name not in _NOT_STORED}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "EnvironmentSpec":
        nested: dict[str, Any] = {
            "parts": tuple(ArraySpec(**_with_tuples(part)) for part in stored["parts"]),
            "bounds": Bounds(**_with_tuples(stored["bounds"])) if stored["bounds"] else None,
            "action_parts": tuple(ActionPart(**_with_tuples(part)) for part in stored["action_parts"]),
            "boxes": tuple(ObservationBox(**_with_tuples(box)) for box in stored["boxes"]),
        }
        return cls(**(_with_tuples(stored) | nested))

    def with_boxes_that_hold(self, observations: Array) -> "EnvironmentSpec":
        """Drop the bounds that the environment's own observations break, since many declare theirs carelessly."""
        held = (box for box in self.boxes if box.holds_any(observations[box.name] if box.name else observations))
        return replace(self, boxes=tuple(held))

    def has_shapes_of(self, stored: dict[str, Any]) -> bool:
        """Whether observations and actions are of the sizes that they have in what `to_dict` once returned."""

        def sizes(spaces: dict[str, Any]) -> tuple[object, ...]:
            parts = [(part["shape"], part["classes"]) for part in spaces["parts"] if part["name"] != MASK]
            return spaces["actions"], spaces["choices"], parts or [(spaces["shape"], spaces["classes"])]

        return sizes(self.to_dict()) == sizes(stored)

    def differences(self, stored: dict[str, Any]) -> str:
        """How these differ from what `to_dict` once returned, in words. Empty if they do not."""
        ours = self.to_dict()
        compared = [each.name for each in fields(self) if each.compare]
        differing = [name for name in compared if ours[name] != stored[name]]
        return ", ".join(f"{name} {ours[name]}, not {stored[name]}" for name in differing)


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in stored.items()}
