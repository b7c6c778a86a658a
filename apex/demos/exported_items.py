"""Reads a file of finished items for a run. Their returns are converted to the run's, or the file is refused."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from apex.adders.adder import field_name
from apex.adders.sequences import SequenceSpec
from apex.config.settings import Settings
from apex.core.arrays import Array
from apex.core.spaces import MASK, BoxCheck, EnvironmentSpec
from apex.core.steps import NO_ACTION
from apex.replay.blocks import conform, nest
from apex.replay.npz import array_names, read_comment, read_pages
from apex.replay.shard import check_priorities

Columns = dict[str, Array]

_IN_REWARD_UNITS = ("n_step_return", "last_reward")
_ROUNDING = 1e-6
"""Relative, of values that were stored as float32."""
_REMEDY = "give both runs the same, or import the steps, as `apex eval --record` writes them"


@dataclass(frozen=True)
class ReturnSettings:
    """The agent's settings that are worked into an item's return and discount."""

    gamma: float
    n_step: int
    reward_scale: float
    reward_clip: float | None

    @classmethod
    def of(cls, agent: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {field.name: agent.get(field.name) for field in fields(cls)}
        return cls(**values)

    def scale_from(self, theirs: "ReturnSettings") -> float:
        """What turns their returns into ours. Raises `ValueError` if no factor does."""
        for name in ("gamma", "n_step", "reward_clip"):
            given, wanted = getattr(theirs, name), getattr(self, name)
            if given != wanted:
                raise ValueError(f"it was made with agent.{name} = {given}, and this run has {wanted}: {_REMEDY}")
        if not (isinstance(theirs.reward_scale, int | float) and theirs.reward_scale > 0):
            raise ValueError(f"its comment gives the reward_scale {theirs.reward_scale!r}")
        return self.reward_scale / theirs.reward_scale

    def window_lengths(self, discounts: Array) -> Array:
        """The steps that each discount spans, or 0 at a terminal state. Raises `ValueError` for one that none does."""
        powers = self.gamma ** np.arange(self.n_step + 1)
        powers[0] = 0
        distinct, places = np.unique(discounts, return_inverse=True)
        matches = np.isclose(distinct[:, None], powers, rtol=_ROUNDING, atol=1e-30)
        odd = distinct[~matches.any(axis=1)]
        if len(odd):
            raise ValueError(
                f"the discount {odd[0]:g} does not come from agent.gamma = {self.gamma} "
                f"and agent.n_step = {self.n_step}: {_REMEDY}"
            )
        lengths: Array = self.n_step - matches[:, ::-1].argmax(axis=1)
        return lengths[places]

    def check_clipped(self, returns: Array) -> None:
        """Raise `ValueError` for a return that is too large for rewards that were clipped as ours are."""
        if self.reward_clip is None:
            return
        highest = self.reward_scale * self.reward_clip * (self.gamma ** np.arange(self.n_step)).sum()
        found = np.abs(returns).max()
        if found > highest * (1 + _ROUNDING):
            raise ValueError(
                f"a return of size {found:g} cannot come from agent.reward_clip = {self.reward_clip} "
                f"and agent.reward_scale = {self.reward_scale}: {_REMEDY}"
            )


class ItemFile:
    """An export, or any .npz file with the same arrays. Whatever does not fit the run raises `ValueError`."""

    def __init__(self, path: Path, settings: Settings, spaces: EnvironmentSpec) -> None:
        self._path = path
        self._spaces = spaces
        self._windows = settings.windows()
        self._fields = settings.item_fields(spaces)
        self._returns = ReturnSettings.of(asdict(settings.agent))
        recorded = read_comment(path).get("returns")
        self.has_settings = isinstance(recorded, dict)
        """Whether the file says how its returns were made. Otherwise only its values can show a difference."""
        self.scale = self._returns.scale_from(ReturnSettings.of(recorded)) if isinstance(recorded, dict) else 1.0

    def pages(self) -> Iterator[tuple[Columns, Array | None]]:
        """Yield the items some at a time, with their priorities if those are in the run's unit."""
        names = array_names(self._path)
        if names - {"priority"} != self._fields.keys():
            raise ValueError(f"it has the arrays {sorted(names)}, but this run's items have {sorted(self._fields)}")
        short_windows = _ShortWindows(self._returns)
        boxes = BoxCheck(self._spaces.boxes)
        first = 0
        for page in read_pages(self._path, sorted(names)):
            try:
                columns, priorities = self._converted(page)
            except ValueError:
                self._name_the_item(page, first)
                raise
            if not (self.has_settings or self._windows):  # A sequence has n in its shape.
                short_windows.add(columns)
            boxes.add({part.name: columns[field_name("obs", part)] for part in self._spaces.leaves})
            yield columns, priorities
            first += len(page["action"])
        short_windows.finish()
        boxes.finish()

    def _converted(self, page: Columns) -> tuple[Columns, Array | None]:
        if self.scale != 1:
            page = page | {name: page[name] * np.float64(self.scale) for name in _IN_REWARD_UNITS if name in page}
            page.pop("priority", None)
        columns = conform(self._fields, nest({name: page[name] for name in self._fields}))
        for name, column in columns.items():
            if column.dtype.kind == "f" and not np.isfinite(column).all():
                raise ValueError(f"{name!r} holds a NaN or an infinity")
        _check_ranges(columns, self._spaces, self._windows)
        self._returns.window_lengths(columns["discount"])
        self._returns.check_clipped(columns["n_step_return"])
        priorities = page.get("priority")
        return columns, None if priorities is None else check_priorities(priorities, len(priorities))

    def _name_the_item(self, page: Columns, first: int) -> None:
        """Raise the error of a faulty page again, with the number of the first item that has it."""
        for row in range(len(page["action"])):
            try:
                self._converted({name: column[row : row + 1] for name, column in page.items()})
            except ValueError as error:
                raise ValueError(f"in item {first + row:,}, {error}") from None


