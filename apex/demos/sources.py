"""Recorded play as a run's items: from a file of items, or from steps."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from apex.adders.adder import Adder, Items
from apex.adders.nstep import NStepAdder
from apex.adders.sequences import SequenceAdder
from apex.config.settings import Settings
from apex.core.actions import nested
from apex.core.arrays import Array
from apex.core.files import absolute
from apex.core.lazy import import_extra
from apex.core.spaces import MASK, BoxCheck, EnvironmentSpec, OutOfBoundsError
from apex.core.steps import PolicyOutput, TimeStep, check_reward
from apex.demos.exported_items import ItemFile
from apex.demos.recording import is_journal, read_journal
from apex.envs.convert import look_up, observe
from apex.errors import UsageError
from apex.replay.blocks import Block, Layout, nest
from apex.replay.npz import array_names, pack_pages, read_pages, row_count


class RecordedStep(NamedTuple):
    """As the environment gave and took them."""

    observation: Any
    info: Mapping[str, Any]
    action: Any
    reward: Any
    next_observation: Any
    next_info: Mapping[str, Any]
    terminated: Any
    truncated: Any


def steps_in_file(path: Path, spaces: EnvironmentSpec) -> Iterator[RecordedStep]:
    paths = [*spaces.inputs, *([MASK] if spaces.mask == "observation" else [])]
    names = [f"{role}/{path}".rstrip("/") for role in ("obs", "next_obs") for path in paths]
    actions = [part.name for part in spaces.action_parts] or ["action"]
    names += [*actions, "reward", "terminated", "truncated", *([MASK, f"next_{MASK}"] if spaces.mask == "info" else [])]
    for page in _pages(path, names):
        for index in range(len(page["reward"])):
            row = nest({name: column[index] for name, column in page.items()})
            before, after = {MASK: row.get(MASK)}, {MASK: row.get(f"next_{MASK}")}
            ends = row["terminated"], row["truncated"]
            seen, following = (_with_own_keys(row[role], spaces) for role in ("obs", "next_obs"))
            action = (
                nested(spaces.action_parts, [page[name][index] for name in actions])
                if spaces.action_parts
                else row["action"]
            )
            yield RecordedStep(seen, before, action, row["reward"], following, after, *ends)


def count_steps_in_file(path: Path) -> int:
    if is_journal(path):
        return sum(len(piece) for piece in read_journal(path))
    return row_count(path, "reward") if "reward" in array_names(path) else 0


def _pages(path: Path, names: list[str]) -> Iterator[dict[str, Array]]:
    """These arrays of a recording, finished or not, some rows at a time."""

    def require(present: Collection[str]) -> None:
        if missing := [name for name in names if name not in present]:
            raise UsageError(f"{path} lacks the array {missing[0]!r}: steps for this run need {', '.join(names)}")

    if is_journal(path):
        for piece in read_journal(path):
            require(piece.dtype.names or ())
            yield {name: piece[name] for name in names}
    else:
        require(array_names(path))
        yield from read_pages(path, names)


def _with_own_keys(observation: Any, spaces: EnvironmentSpec) -> Any:
    """A file names a part by its path, in which some keys are escaped."""
    for path, part in spaces.inputs.items():
        if part.keys:
            branch = observation
            for key in part.keys[:-1]:
                branch = branch.setdefault(key, {})
            branch[part.keys[-1]] = look_up(observation, path.split("/"))
    return observation


def count_steps_in_minari(dataset_id: str) -> int:
    return int(_minari_dataset(dataset_id).total_steps)


def _minari_dataset(dataset_id: str) -> Any:
    minari = import_extra("minari", "minari")
    try:
        return minari.load_dataset(dataset_id)
    except (FileNotFoundError, ValueError, TypeError):
        raise UsageError(
            f"{dataset_id!r} is neither a file nor a Minari dataset on this machine: `minari list local` names those"
        ) from None


def steps_in_minari(dataset_id: str) -> Iterator[RecordedStep]:
    for episode in _minari_dataset(dataset_id).iterate_episodes():
        masks = (episode.infos or {}).get(MASK)
        seen = [(_at(episode.observations, t), {MASK: _at(masks, t)}) for t in range(len(episode.rewards) + 1)]
        for t, reward in enumerate(episode.rewards):
            is_cut = episode.truncations[t] or t + 1 == len(episode.rewards)
            yield RecordedStep(*seen[t], _at(episode.actions, t), reward, *seen[t + 1], episode.terminations[t], is_cut)


def _at(tree: Any, t: int) -> Any:
    if isinstance(tree, dict):
        return {key: _at(inner, t) for key, inner in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_at(inner, t) for inner in tree)
    return None if tree is None or t >= len(tree) else np.asarray(tree[t])


log = logging.getLogger(__name__)

Page = tuple[list[Block], Array | None]

_BLOCKS_PER_PAGE = 64
_NO_STEP = RecordedStep(None, {}, 0, 0, None, {}, True, False)


class Source:
    """A .npz file of steps or of items, or the id of a Minari dataset."""

    def __init__(
        self, name: str, settings: Settings, spaces: EnvironmentSpec, *, block_items: int, clip_actions: bool
    ) -> None:
        self._name = name
        self._path = absolute(name)
        self._is_file = self._path.is_file() or self._path.suffix == ".npz"
        self._settings = settings
        self._spaces = spaces
        self._layout = Layout(settings.item_fields(spaces))
        self._block_items = block_items
        self._clips = clip_actions and spaces.bounds is not None
        self._has_spoken = False

    def fewest_items(self) -> int:
        """How many items it makes, without reading it all. For steps that become sequences, it is a lower bound."""
        if self._holds_items():
            return row_count(self._path, "n_step_return")
        steps = count_steps_in_file(self._path) if self._is_file else count_steps_in_minari(self._name)
        windows = self._settings.windows()
        return math.ceil(steps / windows.period) if windows else steps

    def pages(self) -> Iterator[Page]:
        """At the first fault, it raises `UsageError` with the row and the cause. That may be after the last page."""
        try:
            yield from self._item_pages() if self._holds_items() else self._step_pages()
        except ValueError as error:
            raise UsageError(f"nothing was imported from {self._name}: {error}") from None

    def _holds_items(self) -> bool:
        return self._is_file and not is_journal(self._path) and "n_step_return" in array_names(self._path)

    def _item_pages(self) -> Iterator[Page]:
        file = ItemFile(self._path, self._settings, self._spaces)
        yield from pack_pages(self._layout, file.pages(), self._block_items)
        if file.scale != 1:
            self._say_once(logging.INFO, f"its returns are multiplied by {file.scale:g}, for this run's reward_scale")
        elif not file.has_settings:
            self._say_once(logging.WARNING, "it does not record its agent.reward_scale, which is taken to be the run's")

    def _step_pages(self) -> Iterator[Page]:
        spaces, clipped = self._spaces, Counter[str]()
        steps = steps_in_file(self._path, spaces) if self._is_file else steps_in_minari(self._name)
        if self._clips:
            steps = (_clipped(step, spaces, clipped) for step in steps)
        yield from _from_steps(steps, self._layout, self._block_items, spaces, self._settings)
        if clipped:
            self._say_once(logging.WARNING, f"{clipped.total():,} actions lay outside the bounds, and are clipped")

    def _say_once(self, level: int, text: str) -> None:
        """A source may be read twice."""
        if not self._has_spoken:
            log.log(level, "%s: %s", self._name, text)
        self._has_spoken = True


def _clipped(step: RecordedStep, spaces: EnvironmentSpec, clipped: Counter[str]) -> RecordedStep:
    assert spaces.bounds
    with suppress(ValueError):  # One of another size is refused later, with its row.
        if ((given := spaces.flattened(step.action)).clip(*spaces.bounds.limits) != given).any():
            clipped["actions"] += 1
            return step._replace(action=spaces.for_env(given))
    return step


def _unvalued_adder(settings: Settings, spaces: EnvironmentSpec, block_items: int) -> tuple[Adder, PolicyOutput]:
    """With the policy's output for any step. No policy has seen the steps, so values and recurrent states are 0."""
    agent, zeros = settings.agent, np.zeros(1)
    blank = PolicyOutput(zeros, zeros, zeros)
    if windows := settings.windows():
        states = np.zeros((1, windows.state_size))
        adder = SequenceAdder(spaces, windows, gamma=agent.gamma, max_share=1)
        return adder, blank._replace(states=states, next_states=states)
    return NStepAdder(spaces, n=agent.n_step, gamma=agent.gamma, block_items=block_items), blank


