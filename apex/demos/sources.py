"""Turns a source of recorded play into a run's items.

Steps, from a recording or a Minari dataset, go through the same conversion and adder as an actor's. A file of finished
items is only checked, and packed into blocks.
"""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from apex.adders.adder import Adder
from apex.adders.nstep import NStepAdder
from apex.adders.sequences import SequenceAdder
from apex.config.settings import Settings
from apex.core.actions import nested
from apex.core.arrays import Array
from apex.core.files import absolute
from apex.core.lazy import import_extra
from apex.core.spaces import MASK, BoxCheck, EnvironmentSpec, OutOfBoundsError
from apex.core.steps import PolicyOutput, TimeStep
from apex.demos.exported_items import ItemFile
from apex.demos.recording import is_journal, read_journal
from apex.envs.convert import look_up, observe, reward_of
from apex.errors import UsageError
from apex.replay.blocks import Block, Layout, nest
from apex.replay.npz import array_names, pack_pages, read_pages, row_count

log = logging.getLogger(__name__)

Page = tuple[list[Block], Array | None]
"""Some blocks, and their items' priorities. Without those, the items get the highest that the replay has seen."""

_BLOCKS_PER_PAGE = 64


class RecordedStep(NamedTuple):
    """A step in the environment's own terms, with nothing checked yet."""

    observation: Any
    info: Mapping[str, Any]
    action: Any
    reward: Any
    next_observation: Any
    next_info: Mapping[str, Any]
    terminated: Any
    truncated: Any


class Source:
    """A .npz file of steps or of items, or the id of a Minari dataset."""

    def __init__(
        self, name: str, settings: Settings, spaces: EnvironmentSpec, *, block_items: int, clip_actions: bool
    ) -> None:
        self._name = name
        self._path = absolute(name)
        self._is_file = self._path.is_file() or self._path.suffix == ".npz"
        self._holds_items = self._is_file and not is_journal(self._path) and "n_step_return" in array_names(self._path)
        self._settings = settings
        self._spaces = spaces
        self._layout = Layout(settings.item_fields(spaces))
        self._block_items = block_items
        self._clips_actions = clip_actions
        self._clipped = 0
        self._has_logged = False

    def fewest_items(self) -> int:
        """How many items it makes, without reading it all. For steps that become sequences, it is a lower bound."""
        if self._holds_items:
            return row_count(self._path, "n_step_return")
        steps = _count_steps(self._path) if self._is_file else int(_minari_dataset(self._name).total_steps)
        windows = self._settings.windows()
        return math.ceil(steps / windows.period) if windows else steps

    def pages(self) -> Iterator[Page]:
        """Yield the items. At the first fault, raise `UsageError` with its row and cause, maybe after the last page."""
        try:
            yield from self._item_pages() if self._holds_items else self._step_pages()
        except ValueError as error:
            raise UsageError(f"nothing was imported from {self._name}: {error}") from None

    def _item_pages(self) -> Iterator[Page]:
        file = ItemFile(self._path, self._settings, self._spaces)
        yield from pack_pages(self._layout, file.pages(), self._block_items)
        if file.scale != 1:
            self._log_once(logging.INFO, f"its returns are multiplied by {file.scale:g}, for this run's reward_scale")
        elif not file.has_settings:
            self._log_once(logging.WARNING, "it does not record its agent.reward_scale, which is taken to be the run's")

    def _step_pages(self) -> Iterator[Page]:
        adder, output = self._adder()
        waiting: list[Block] = []
        for observation, step in self._time_steps():
            step.shape_rewards(self._settings.agent.shape_rewards)
            for items in adder.add(observation[None], output, step):
                waiting += items.pack(self._layout)
            if len(waiting) >= _BLOCKS_PER_PAGE:
                yield waiting, None
                waiting = []
        yield waiting + [block for items in adder.finish() for block in items.pack(self._layout)], None
        if self._clipped:
            self._log_once(logging.WARNING, f"{self._clipped:,} actions lay outside the bounds, and are clipped")

    def _adder(self) -> tuple[Adder, PolicyOutput]:
        """The run's kind of adder, and a policy's output for any step. No policy has seen them, so that is all 0."""
        agent = self._settings.agent
        zeros = np.zeros(1)
        output = PolicyOutput(zeros, zeros, zeros)
        if windows := self._settings.windows():
            states = np.zeros((1, windows.state_size))
            adder = SequenceAdder(self._spaces, windows, gamma=agent.gamma, max_share=1)
            return adder, output._replace(states=states, next_states=states)
        return NStepAdder(self._spaces, n=agent.n_step, gamma=agent.gamma, block_items=self._block_items), output

    def _time_steps(self) -> Iterator[tuple[Array, TimeStep]]:
        """Check each recorded step, and yield it as an environment would have given it, after its observation."""
        spaces = self._spaces
        boxes = BoxCheck(spaces.boxes)
        previous: RecordedStep | None = None  # None at an episode's start.
        recorded = _steps_in_file(self._path, spaces) if self._is_file else _steps_in_minari(self._name)
        for number, step in enumerate(recorded):
            try:
                unstacked = observe(spaces, step.observation, step.info, None)
                if previous is None:
                    observation = unstacked
                elif (unstacked != observe(spaces, previous.next_observation, previous.next_info, None)).any():
                    raise ValueError(
                        "obs is not the next_obs of the step before: mark where play breaks off as truncated"
                    )
                time_step = self._time_step(step, observation)
            except ValueError as error:
                raise ValueError(f"in step {number:,}, {error}") from None
            boxes.add({part.name: part.of(unstacked) for part in spaces.leaves})
            yield observation, time_step
            previous = None if time_step.ended[0] else step
            observation = time_step.observations[0, ...]
        boxes.finish()

    def _time_step(self, step: RecordedStep, observation: Array) -> TimeStep:
        action = self._action(step.action, observation)
        if np.size(step.reward) != 1:
            raise ValueError("the reward must be one number")
        is_last = bool(step.terminated or step.truncated)
        reward = reward_of(step.reward)
        following = observe(self._spaces, step.next_observation, step.next_info, observation, is_last=is_last)
        time_step = TimeStep.of(np.zeros(1, int), action[None], np.array([reward]), following[None])
        if is_last:
            time_step.end(0, following, terminated=bool(step.terminated))
        return time_step

    def _action(self, recorded: Any, observation: Array) -> Array:
        spaces = self._spaces
        try:
            return spaces.from_env(recorded, observation)
        except OutOfBoundsError as error:
            if not self._clips_actions:
                raise ValueError(f"{error}: add --clip-actions to clip it") from None
        self._clipped += 1
        return spaces.from_env(recorded, observation, clips=True)

    def _log_once(self, level: int, text: str) -> None:
        """Log a remark on the source, though it may be read twice."""
        if not self._has_logged:
            log.log(level, "%s: %s", self._name, text)
        self._has_logged = True


