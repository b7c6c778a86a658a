"""Scores a checkpoint, or a live run's weights, in environments of its own."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from apex.actor.local_envs import builder_of, envs_of
from apex.actor.steering import SteeringClient
from apex.agents.devices import choose_device, set_up_torch
from apex.agents.policy import Policy
from apex.agents.registry import make_agent
from apex.config.sections import OBJECT_PREFIX
from apex.config.settings import Settings, Values
from apex.core.files import absolute
from apex.core.scheduler import BackgroundTasks, Waiting
from apex.core.scores import evaluation_row, metric_values, summarise, with_interval
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import Episode
from apex.demos.recording import StepsFile
from apex.envs.arranging import Arrangement, arranged, is_numbered
from apex.envs.make import probe
from apex.envs.registry import find_spec, is_built_in, may_never_end
from apex.envs.steering import Steering
from apex.envs.vector import LockstepEnvs
from apex.errors import ApexError, UsageError
from apex.evaluator.play import EndlessEpisodeError, play
from apex.report.screen import Screen, Video, Window
from apex.run.checkpoints import Checkpoint
from apex.run.connecting import RunAddress, join_run
from apex.run.folder import RunFolder
from apex.run.lease import RENEW_SECONDS, Lease
from apex.run.manifest import RunManifest
from apex.run.state import ACTOR, EVALUATOR, ProgressClient, Run
from apex.run.steering import SteeringFile
from apex.run.weights import WeightClient

log = logging.getLogger(__name__)

_MAX_ENVS = 16
_DEFAULT_EVERY = 50_000
_ENDLESS_STEPS = 100_000


@dataclass(frozen=True)
class EvalOptions:
    """How `apex eval` plays. What is unset is taken from the run."""

    episodes: int | None = None
    seed: int = 0
    device: str = "cpu"
    actor: int | None = None
    """What "$actor" stands for in the environment's arguments."""
    max_episode_steps: int | None = None
    env: str = ""
    """The id of another environment. It gets the run's wrappers, but not the arguments of the run's own."""
    settings: Values = field(default_factory=dict)
    """They go on top of the run's, and make a variant of its task."""
    horizon: int | None = None
    """Episodes are cut at so many steps."""
    is_compared: bool = False
    """Whether each episode has a seed of its own, and no steering, so that any policy gets the same ones."""
    steer: Sequence[str] = ()
    """For a live run: the attributes and methods of the environments that it may use."""

    def __post_init__(self) -> None:
        for name in self.settings:
            if not name.startswith(("env.", "atari.", "eval.")):
                raise UsageError(f"{name} cannot change an evaluation: only those of env, atari and eval can")
        if "env.id" in self.settings:
            raise UsageError("name another environment with --env, or `env`")


class Evaluator:
    """Scores a run's greedy `policy`. It always plays the same seeded episodes, so that scores can be compared."""

    def __init__(self, manifest: RunManifest, options: EvalOptions, steering: Steering | None = None) -> None:
        self.settings = settings = settings_for(manifest, options)
        self._steering = steering
        self._manifest = manifest
        self._episodes = options.episodes or settings.eval.episodes
        self.has_own_simulators = is_numbered(settings.env, by="$actor") or is_numbered(settings.env)
        """Whether each environment finds a simulator by its number. There are then only as many as an actor has."""
        is_like_an_actor = self.has_own_simulators or settings.env.native
        self._width = min(self._episodes, settings.usual_envs if is_like_an_actor else _MAX_ENVS)
        seed_count = self._episodes if options.is_compared and not settings.env.native else self._width
        self._seeds = [int(word) >> 1 for word in np.random.SeedSequence(options.seed).generate_state(seed_count)]
        agent = make_agent(settings, EnvironmentSpec.from_dict(manifest.spaces), choose_device(options.device))
        self.policy = agent.make_greedy_policy(epsilon=settings.eval.epsilon, seed=options.seed)

    def make_envs(self, actor: int, *, render: bool = False) -> LockstepEnvs:
        """Build the environments for the first seeds.

        A user's simulator may have one world per process, so no more of them share a process than in training.
        """
        settings = self.settings
        make = partial(envs_of, self._manifest, actor=actor, steering=self._steering)
        if is_built_in(settings.env):
            return make(settings, self._seeds[: self._width], render=render)
        if render:  # Environments that are shown have no workers.
            return make(settings, self._seeds[:1], render=True)

        def build(arrangement: Arrangement) -> LockstepEnvs:
            as_arranged = replace(settings, env=arrangement.apply(settings.env))
            return make(as_arranged, self._seeds[: arrangement.envs], room=arrangement.room)

        return arranged(build, settings, builder_of(self._manifest, settings, actor=actor), most=self._width)

    def play(
        self, envs: LockstepEnvs, env_steps: int, on_step: Callable[[bool], bool], record: StepsFile | None = None
    ) -> list[Episode] | None:
        """Play the episodes, of a policy that has trained for `env_steps`. The rest is as for the function `play`.

        Without a time limit, an episode is taken for endless once it is long, and longer than all of training.
        """
        longest = max(_ENDLESS_STEPS, env_steps) if may_never_end(self.settings.env) else None
        return play(
            envs, self.policy, self._episodes, on_step=on_step, seeds=self._seeds, longest=longest, record=record
        )