def _from_steps(
    steps: Iterator[RecordedStep], layout: Layout, block_items: int, spaces: EnvironmentSpec, settings: Settings
) -> Iterator[Page]:
    """They get the highest priority seen."""
    adder, blank = _unvalued_adder(settings, spaces, block_items)

    def page(waiting: list[Items]) -> Page:
        return [items.pack(layout) for items in waiting], None

    waiting: list[Items] = []
    current: Array | None = None
    boxes = BoxCheck(spaces.boxes)
    for number, (before, step) in enumerate(pairwise(chain([_NO_STEP], steps))):
        try:
            alone = observe(spaces, step.observation, step.info, None)
            if current is None:
                current = alone
            elif (alone != observe(spaces, before.next_observation, before.next_info, None)).any():
                raise ValueError("obs is not the next_obs of the step before: mark where play breaks off as truncated")
            time_step = _time_step(step, current, spaces)
        except ValueError as error:
            raise ValueError(f"in step {number:,}, {error}") from None
        boxes.add({part.name: part.of(alone) for part in spaces.leaves})
        time_step.shape_rewards(settings.agent.shape_rewards)
        waiting += adder.add(current[None], blank, time_step)
        current = None if time_step.ended[0] else time_step.observations[0, ...]
        if len(waiting) >= _BLOCKS_PER_PAGE:
            yield page(waiting)
            waiting = []
    boxes.finish()
    yield page(waiting + adder.finish())


def _action(step: RecordedStep, current: Array, spaces: EnvironmentSpec) -> Array:
    """A batch of one, as a policy would give it."""
    try:
        return spaces.from_env(step.action, current)[None]
    except OutOfBoundsError as error:
        raise ValueError(f"{error}: add --clip-actions to clip it") from None


def _time_step(step: RecordedStep, current: Array, spaces: EnvironmentSpec) -> TimeStep:
    actions = _action(step, current, spaces)
    if np.size(step.reward) != 1:
        raise ValueError("the reward must be one number")
    reward = check_reward(np.asarray(step.reward).item())
    is_last = bool(step.terminated or step.truncated)
    following = observe(spaces, step.next_observation, step.next_info, current, is_last=is_last)
    time_step = TimeStep.of(np.zeros(1, int), actions, np.array([float(reward)]), following[None])
    if is_last:
        time_step.end(0, following, terminated=bool(step.terminated))
    return time_step
