"""Builds an actor from a run's settings, and runs it."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from apex.actor.local_envs import LocalEnvs
from apex.actor.loop import Actor, InFlight, Limiter, OverlappingActor, ServingActor
from apex.actor.outbox import ActorStatistics, Outbox
from apex.actor.steering import SteeringClient
from apex.actor.trials import ActorPolicy, TrialClient
from apex.actor.writer import Writer, WriterProcess
from apex.agents.devices import choose_compiler, choose_device, set_up_torch
from apex.agents.exploration import ladder_positions
from apex.agents.registry import find_agent, make_agent
from apex.config.encoders import find_encoder
from apex.config.sections import REMOTE
from apex.config.settings import Settings
from apex.core.scheduler import INLINE, THREADED, BackgroundTasks, Scheduler, Waiting
from apex.core.signals import Stop
from apex.core.spaces import EnvironmentSpec
from apex.envs.arranging import is_numbered
from apex.envs.parallel import WorkerPool
from apex.envs.registry import find_spec, is_built_in
from apex.envs.vector import DoubleBufferedEnvs, VectorEnv
from apex.envs.watchdog import own_board
from apex.errors import ApexError, ReplacedError
from apex.remote.describing import describe_if_asked
from apex.remote.envs import ClientService, RemoteEnvs
from apex.remote.open_episodes import OpenEpisodes
from apex.remote.wire import Mailbox
from apex.run.connecting import RunAddress, join_run
from apex.run.demo_buffers import open_demo_buffer
from apex.run.lease import RENEW_SECONDS, Lease
from apex.run.state import ACTOR, ProgressClient, Run
from apex.run.weights import SharedWeights, WeightClient

log = logging.getLogger(__name__)

_STEPS_BETWEEN_PULLS = 256
_SECONDS_BETWEEN_PULLS = 0.5


def run_actor(
    address: RunAddress,
    actor_id: int | None,
    device: str | None,
    stop: Stop,
    *,
    shared_weights: int | None = None,
    actors_on_host: int = 1,
    steer: Sequence[str] = (),
) -> None:
    """Act until the run ends. Without an id it takes a free one, and another if that is taken while it is cut off.

    `shared_weights` is the descriptor of a file through which the actors of one machine share their downloads.
    `actors_on_host` is how many actors share this machine, this one included. `steer` names the attributes and
    methods of its environments that the run may use.
    """
    if device:
        choose_device(device)
    options: dict[str, Any] = {"device": device, "shared_weights": shared_weights, "actors_on_host": actors_on_host}

    def act(run: Run) -> None:
        with open_actor(run, actor_id, stop, steer=steer, **options) as actor:
            log.info("joined run %r", run.name)
            while not (stop.is_set() or actor.limiter.stop_reason):
                actor.step()
        if actor.limiter.stop_reason:
            log.info("the run has ended: %s", actor.limiter.stop_reason)

    describe = partial(describe_if_asked, name=address.name, actor=actor_id or 0)
    join_run(address, stop, act, rejoin_after=(ReplacedError,) if actor_id is None else (), meanwhile=describe)


@contextmanager
def open_actor(
    run: Run,
    actor_id: int | None,
    stop: Stop,
    *,
    device: str | None = None,
    scheduler: Scheduler = THREADED,
    shared_weights: int | None = None,
    actors_on_host: int = 1,
    steer: Sequence[str] = (),
) -> Iterator[Actor]:
    """Take a lease, and build an actor. On leaving, every step that it took is stored."""
    settings = Settings.from_sections(run.manifest.settings)
    if settings.env.id != REMOTE:
        find_spec(settings.env.id)  # Without the user's code, fail before taking an id.
    find_agent(settings.agent.kind)
    find_encoder(settings.network.encoder)
    if scheduler.is_inline and actor_id:
        settings = beside_an_actor(settings)
    if actor_id is None:
        lease = Lease.claim_any_actor(run)
        log.info("took id %s", lease.role.removeprefix(ACTOR))
    else:
        lease = Lease.claim(run, f"{ACTOR}{actor_id}", stop)
    with ExitStack() as stack:
        writer = _open_writer(lease, stop, scheduler, stack)
        shared = None if shared_weights is None else SharedWeights(run, shared_weights)
        place = choose_device(device or settings.actor.device)
        actor = _build(lease, settings, writer, place, scheduler, shared, actors_on_host, steer, stack)
        # On a GPU, stepping overlaps with acting, and hides it. A graph has one size, so it is no use if batches vary.
        if place.type == "cpu" and not isinstance(actor.envs, RemoteEnvs | WorkerPool):
            asked = settings.actor.compile
            if compiler := choose_compiler("acting", asked, settings, place, scheduler, lambda: not stop.is_set()):
                actor.policy.compile(stack.enter_context(closing(compiler)))
        stack.enter_context(stop.rescuing(actor.finish, writer.close))
        try:
            yield actor
            actor.await_steps()
        except ApexError:
            with suppress(ApexError):  # If the writer is what failed, the first error is the one to report.
                actor.finish()
            raise
        actor.finish()


def _build(
    lease: Lease,
    settings: Settings,
    writer: Writer | WriterProcess,
    device: torch.device,
    scheduler: Scheduler,
    shared: SharedWeights | None,
    actors_on_host: int,
    steer: Sequence[str],
    stack: ExitStack,
) -> Actor:
    run = lease.run
    actor_id = int(lease.role.removeprefix(ACTOR))
    progress = ProgressClient(run, learner_timeout=run.store.retry_timeout)
    draw_seeds = partial(actor_seeds, settings.run.seed, actor_id, lease.starts, progress.latest.env_steps)
    torch_seed, policy_seed = draw_seeds(2)
    if not scheduler.is_inline:
        set_up_torch(threads=settings.actor.threads, seed=torch_seed)

    steering = SteeringClient(run, progress, steer)
    envs: VectorEnv
    if settings.env.id == REMOTE:
        envs = remote = _open_remote_envs(run, settings, actor_id, progress, stack)
        count = settings.actor.max_open_episodes
    else:
        local = LocalEnvs(
            run.manifest,
            settings,
            actor_id,
            lambda count: draw_seeds(2 + count)[2:],
            device,
            scheduler,
            steering.steering,
        )
        envs, arrangement = local.open(actors_on_host)
        stack.enter_context(closing(envs))
        remote = None
        count = envs.spaces.native_envs or arrangement.envs * envs.spaces.agents

    agent = make_agent(settings, envs.spaces, device)
    exploring = agent.make_exploring_policy(
        positions=ladder_positions(actor=actor_id, envs=count),
        noise_every=settings.actor.noise_every * envs.turns,
        seed=policy_seed,
    )
    make_greedy = partial(agent.make_greedy_policy, epsilon=settings.eval.epsilon, seed=policy_seed + 1)
    policy = ActorPolicy(
        exploring,
        make_greedy(),
        envs=count,
        agents=envs.spaces.agents,
        episodes=settings.eval.episodes,
        can_reset=not (remote or envs.spaces.is_native),
        are_numbered=is_numbered(settings.env),
    )

    executor = scheduler.executor(2)
    pull_every = settings.actor.pull_every or _STEPS_BETWEEN_PULLS
    steps_between_pulls = pull_every if remote else max(pull_every, count)
    weights = WeightClient(
        run,
        progress,
        policy.load,
        every=pull_every,
        seconds=math.inf if settings.actor.pull_every else _SECONDS_BETWEEN_PULLS,
        clock=scheduler.clock,
        polls=steps_between_pulls < settings.actor.flush,  # Otherwise the poll after each flush will do.
        executor=executor,
        shared=shared,
    )
    trials = TrialClient(run, lease.role, progress, policy, executor)
    limiter = Limiter(
        settings.rate_limiter(),
        progress=progress,
        weights=weights,
        trials=trials,
        envs=envs,
        # An actor with clients does not sleep. It waits in `recv`, so that it can tell them what they wait for.
        waiting=Waiting(INLINE if remote else scheduler, says=not scheduler.is_inline),
        between_episodes=settings.actor.throttle_between_episodes,
        has_clients=bool(remote),
    )
    outbox = Outbox(
        writer,
        run.storage.layout,
        settings.actor,
        actor=actor_id,
        is_throttled=bool(settings.replay.least_ratio),
        with_priorities=settings.agent.first_priority == "actor" and exploring.has_values,
        evaluation_episodes=settings.eval.episodes,
        has_interventions=open_demo_buffer(run, "interventions") is not None,
        clock=scheduler.clock,
    )
    make_actor: Callable[..., Actor] = Actor
    if remote:
        make_actor = partial(ServingActor, clients=ClientService(remote, make_greedy))
    elif isinstance(envs, DoubleBufferedEnvs):
        make_actor = partial(OverlappingActor, executor=scheduler.executor())
    goals = settings.replay.goals_per_step
    return make_actor(
        envs=envs,
        limiter=limiter,
        weights=weights,
        policy=policy,
        in_flight=InFlight(count),
        shape_rewards=settings.agent.shape_rewards,
        adder=agent.make_adder(block_items=run.storage.manifest.played_items(goals), hindsight=bool(goals)),
        initial_priorities=partial(agent.make_initial_priorities, policy=exploring),
        outbox=outbox,
        trials=trials,
        steering=steering,
        statistics=ActorStatistics(envs.spaces, settings.agent.gamma),
        wants_neighbours=not (remote or envs.spaces.is_native or arrangement.workers or arrangement.envs == 1),
    )


def _open_writer(lease: Lease, stop: Stop, scheduler: Scheduler, stack: ExitStack) -> Writer | WriterProcess:
    if not scheduler.is_inline:
        return stack.enter_context(closing(WriterProcess(lease, stop)))
    writer = stack.enter_context(closing(Writer(lease)))

    def report_long_call() -> None:
        """Without a process of its own, the writer needs a thread to keep the lease while a simulator is slow."""
        if awaited := own_board().awaited:
            writer.keep_alive(awaited)

    stack.enter_context(closing(BackgroundTasks())).add(report_long_call, every=RENEW_SECONDS)
    return writer


def _open_remote_envs(
    run: Run, settings: Settings, actor_id: int, progress: ProgressClient, stack: ExitStack
) -> RemoteEnvs:
    spaces = EnvironmentSpec.from_dict(run.manifest.spaces)
    mailbox = Mailbox(run.store, run.name, f"steps:{actor_id}")
    is_raw = not settings.network.normalize_observations
    envs = RemoteEnvs(OpenEpisodes(mailbox, spaces, settings.env, settings.actor, is_raw=is_raw), spaces)
    stack.callback(lambda: envs.close(progress.latest.finished))
    return envs


def beside_an_actor(settings: Settings) -> Settings:
    """Adapt the settings for a second role in a serial run. An actor's only environment may not share a process."""
    is_alone = settings.actor.envs == 1 and not is_built_in(settings.env)
    return replace(settings, env=replace(settings.env, workers=1)) if is_alone else settings


def actor_seeds(run_seed: int, actor_id: int, starts: int, env_steps: int, count: int) -> list[int]:
    """Derive seeds that differ between actors, and between the starts of one, even if the server forgot those."""
    words = np.random.SeedSequence(run_seed, spawn_key=(actor_id, starts, env_steps)).generate_state(count)
    return [int(word) >> 1 for word in words]  # ALE takes 31 bits.