def evaluate_checkpoint(
    folder: RunFolder,
    name: str | None,
    options: EvalOptions,
    stop: threading.Event,
    *,
    video: Path | None = None,
    render: bool = False,
    record: Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Score a checkpoint, or return None if stopped. A video or window shows the first environment's episodes."""
    checkpoint = folder.checkpoints.load(name)
    horizon = options.horizon or horizon_of(folder, checkpoint, options)
    set_up_torch(threads=checkpoint.manifest.settings["actor"]["threads"], seed=options.seed)
    evaluator = Evaluator(
        checkpoint.manifest, replace(options, horizon=horizon), _steering_of(folder, checkpoint, options)
    )
    evaluator.policy.load(checkpoint.policy)
    settings = evaluator.settings
    actor = options.actor
    if actor is None:
        actor = _id_beside_actors(folder) if evaluator.has_own_simulators else 0

    with ExitStack() as stack:
        file = stack.enter_context(closing(StepsFile(record))) if record else None
        envs = stack.enter_context(closing(evaluator.make_envs(actor, render=bool(video or render))))
        fps = 15 if envs.spaces.frames_per_step > 1 else 30
        screens: list[Screen] = []
        if video:
            screens.append(stack.enter_context(closing(Video(absolute(video), fps, overwrite=overwrite))))
        if render:
            screens.append(stack.enter_context(closing(Window(settings.env.id, fps))))

        def on_step(first_is_playing: bool) -> bool:
            if first_is_playing:
                for screen in screens:
                    screen.show(envs.render())
            return not stop.is_set()

        episodes = evaluator.play(envs, checkpoint.counters.env_steps, on_step, file)
    if episodes is None:
        return None

    values = metric_values(episodes, settings.eval.metric)
    mean, low, high = with_interval(values)
    return {
        "env": settings.env.id,
        "learner_steps": checkpoint.counters.learner_steps,
        "score": {"metric": settings.eval.metric, "mean": mean, "ci_low": low, "ci_high": high, "values": values},
        "horizon": horizon if any(episode.length == horizon for episode in episodes) else None,
        **summarise(episodes),
    }


def follow_weights(
    address: RunAddress,
    options: EvalOptions,
    stop: threading.Event,
    report: Callable[[dict[str, Any]], None],
    *,
    every: int | None = None,
) -> None:
    """Score the published weights whenever a live run passes a multiple of `every` steps, and `report` each row."""
    set_up_torch(threads=1, seed=options.seed)

    def follow(run: Run) -> None:
        progress = ProgressClient(run, learner_timeout=run.store.retry_timeout)
        steering = SteeringClient(run, progress, options.steer)
        evaluator = Evaluator(run.manifest, options, steering.steering)
        actor = _free_id(run) if options.actor is None else options.actor
        interval = every or evaluator.settings.eval.every or _DEFAULT_EVERY
        with ExitStack() as stack:
            lease = Lease.claim(run, EVALUATOR, stop)
            stack.callback(lease.release)
            tasks = stack.enter_context(closing(BackgroundTasks()))
            tasks.add(lambda: lease.report({}), every=RENEW_SECONDS)

            def keep_going(_: bool) -> bool:
                tasks.poll()
                return not stop.is_set()

            for env_steps, learner_steps in _load_when_due(run, progress, evaluator.policy, interval, stop):
                steering.refresh()
                try:
                    with closing(evaluator.make_envs(actor)) as envs:
                        episodes = evaluator.play(envs, env_steps, keep_going)
                except EndlessEpisodeError as error:
                    log.warning("this evaluation is left out, since %s", error)
                    continue
                if episodes:
                    row = {"env_steps": env_steps, "learner_steps": learner_steps, **evaluation_row(episodes)}
                    lease.report({}, stream="evaluations", events=[row])
                    report(row)

    join_run(address, stop, follow)


def _load_when_due(
    run: Run, progress: ProgressClient, policy: Policy, every: int, stop: threading.Event
) -> Iterator[tuple[int, int]]:
    """Load the newest weights each time an evaluation is due, and yield their counts of steps and of updates."""
    weights = WeightClient(run, progress, policy.load)
    waiting = Waiting(says=False)
    earlier = run.latest_events("evaluations", 1)
    evaluated_at = earlier[0].data["env_steps"] if earlier else 0
    while not (stop.is_set() or progress.latest.finished):
        latest = progress.poll()
        is_due = latest.env_steps // every > evaluated_at // every
        has_new_weights = latest.weights_version not in (0, weights.version)
        if is_due and has_new_weights:
            weights.wait_for_latest()
            evaluated_at = latest.env_steps
            yield evaluated_at, weights.learner_steps
        else:
            waiting.on("the next evaluation to be due")


def settings_for(manifest: RunManifest, options: EvalOptions) -> Settings:
    """The run's settings, with the environment and the time limit of this evaluation."""
    trained = Settings.from_sections(manifest.settings)
    other = {"env.id": options.env, "env.kwargs": {}} if options.env not in ("", trained.env.id) else {}
    settings = Settings.from_values(trained.values() | other | options.settings)
    env = settings.env
    if env.native and (other or options.env.startswith(OBJECT_PREFIX)):  # This one may be ordinary.
        spaces, _ = probe(replace(env, native=False), settings.atari, actor=options.actor or 0)
        env = replace(env, native=spaces.is_native)
    registered_limit = find_spec(env.id).max_episode_steps
    limit = options.max_episode_steps or env.max_episode_steps
    if horizon := options.horizon:
        limit = min(horizon, limit or registered_limit or horizon)
    return replace(settings, env=replace(env, max_episode_steps=limit))


def _steering_of(folder: RunFolder, checkpoint: Checkpoint, options: EvalOptions) -> Steering:
    """The commands under which the run has scored the checkpoint. They would undo a variant, which gets none."""
    commands = SteeringFile(folder.steering).read()[: checkpoint.score.steered if checkpoint.score else None]
    is_other_env = options.env not in ("", checkpoint.manifest.settings["env"]["id"])
    has_arguments = any(name.startswith(("env.kwargs", "env.wrappers")) for name in options.settings)
    if commands and (options.is_compared or is_other_env or has_arguments):
        log.warning("%s was steered, but is played here in the environment as it is built", folder.path.name)
        return Steering()
    return Steering(commands=commands)


def horizon_of(folder: RunFolder, checkpoint: Checkpoint, options: EvalOptions) -> int | None:
    """The steps over which the run has scored its policies, if it had to cut their episodes and is not told better."""
    if options.max_episode_steps or "env.max_episode_steps" in options.settings:
        return None
    if "eval.horizon" in options.settings:
        return settings_for(checkpoint.manifest, options).eval.horizon
    score = checkpoint.score
    best = folder.checkpoints.path("best")
    if score is None and best.is_file():
        score = Checkpoint.read(best, header_only=True).score
    return checkpoint.manifest.settings["eval"]["horizon"] or (score.horizon if score else None)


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
    live_roles = run.live_roles()
    return next(number for number in count() if f"{ACTOR}{number}" not in live_roles)
