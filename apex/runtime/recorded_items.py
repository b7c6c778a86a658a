"""Recorded play as a run's items: from a file of items, or from steps."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from apex.config.settings import Settings
from apex.envs.journal import is_journal
from apex.envs.observer import observe
from apex.envs.recorded import RecordedStep, steps_in_file, steps_in_minari
from apex.errors import UsageError
from apex.experience.adder import Adder, Items
from apex.experience.nstep import NStepAdder
from apex.experience.sequences import NO_ACTION, SequenceAdder, Windows
from apex.experience.spaces import MASK, OutOfBoundsError, Spaces
from apex.experience.steps import Decision, Ending, Outcome, check_reward
from apex.files import absolute
from apex.replay.blocks import Block, Layout
from apex.replay.fields import Array, conform, nest
from apex.replay.npz import array_names, read_pages
from apex.replay.packing import pack_pages
from apex.replay.priorities import check_priorities

log = logging.getLogger(__name__)

Page = tuple[list[Block], Array | None]

_BLOCKS_PER_PAGE = 64
_NO_STEP = RecordedStep(None, {}, 0, 0, None, {}, True, False)


class Source:
    """A .npz file of steps or of items, or the id of a Minari dataset."""

    def __init__(self, name: str, settings: Settings, spaces: Spaces, *, block_items: int, clip_actions: bool) -> None:
        self._name = name
        self._settings = settings
        self._spaces = spaces
        self._layout = Layout(settings.item_fields(spaces))
        self._block_items = block_items
        self._clips = clip_actions and spaces.bounds is not None
        self._has_warned = False

    def pages(self) -> Iterator[Page]:
        """At the first fault, it raises `UsageError` with the row and the cause."""
        clipped = Counter[str]()
        try:
            yield from self._pages(clipped)
        except ValueError as error:
            raise UsageError(f"nothing was imported from {self._name}: {error}") from None
        if clipped and not self._has_warned:
            log.warning("%s actions lay outside the bounds, and are clipped", f"{clipped.total():,}")
            self._has_warned = True

    def _pages(self, clipped: Counter[str]) -> Iterator[Page]:
        path, spaces = absolute(self._name), self._spaces
        is_file = path.is_file() or path.suffix == ".npz"
        if is_file and not is_journal(path) and "n_step_return" in array_names(path):
            pages = _items(path, self._layout, spaces, self._settings.windows())
            return pack_pages(self._layout, pages, self._block_items)
        steps = steps_in_file(path, spaces) if is_file else steps_in_minari(self._name)
        if self._clips:
            steps = (_clipped(step, spaces, clipped) for step in steps)
        return _from_steps(steps, self._layout, self._block_items, spaces, self._settings)


def _clipped(step: RecordedStep, spaces: Spaces, clipped: Counter[str]) -> RecordedStep:
    assert spaces.bounds
    with suppress(ValueError):  # One of another size is refused later, with its row.
        if ((given := spaces.flattened(step.action)).clip(*spaces.bounds.limits) != given).any():
            clipped["actions"] += 1
            return step._replace(action=spaces.for_env(given))
    return step


def _items(
    path: Path, layout: Layout, spaces: Spaces, windows: Windows | None
) -> Iterator[tuple[dict[str, Array], Array | None]]:
    def checked(page: dict[str, Array]) -> tuple[dict[str, Array], Array | None]:
        columns = conform(fields, nest({name: page[name] for name in fields}))
        for name, column in columns.items():
            if column.dtype.kind == "f" and not np.isfinite(column).all():
                raise ValueError(f"{name!r} holds a NaN or an infinity")
        _check_ranges(columns, spaces, windows)
        return columns, check_priorities(given, len(given)) if (given := page.get("priority")) is not None else None

    fields, names, first = layout.fields, array_names(path), 0
    if names - {"priority"} != fields.keys():
        raise ValueError(f"it has the arrays {sorted(names)}, but this run's items have {sorted(fields)}")
    for page in read_pages(path, sorted(names)):
        try:
            sound = checked(page)
        except ValueError:
            for row in range(len(page["action"])):
                try:
                    checked({name: column[row : row + 1] for name, column in page.items()})
                except ValueError as error:
                    raise ValueError(f"in item {first + row:,}, {error}") from None
            raise
        yield sound
        first += len(page["action"])


def _check_ranges(columns: dict[str, Array], spaces: Spaces, windows: Windows | None) -> None:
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
    masks = [column for name, column in columns.items() if spaces.mask and name.partition("/")[2] == MASK]
    if not all(np.logical_or.reduceat(mask, spaces.branches.offsets, axis=-1).all() for mask in masks):
        raise ValueError(f"an {MASK} allows no action")


def _unvalued_adder(settings: Settings, spaces: Spaces, block_items: int) -> tuple[Adder, dict[str, Array]]:
    """With the extras of its decisions. No policy has seen the steps, so values and recurrent states are 0."""
    agent, zeros = settings.agent, np.zeros(1)
    shared: dict[str, Any] = {"gamma": agent.gamma, "shape_rewards": agent.shape_rewards, "evaluate": lambda *_: zeros}
    extras = {"action_values": zeros, "state_values": zeros}
    if windows := settings.windows():
        states = dict.fromkeys(("states", "next_states"), np.zeros((1, windows.state_size)))
        return SequenceAdder(spaces, windows, max_share=1, **shared), extras | states
    return NStepAdder(spaces, n=agent.n_step, block_items=block_items, **shared), extras


def _from_steps(
    steps: Iterator[RecordedStep], layout: Layout, block_items: int, spaces: Spaces, settings: Settings
) -> Iterator[Page]:
    """They get the highest priority seen."""
    adder, extras = _unvalued_adder(settings, spaces, block_items)

    def page(waiting: list[Items]) -> Page:
        return [items.pack(layout) for items in waiting], None

    waiting: list[Items] = []
    current: Array | None = None
    for number, (before, step) in enumerate(pairwise(chain([_NO_STEP], steps))):
        try:
            alone = observe(spaces, step.observation, step.info, None)
            if current is None:
                current = alone
            elif (alone != observe(spaces, before.next_observation, before.next_info, None)).any():
                raise ValueError("obs is not the next_obs of the step before: mark where play breaks off as truncated")
            decision, outcome = Decision(_action(step, current, spaces), extras), _outcome(step, current, spaces)
        except ValueError as error:
            raise ValueError(f"in step {number:,}, {error}") from None
        waiting += adder.add(current[None], decision, outcome)
        current = None if outcome.endings else outcome.observations[0, ...]
        if len(waiting) >= _BLOCKS_PER_PAGE:
            yield page(waiting)
            waiting = []
    yield page(waiting + adder.finish())


def _action(step: RecordedStep, current: Array, spaces: Spaces) -> Array:
    """A batch of one, as a policy would give it."""
    try:
        return spaces.from_env(step.action, current)[None]
    except OutOfBoundsError as error:
        raise ValueError(f"{error}: add --clip-actions to clip it") from None


def _outcome(step: RecordedStep, current: Array, spaces: Spaces) -> Outcome:
    if np.size(step.reward) != 1:
        raise ValueError("the reward must be one number")
    reward = check_reward(np.asarray(step.reward).item())
    is_last = bool(step.terminated or step.truncated)
    following = observe(spaces, step.next_observation, step.next_info, current, is_last=is_last)
    endings = {0: Ending(following, terminal=bool(step.terminated))} if is_last else {}
    return Outcome(following[None], np.array([float(reward)]), endings, [])
