"""Steps that were recorded elsewhere: in a .npz file, or in a Minari dataset."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from apex.core.actions import nested
from apex.core.arrays import Array
from apex.core.spaces import MASK, EnvironmentSpec
from apex.demos.journal import is_journal, read_journal
from apex.envs.observer import look_up
from apex.envs.registry import import_extra
from apex.errors import UsageError
from apex.replay.fields import nest
from apex.replay.npz import array_names, read_pages, row_count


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
