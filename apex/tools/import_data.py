"""`apex replay import`: items, or steps that become items, into a run's replay."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from apex.config.settings import Settings
from apex.envs.observer import observe
from apex.envs.recorded import RecordedStep, steps_in_file, steps_in_minari
from apex.errors import UsageError
from apex.experience.adder import Adder, Items
from apex.experience.nstep import NStepAdder
from apex.experience.sequences import NO_ACTION, SequenceAdder, Windows
from apex.experience.spaces import MASK, OutOfBoundsError, Spaces
from apex.experience.steps import Decision, Ending, Outcome, check_reward
from apex.replay.blocks import Block
from apex.replay.fields import Array, conform, nest
from apex.replay.inserter import Inserter
from apex.replay.npz import array_names, read_pages
from apex.replay.priorities import check_priorities
from apex.replay.storage import Storage
from apex.run.state import Run

log = logging.getLogger(__name__)

Page = tuple[list[Block], Array | None]

_BLOCKS_PER_PAGE = 64
_NO_STEP = RecordedStep(None, {}, 0, 0, None, {}, True, False)


def import_into(run: Run, source: str, *, clip_actions: bool = False) -> int:
    """The source is read twice, so that nothing is stored unless all of it is sound. Returns the number of items."""
    clipped = Counter[str]()
    try:
        count = sum(
            block.items for blocks, _ in _pages(run, source, clipped if clip_actions else None) for block in blocks
        )
    except ValueError as error:
        raise UsageError(f"nothing was imported from {source}: {error}") from None
    if count > (capacity := run.storage.manifest.capacity):
        log.warning("the replay keeps only the last %s of the %s items", f"{capacity:,}", f"{count:,}")
    if clipped:
        log.warning("%s actions lay outside the bounds, and are clipped", f"{clipped.total():,}")
    inserter = Inserter(run.storage, imports=True)
    return sum(len(inserter.insert(*page)) for page in _pages(run, source, clipped if clip_actions else None))


def _pages(run: Run, source: str, clipped: Counter[str] | None) -> Iterator[Page]:
    """With `clipped`, the actions of steps are clipped to their bounds, and it counts those that were outside."""
    path, spaces = Path(source), Spaces.from_dict(run.manifest.spaces)
    settings = Settings.from_sections(run.manifest.settings)
    is_file = path.is_file() or path.suffix == ".npz"
    if is_file and "n_step_return" in array_names(path):
        return _items(path, run.storage, spaces, settings.windows())
    steps = steps_in_file(path, spaces) if is_file else steps_in_minari(source)
    if clipped is not None and spaces.bounds:
        steps = (_clipped(step, spaces, clipped) for step in steps)
    return _from_steps(steps, run.storage, spaces, settings)


def _clipped(step: RecordedStep, spaces: Spaces, clipped: Counter[str]) -> RecordedStep:
    assert spaces.bounds
    with suppress(ValueError):  # One of another size is refused later, with its row.
        if ((given := spaces.flattened(step.action)).clip(*spaces.bounds.limits) != given).any():
            clipped["actions"] += 1
            return step._replace(action=spaces.for_env(given))
    return step


def _items(path: Path, storage: Storage, spaces: Spaces, windows: Windows | None) -> Iterator[Page]:
    fields, names = storage.layout.fields, array_names(path)
    if names - {"priority"} != fields.keys():
        raise ValueError(f"it has the arrays {sorted(names)}, but this run's items have {sorted(fields)}")
    for page in read_pages(path, sorted(names)):
        given = page.pop("priority", None)
        columns = conform(fields, nest(page))
        for name, column in columns.items():
            if column.dtype.kind == "f" and not np.isfinite(column).all():
                raise ValueError(f"{name!r} holds a NaN or an infinity")
        _check_ranges(columns, spaces, windows)
        priorities = None if given is None else check_priorities(given, len(given))
        yield storage.layout.pack_all(columns, storage.manifest.block_items), priorities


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


def _from_steps(steps: Iterator[RecordedStep], storage: Storage, spaces: Spaces, settings: Settings) -> Iterator[Page]:
    """They get the highest priority seen."""
    adder, extras = _unvalued_adder(settings, spaces, storage.manifest.block_items)

    def page(waiting: list[Items]) -> Page:
        return [items.pack(storage.layout) for items in waiting], None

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
