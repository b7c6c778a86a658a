"""Scores a checkpoint, or follows a live run's weights."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from apex.actor.build import envs_of
from apex.agents.devices import choose_device, set_up_torch
from apex.agents.policy import Policy
from apex.config.settings import Settings
from apex.core.arrays import WEIGHTS_PREFIX, with_prefix
from apex.core.files import absolute
from apex.core.scheduler import BackgroundTasks, Waiting
from apex.core.scores import metric_values, summarise, with_interval
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import Episode
from apex.demos.recording import StepsFile
from apex.envs.registry import find_spec, is_built_in, may_never_end
from apex.errors import ApexError, UsageError
from apex.evaluator.loop import Evaluator
from apex.evaluator.scoring import play
from apex.report.screen import Screen, Video, Window
from apex.run.checkpoints import Checkpoint
from apex.run.connecting import RunAddress, join_run
from apex.run.folder import RunFolder
from apex.run.lease import RENEW_SECONDS, Lease
from apex.run.manifest import RunManifest
from apex.run.state import ACTOR, EVALUATOR, ProgressClient, Run
from apex.run.weights import WeightClient

log = logging.getLogger(__name__)

_MAX_ENVS = 16
_DEFAULT_EVERY = 50_000
_ENDLESS_STEPS = 100_000


def evaluate_checkpoint(
    folder: RunFolder,
    name: str | None,
    stop: threading.Event,
    *,
    episodes: int | None,
    seed: int,
    device: str,
    actor: int | None,
    video: Path | None,
    render: bool,
    max_episode_steps: int | None = None,
    env: str = "",
    record: Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Returns None if it was stopped. A video or window shows the first environment's episodes."""
    checkpoint = folder.checkpoints.load(name)
    horizon = None if max_episode_steps else _horizon(folder, checkpoint)
    settings = _for_evaluation(checkpoint.manifest, env, max_episode_steps, horizon)
    episodes = episodes or settings.eval.episodes
    seeds, is_shown = _seeds(seed, episodes, settings), bool(video or render)
    if actor is None:
        actor = _id_beside_actors(folder) if _is_placed(settings) else 0
    with ExitStack() as stack:
        file = stack.enter_context(closing(StepsFile(record))) if record else None
        first_seeds = seeds[: _at_once(settings, is_shown=is_shown)]
        envs = envs_of(checkpoint.manifest, settings, first_seeds, render=is_shown, actor=actor)
        stack.callback(envs.close)
        fps = 15 if envs.spaces.frames_per_step > 1 else 30
        screens: list[Screen] = []
        if video:
            screens.append(stack.enter_context(closing(Video(absolute(video), fps, overwrite=overwrite))))
        if render:
            screens.append(stack.enter_context(closing(Window(settings.env.id, fps))))
        set_up_torch(threads=settings.actor.threads, seed=seed)
        policy = _greedy_policy(envs.spaces, settings, device, seed)
        policy.load(with_prefix(checkpoint.tensors, WEIGHTS_PREFIX))

        def on_step(first_is_playing: bool) -> bool:
            for screen in screens if first_is_playing else ():
                screen.show(envs.render())
            return not stop.is_set()

        longest = _longest(settings, checkpoint.counters.env_steps)
        played = play(envs, policy, episodes, on_step=on_step, seeds=seeds, longest=longest, record=file)
    if played is None:
        return None
    mean, low, high = with_interval(metric_values(played, settings.eval.metric))
    return {
        "env": settings.env.id,
        "learner_steps": checkpoint.counters.learner_steps,
        "score": {"metric": settings.eval.metric, "mean": mean, "ci_low": low, "ci_high": high},
        "horizon": horizon if any(episode.length == horizon for episode in played) else None,
        **summarise(played),
    }


def follow_weights(
    address: RunAddress,
    stop: threading.Event,
    report: Callable[[dict[str, Any]], None],
    *,
    seed: int,
    **how: Any,
) -> None:
    """`how` is as for `open_evaluator`."""
    set_up_torch(threads=1, seed=seed)

    def evaluate(run: Run) -> None:
        with open_evaluator(run, stop, seed=seed, **how) as evaluator:
            while not (stop.is_set() or evaluator.ending):
                if row := evaluator.step():
                    report(row)

    join_run(address, stop, evaluate)


