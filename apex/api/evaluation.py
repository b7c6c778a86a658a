"""`apex.evaluate`: `apex eval`, as a function."""

import os
from collections.abc import Sequence
from dataclasses import fields
from numbers import Integral
from pathlib import Path

from apex.agents.devices import keeping_torch
from apex.api.caller import as_texts, stop_on_interrupt
from apex.api.results import Evaluation
from apex.envs.isolation import hosting, import_user_code
from apex.envs.registry import EnvSource, named
from apex.errors import UsageError
from apex.evaluator.build import evaluate_checkpoint
from apex.run.folder import RunFolder


def evaluate(
    folder: str | os.PathLike[str],
    env: EnvSource | None = None,
    *,
    episodes: int | None = None,
    checkpoint: str | int | None = None,
    seed: int = 0,
    device: str = "cpu",
    max_episode_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    record: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    imports: Sequence[str] = (),
) -> Evaluation:
    """Score a checkpoint of the run in `folder` without exploration, in this process.

    By default the checkpoint is the one that the run delivers, and `env` is the run's.
    """
    counts = {"episodes": (episodes, 1), "max_episode_steps": (max_episode_steps, 1), "seed": (seed, 0)}
    for name, (count, least) in counts.items():
        if not (count is None or (isinstance(count, Integral) and count >= least)):
            raise UsageError(f"{name} must be a whole number of at least {least}, not {count!r}")
    with stop_on_interrupt() as stop, named(env) as full_id, hosting(), keeping_torch():
        module, _, env_id = (full_id or "").rpartition(":")
        import_user_code([*as_texts(imports), *filter(None, [module])])
        summary = evaluate_checkpoint(
            RunFolder(Path(folder)),
            None if checkpoint is None else str(checkpoint),
            stop,
            episodes=episodes,
            seed=seed,
            device=device,
            actor=None,
            video=Path(video) if video else None,
            render=False,
            max_episode_steps=max_episode_steps,
            env=env_id,
            record=Path(record) if record else None,
            overwrite=overwrite,
        )
    assert summary, "only an interrupt stops it, and that has been raised"
    return Evaluation(**{field.name: summary[field.name] for field in fields(Evaluation)})
