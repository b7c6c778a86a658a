"""`apex replay import`: transitions, or steps that become transitions, into a run's replay."""

import logging
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from apex.agents.settings import AgentSettings
from apex.config.settings import Settings
from apex.envs.observer import observe
from apex.envs.recorded import RecordedStep, steps_in_file, steps_in_minari
from apex.experience.adder import Items
from apex.experience.nstep import NStepAdder
from apex.experience.spaces import MASK, Spaces
from apex.experience.steps import MAX_REWARD, Decision, Ending, Outcome
from apex.replay.blocks import Block
from apex.replay.fields import Array, conform, nest
from apex.replay.inserter import Inserter
from apex.replay.npz import array_names, read_pages
from apex.replay.priorities import check_priorities
from apex.replay.storage import Storage
from apex.run.state import Run
from apex.store.errors import UsageError

log = logging.getLogger(__name__)

Page = tuple[list[Block], Array | None]

_BLOCKS_PER_PAGE = 64
_NO_STEP = RecordedStep(None, {}, 0, 0, None, {}, True, False)
_NO_VALUES = {"action_values": np.zeros(1), "state_values": np.zeros(1)}


def import_into(run: Run, source: str) -> int:
    """The source is read twice, so that nothing is stored unless all of it is sound. Returns the number of items."""
    try:
        count = sum(block.items for blocks, _ in _pages(run, source) for block in blocks)
    except ValueError as error:
        raise UsageError(f"nothing was imported from {source}: {error}") from None
    if count > (capacity := run.storage.manifest.capacity):
        log.warning("the replay keeps only the last %s of the %s items", f"{capacity:,}", f"{count:,}")
    inserter = Inserter(run.storage, imports=True)
    return sum(len(inserter.insert(*page)) for page in _pages(run, source))


def _pages(run: Run, source: str) -> Iterator[Page]:
    path, spaces = Path(source), Spaces.from_dict(run.manifest.spaces)
    is_file = path.is_file() or path.suffix == ".npz"
    if is_file and "n_step_return" in array_names(path):
        return _transitions(path, run.storage, spaces)
    steps = steps_in_file(path, spaces) if is_file else steps_in_minari(source)
    return _from_steps(steps, run.storage, spaces, Settings.from_sections(run.manifest.settings).agent)


def _transitions(path: Path, storage: Storage, spaces: Spaces) -> Iterator[Page]:
    fields, names = storage.layout.fields, array_names(path)
    if names - {"priority"} != fields.keys():
        raise ValueError(f"it has the arrays {sorted(names)}, but this run's items have {sorted(fields)}")
    for page in read_pages(path, sorted(names)):
        given = page.pop("priority", None)
        columns = conform(fields, nest(page))
        for name, column in columns.items():
            if column.dtype.kind == "f" and not np.isfinite(column).all():
                raise ValueError(f"{name!r} holds a NaN or an infinity")
        for name, highest in (("action", spaces.actions - 1), ("discount", 1)):
            if not 0 <= columns[name].min() <= columns[name].max() <= highest:
                raise ValueError(f"{name!r} must lie between 0 and {highest}")
        if spaces.mask and not all(columns[f"{role}/{MASK}"].any(axis=1).all() for role in ("obs", "next_obs")):
            raise ValueError(f"an {MASK} allows no action")
        priorities = None if given is None else check_priorities(given, len(given))
        yield storage.layout.pack_all(columns, storage.manifest.block_items), priorities


def _from_steps(
    steps: Iterator[RecordedStep], storage: Storage, spaces: Spaces, agent: AgentSettings
) -> Iterator[Page]:
    """They get the highest priority seen, since no policy has valued them."""
    adder = NStepAdder(
        spaces,
        n=agent.n_step,
        gamma=agent.gamma,
        block_items=storage.manifest.block_items,
        evaluate=lambda _: np.zeros(1),
        shape_rewards=agent.shape_rewards,
    )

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
            decision, outcome = _replayed(step, current, spaces)
        except ValueError as error:
            raise ValueError(f"in step {number:,}, {error}") from None
        waiting += adder.add(current[None], decision, outcome)
        current = None if outcome.endings else outcome.observations[0, ...]
        if len(waiting) >= _BLOCKS_PER_PAGE:
            yield page(waiting)
            waiting = []
    yield page(waiting + adder.finish())


def _replayed(step: RecordedStep, current: Array, spaces: Spaces) -> tuple[Decision, Outcome]:
    if np.size(step.action) != 1 or np.size(step.reward) != 1:
        raise ValueError("the action and the reward must be one number each")
    action, reward = (np.asarray(value).item() for value in (step.action, step.reward))
    if action - spaces.first_action not in range(spaces.actions):
        raise ValueError(f"the action is {action}, which the environment does not have")
    if spaces.mask and not current[MASK][int(action) - spaces.first_action]:
        raise ValueError(f"the action is {action}, which its {MASK} forbids")
    if not abs(reward) <= MAX_REWARD:
        raise ValueError(f"the reward is {reward}")
    is_last = bool(step.terminated or step.truncated)
    following = observe(spaces, step.next_observation, step.next_info, current, is_last=is_last)
    endings = {0: Ending(following, terminal=bool(step.terminated))} if is_last else {}
    decision = Decision(np.array([int(action) - spaces.first_action]), _NO_VALUES)
    return decision, Outcome(following[None], np.array([float(reward)]), endings, [])
