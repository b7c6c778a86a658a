"""`apex.evaluate` and `apex.compare`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from apex.agents.devices import keeping_torch
from apex.api.arguments import File, as_texts, check_counts
from apex.config.settings import dotted
from apex.config.sources import normalised
from apex.core.signals import stop_on_interrupt
from apex.envs.isolation import import_user_code, isolate_global_state
from apex.envs.registry import EnvSource, named
from apex.evaluator.comparing import compare_policies
from apex.evaluator.evaluate import EvalOptions, evaluate_checkpoint
from apex.run.folder import RunFolder


@dataclass(frozen=True)
class Evaluation:
    """What `apex.evaluate` returns."""

    mean: float
    ci_low: float | None
    ci_high: float | None
    """The ends of Student's 95% interval, or None after a single episode."""
    returns: list[float]
    lengths: list[int]
    extras: dict[str, float]
    """The means of the episodes' other columns, such as info_is_success."""


def evaluate(
    folder: File,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    checkpoint: str | int | None = None,
    seed: int = 0,
    device: str = "cpu",
    max_episode_steps: int | None = None,
    video: File | None = None,
    record: File | None = None,
    overwrite: bool = False,
    imports: Sequence[str] = (),
) -> Evaluation:
    """Score a checkpoint of the run in `folder` without exploration, in this process.

    By default the checkpoint is the one that the run delivers, and `env` is the run's. `env_kwargs` and `settings`
    go on top of the run's, and make a variant of its task.
    """
    given = {"episodes": episodes, "seed": seed, "device": device, "max_episode_steps": max_episode_steps}
    with stop_on_interrupt() as stop, _evaluating(env, env_kwargs, settings, imports, given) as options:
        summary = evaluate_checkpoint(
            RunFolder(Path(folder)),
            None if checkpoint is None else str(checkpoint),
            options,
            stop,
            video=Path(video) if video else None,
            record=Path(record) if record else None,
            overwrite=overwrite,
        )
    assert summary, "only an interrupt stops it, and that has been raised"
    return Evaluation(**{field.name: summary[field.name] for field in fields(Evaluation)})


def compare(
    folders: File | Sequence[File],
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    by: Sequence[str] = (),
    episodes: int | None = None,
    checkpoint: str | int | None = None,
    seed: int = 0,
    device: str = "cpu",
    max_episode_steps: int | None = None,
    imports: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Play the runs in these folders on the same episodes. Returns the rows of `apex eval --json`, the best first."""
    given = {"episodes": episodes, "seed": seed, "device": device, "max_episode_steps": max_episode_steps}
    name = None if checkpoint is None else str(checkpoint)
    with stop_on_interrupt() as stop, _evaluating(env, env_kwargs, settings, imports, given) as options:
        return compare_policies(list(map(Path, as_texts(folders))), name, options, stop, as_texts(by))


@contextmanager
def _evaluating(
    env: EnvSource | None,
    env_kwargs: Mapping[str, Any] | None,
    settings: Mapping[str, Any] | None,
    imports: Sequence[str],
    given: dict[str, Any],
) -> Iterator[EvalOptions]:
    """Load the user's code, and shield the caller's process from what an evaluation changes."""
    check_counts(episodes=(given["episodes"], 1), max_episode_steps=(given["max_episode_steps"], 1))
    check_counts(seed=(given["seed"], 0))
    values = normalised(dotted(settings or {}) | dotted({"env.kwargs": env_kwargs or {}}))
    with named(env) as full_id, isolate_global_state(), keeping_torch():
        module, _, env_id = (full_id or "").rpartition(":")
        import_user_code([*as_texts(imports), *filter(None, [module])])
        yield EvalOptions(env=env_id, settings=values, **given)