def _steps_in_file(path: Path, spaces: EnvironmentSpec) -> Iterator[RecordedStep]:
    parts = [*spaces.inputs, MASK] if spaces.mask == "observation" else spaces.inputs
    actions = [part.name for part in spaces.action_parts] or ["action"]
    names = [f"{role}/{part}".rstrip("/") for role in ("obs", "next_obs") for part in parts]
    names += [*actions, "reward", "terminated", "truncated"]
    if spaces.mask == "info":
        names += [MASK, f"next_{MASK}"]
    for page in _pages(path, names):
        for index in range(len(page["reward"])):
            row = nest({name: column[index] for name, column in page.items()})
            action = [page[name][index] for name in actions]
            yield RecordedStep(
                observation=_with_own_keys(row["obs"], spaces),
                info={MASK: row.get(MASK)},
                action=nested(spaces.action_parts, action) if spaces.action_parts else action[0],
                reward=row["reward"],
                next_observation=_with_own_keys(row["next_obs"], spaces),
                next_info={MASK: row.get(f"next_{MASK}")},
                terminated=row["terminated"],
                truncated=row["truncated"],
            )


def _count_steps(path: Path) -> int:
    if is_journal(path):
        return sum(len(piece) for piece in read_journal(path))
    return row_count(path, "reward") if "reward" in array_names(path) else 0


def _pages(path: Path, names: list[str]) -> Iterator[dict[str, Array]]:
    """Read these arrays of a recording, finished or not, some rows at a time."""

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
    """Put each part under the environment's own keys too. A file names it by its path, where some are escaped."""
    for path, part in spaces.inputs.items():
        if part.keys:
            branch = observation
            for key in part.keys[:-1]:
                branch = branch.setdefault(key, {})
            branch[part.keys[-1]] = look_up(observation, path.split("/"))
    return observation


def _steps_in_minari(dataset_id: str) -> Iterator[RecordedStep]:
    for episode in _minari_dataset(dataset_id).iterate_episodes():
        masks = (episode.infos or {}).get(MASK)
        for t, reward in enumerate(episode.rewards):
            yield RecordedStep(
                observation=_at(episode.observations, t),
                info={MASK: _at(masks, t)},
                action=_at(episode.actions, t),
                reward=reward,
                next_observation=_at(episode.observations, t + 1),
                next_info={MASK: _at(masks, t + 1)},
                terminated=episode.terminations[t],
                truncated=episode.truncations[t] or t + 1 == len(episode.rewards),
            )


def _minari_dataset(dataset_id: str) -> Any:
    minari = import_extra("minari", "minari")
    try:
        return minari.load_dataset(dataset_id)
    except (FileNotFoundError, ValueError, TypeError):
        raise UsageError(
            f"{dataset_id!r} is neither a file nor a Minari dataset on this machine: `minari list local` names those"
        ) from None


def _at(tree: Any, t: int) -> Any:
    """Take step `t` of each array in nested dicts and tuples."""
    if isinstance(tree, dict):
        return {key: _at(inner, t) for key, inner in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_at(inner, t) for inner in tree)
    return None if tree is None or t >= len(tree) else np.asarray(tree[t])