@contextmanager
def open_evaluator(
    run: Run,
    stop: threading.Event,
    *,
    episodes: int | None = None,
    every: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    actor: int | None = None,
    max_episode_steps: int | None = None,
    env: str = "",
) -> Iterator[Evaluator]:
    """Every evaluation plays the same seeded episodes, so that two differ by their weights alone."""
    settings = _for_evaluation(run.manifest, env, max_episode_steps)
    episodes = episodes or settings.eval.episodes
    seeds = _seeds(seed, episodes, settings)
    policy = _greedy_policy(EnvironmentSpec.from_dict(run.manifest.spaces), settings, device, seed)
    actor = _free_id(run) if actor is None else actor
    lease, tasks = Lease.claim(run, EVALUATOR, stop), BackgroundTasks()
    tasks.add(lambda: lease.report({}), every=RENEW_SECONDS)

    def keep_going(_: bool) -> bool:
        tasks.poll()
        return not stop.is_set()

    def evaluate(env_steps: int) -> list[Episode] | None:
        with closing(envs_of(run.manifest, settings, seeds[: _at_once(settings)], actor=actor)) as envs:
            return play(envs, policy, episodes, on_step=keep_going, seeds=seeds, longest=_longest(settings, env_steps))

    try:
        yield Evaluator(
            lease=lease,
            progress=(progress := ProgressClient(run, patience=run.store.patience)),
            weights=WeightClient(run, progress, policy.load),
            evaluate=evaluate,
            waiting=Waiting(says=False),
            every=every or settings.eval.every or _DEFAULT_EVERY,
        )
    finally:
        tasks.close()
        lease.release()


def _greedy_policy(spaces: EnvironmentSpec, settings: Settings, device: str, seed: int) -> Policy:
    agent = settings.make_agent(spaces, choose_device(device))
    return agent.make_greedy_policy(epsilon=settings.eval.epsilon, seed=seed)


def _horizon(folder: RunFolder, checkpoint: Checkpoint) -> int | None:
    """The one over which the run has scored its policies, if it had to cut their episodes."""
    best = folder.checkpoints.path("best")
    score = checkpoint.score or (Checkpoint.read(best, header_only=True).score if best.is_file() else None)
    return checkpoint.manifest.settings["eval"]["horizon"] or (score.horizon if score else None)


def _for_evaluation(
    manifest: RunManifest, env_id: str, max_episode_steps: int | None, horizon: int | None = None
) -> Settings:
    """Another environment gets the run's wrappers, but not the arguments of the run's own."""
    settings = Settings.from_sections(manifest.settings)
    env = replace(settings.env, id=env_id, kwargs={}) if env_id not in ("", settings.env.id) else settings.env
    registered_limit = find_spec(env.id).max_episode_steps
    limit = max_episode_steps or env.max_episode_steps
    if horizon:
        limit = min(horizon, limit or registered_limit or horizon)
    return replace(settings, env=replace(env, max_episode_steps=limit))


def _longest(settings: Settings, env_steps: int) -> int | None:
    """Without a time limit, an episode is taken for endless once it is longer than all of training, and long."""
    return max(_ENDLESS_STEPS, env_steps) if may_never_end(settings.env) else None


def _at_once(settings: Settings, *, is_shown: bool = False) -> int:
    """A simulator may have one world per process, so no more share one than in training. Shown ones have no workers."""
    if is_built_in(settings.env):
        return _MAX_ENVS
    return max(1, settings.actor.envs // (settings.env.workers or 1)) if is_shown else settings.actor.envs


def _is_placed(settings: Settings) -> bool:
    return any(word in str((settings.env.kwargs, settings.env.wrappers)) for word in ("$actor", "$env"))


def _id_beside_actors(folder: RunFolder) -> int:
    """An id whose simulators no actor of this folder's run is using."""
    if not folder.is_in_use_by("learner"):
        return 0
    address = RunAddress.find(os.environ.get("APEX_REDIS_URL"), None, folder.path, wait=0)
    try:
        with closing(address.connect()) as store:
            return _free_id(address.open(store))
    except ApexError as error:
        raise UsageError(f"cannot tell which simulators the run is using ({error}): name free ones with --id") from None


def _free_id(run: Run) -> int:
    members = run.members()
    return next(number for number in count() if f"{ACTOR}{number}" not in members)


def _seeds(seed: int, episodes: int, settings: Settings) -> list[int]:
    """Environments that are told their place have a simulator each, so there are no more than an actor has."""
    envs = min(episodes, settings.actor.envs if _is_placed(settings) else _MAX_ENVS)
    return [int(word) >> 1 for word in np.random.SeedSequence(seed).generate_state(envs)]