class _ShortWindows:
    """Notices transitions that were made with a smaller n than the run's.

    A window stops short of n steps only where its episode breaks off. So the sign is that no window is full,
    and that most of the longest ones end in the observation from which a later item goes on.
    """

    def __init__(self, returns: ReturnSettings) -> None:
        self._returns = returns
        self._longest = 0
        self._count = 0
        self._continued = 0

    def add(self, columns: Columns) -> None:
        if self._longest == self._returns.n_step:
            return
        lengths = self._returns.window_lengths(columns["discount"])
        self._longest = length = max(self._longest, int(lengths.max()))
        if not 0 < length < self._returns.n_step:
            return
        rows = np.flatnonzero(lengths[:-length] == length)
        goes_on = _ends_in(columns, rows, rows + length) & ~_ends_in(columns, rows, rows)
        self._count += len(rows)
        self._continued += int(goes_on.sum())

    def finish(self) -> None:
        if self._longest < self._returns.n_step and self._continued > self._count / 2:
            raise ValueError(
                f"its items were made with agent.n_step = {self._longest}, "
                f"and this run has {self._returns.n_step}: {_REMEDY}"
            )


def _ends_in(columns: Columns, rows: Array, others: Array) -> Array:
    """Whether the `next_obs` of each of these rows is the `obs` of the other."""
    same = np.ones(len(rows), bool)
    for name, column in columns.items():
        if name.partition("/")[0] == "obs":
            same &= (columns[f"next_{name}"][rows] == column[others]).all(axis=tuple(range(1, column.ndim)))
    return same


def _check_ranges(columns: dict[str, Array], spaces: EnvironmentSpec, windows: SequenceSpec | None) -> None:
    """Raise `ValueError` for a value that no actor of this run could have stored."""
    last_actions = np.subtract(spaces.choices or spaces.actions, 1)
    ranges: dict[str, tuple[Any, Any]] = {"action": (0, last_actions), "discount": (0, 1)}
    if spaces.bounds:
        ranges["action"] = spaces.bounds.stored_limits
    if windows:
        ranges["last_action"] = NO_ACTION, last_actions
        ranges["next_step"] = windows.burn_in + 1, windows.size - 1
        if not columns["mask"].any(axis=1).all():
            raise ValueError("a 'mask' leaves no step of its sequence")
        if not np.isin(columns["burn_in"], [*range(0, windows.burn_in, windows.period), windows.burn_in]).all():
            raise ValueError(f"'burn_in' must be {windows.burn_in}, or a smaller multiple of {windows.period}")
    for name, (lowest, highest) in ranges.items():
        if not ((lowest <= columns[name]) & (columns[name] <= highest)).all():
            raise ValueError(f"{name!r} must lie between {lowest} and {highest}")
    if not spaces.has_choices(columns["action"]):
        raise ValueError("a discrete element of 'action' must be a whole number")
    masks = [column for name, column in columns.items() if spaces.mask and name.partition("/")[2] == MASK]
    if not all(np.logical_or.reduceat(mask, spaces.branches.offsets, axis=-1).all() for mask in masks):
        raise ValueError(f"an {MASK} allows no action")
