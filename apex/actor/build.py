"""Builds an actor from a run's settings, and runs it."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from apex.actor.candidate import ActorPolicy
from apex.actor.compiling import compiling
from apex.actor.env_groups import EnvGroup, EnvGroups, Group
from apex.actor.environments import beside_an_actor, envs_of
from apex.actor.gate import RealTimeGate, ServingGate, ThrottleGate
from apex.actor.loop import STAGES, Actor
from apex.actor.outbox import Outbox, Sink
from apex.actor.remote import RemoteGroup
from apex.actor.statistics import ActorStatistics
from apex.actor.trials import TrialClient
from apex.actor.writer import Writer
from apex.actor.writer_process import WriterProcess
from apex.agents.devices import choose_device, set_up_torch
from apex.agents.exploration import ladder_positions
from apex.agents.registry import find_agent, find_encoder
from apex.config.settings import Settings
from apex.core.scheduler import INLINE, THREADED, BackgroundTasks, InlineExecutor, Stopwatch, Waiting
from apex.core.signals import Stop
from apex.core.spaces import EnvironmentSpec
from apex.envs.goals import Hindsight
from apex.envs.registry import find_spec
from apex.envs.settings import REMOTE
from apex.envs.watchdog import own_board
from apex.errors import ApexError, ReplacedError
from apex.remote.describing import describe_if_asked
from apex.remote.mailbox import Mailbox
from apex.remote.open_episodes import OpenEpisodes
from apex.run.connecting import RunAddress, join_run
from apex.run.demo_buffers import open_kept
from apex.run.lease import RENEW_SECONDS, Lease
from apex.run.state import ACTOR, ProgressClient, Run
from apex.run.weights import SharedWeights, WeightClient

log = logging.getLogger(__name__)


def run_actor(
    address: RunAddress, actor_id: int | None, device: str | None, stop: Stop, *, shared_weights: int | None = None
) -> None:
    """Without an id it takes a free one, and another if that is taken while it is cut off."""
    if device:
        choose_device(device)

    def act(run: Run) -> None:
        with open_actor(run, actor_id, stop, device=device, shared_weights=shared_weights) as actor:
            log.info("joined run %r", run.name)
            while not (stop.is_set() or actor.gate.ending):
                actor.step()
        if actor.gate.ending:
            log.info("the run has ended: %s", actor.gate.ending)

    describe = partial(describe_if_asked, name=address.name, actor=actor_id or 0)
    join_run(address, stop, act, rejoin_after=(ReplacedError,) if actor_id is None else (), meanwhile=describe)


def actor_seeds(run_seed: int, actor_id: int, starts: int, env_steps: int, count: int) -> list[int]:
    """They differ between actors, and between the starts of one actor, even if the server forgot those."""
    words = np.random.SeedSequence(run_seed, spawn_key=(actor_id, starts, env_steps)).generate_state(count)
    return [int(word) >> 1 for word in words]  # ALE takes 31 bits.


@contextmanager
def open_actor(
    run: Run,
    actor_id: int | None,
    stop: Stop,
    *,
    device: str | None = None,
    serial: bool = False,
    shared_weights: int | None = None,
) -> Iterator[Actor]:
    """On leaving, every step that the actor took is stored. A `serial` actor has no writer process and no threads."""
    settings = Settings.from_sections(run.manifest.settings)
    if not (is_remote := settings.env.id == REMOTE):
        find_spec(settings.env.id)  # Without the user's code, fail before taking an id.
    find_agent(settings.agent.kind)
    find_encoder(settings.network.encoder)
    if serial and actor_id:
        settings = beside_an_actor(settings)
    if actor_id is None:
        lease = Lease.claim_any_actor(run)
        actor_id = int(lease.member.removeprefix(ACTOR))
        log.info("took id %d", actor_id)
    else:
        lease = Lease.claim(run, f"{ACTOR}{actor_id}", stop)
    with ExitStack() as stack:
        sink: Sink = Writer(lease) if serial else WriterProcess(lease, stop)
        stack.callback(sink.close)
        if isinstance(sink, Writer):
            _report_long_calls(sink, stack)
        progress = ProgressClient(run, patience=run.store.patience)
        torch_seed, *seeds = actor_seeds(
            settings.run.seed, actor_id, lease.starts, progress.latest.env_steps, 2 + settings.actor.envs
        )
        if not serial:
            set_up_torch(threads=settings.actor.threads, seed=torch_seed)
        place = choose_device(device or settings.actor.device)
        groups: Sequence[Group]
        if is_remote:
            groups = [_open_slots(run, settings, actor_id, seeds[0], place, stack, progress)]
        else:
            groups = _open_groups(run, settings, actor_id, seeds, place, stack, serial=serial)
        # On a GPU, stepping overlaps with acting, and hides it. Clients' batches vary, and a graph has one size.
        if place.type == "cpu" and not is_remote:
            policies, asked = [group.policy for group in groups], settings.actor.compile
            stack.enter_context(
                compiling(
                    "acting", policies, settings, place, asked=asked, wait=lambda: not stop.is_set(), serial=serial
                )
            )
        actor = _assemble(run, settings, actor_id, groups, progress, sink, serial=serial, shared_weights=shared_weights)
        stack.enter_context(stop.rescuing(actor.finish, sink.close))
        try:
            yield actor
        except ApexError:
            with suppress(ApexError):  # If the writer is what failed, the first error is the one to report.
                actor.finish()
            raise
        actor.finish()


def _report_long_calls(writer: Writer, stack: ExitStack) -> None:
    """A serial actor has no writer process to keep its lease, and to tell `apex status` what it waits for."""

    def report() -> None:
        if awaited := own_board().awaited:
            writer.keep_alive(awaited)

    tasks = BackgroundTasks()
    tasks.add(report, every=RENEW_SECONDS)
    stack.callback(tasks.close)


def _open_groups(
    run: Run,
    settings: Settings,
    actor_id: int,
    seeds: list[int],
    device: torch.device,
    stack: ExitStack,
    *,
    serial: bool,
) -> list[EnvGroup]:
    """A `serial` run keeps its environments in this process, where a debugger can reach them."""
    (policy_seed, *env_seeds), count = seeds, settings.actor.envs
    overlaps = device.type == "cuda" if settings.actor.overlap is None else settings.actor.overlap
    groups, goals = [], settings.replay.goals_per_step
    options: dict[str, Any] = {
        "timed": not serial,
        "hindsight": Hindsight(goals, settings.agent.n_step) if goals else None,
    }
    for first, last in pairwise([0, count // 2, count] if overlaps and count > 1 else [0, count]):
        envs = envs_of(run.manifest, settings, env_seeds[first:last], actor=actor_id, first_env=first, **options)
        stack.callback(envs.close)
        agent = settings.make_agent(envs.spaces, device)
        rows, every = envs.spaces.agents, settings.actor.noise_every
        positions = ladder_positions(actor=actor_id, envs=count * rows)[first * rows : last * rows]
        policy = agent.make_exploring_policy(positions=positions, noise_every=every, seed=policy_seed + first)
        adder = agent.make_adder(policy, block_items=run.storage.manifest.played_items(goals), hindsight=bool(goals))
        greedy = agent.make_greedy_policy(epsilon=settings.eval.epsilon, seed=policy_seed + first + 1)
        both = ActorPolicy(
            policy, greedy, slots=len(positions), agents=rows, episodes=settings.eval.episodes, can_reset=True
        )
        groups.append(EnvGroup(envs, both, adder, first * rows))
    return groups


def _open_slots(
    run: Run,
    settings: Settings,
    actor_id: int,
    seed: int,
    device: torch.device,
    stack: ExitStack,
    progress: ProgressClient,
) -> RemoteGroup:
    agent = settings.make_agent(spaces := EnvironmentSpec.from_dict(run.manifest.spaces), device)
    positions = ladder_positions(actor=actor_id, envs=settings.actor.max_open_episodes)
    policy = agent.make_exploring_policy(positions=positions, noise_every=settings.actor.noise_every, seed=seed)
    adder = agent.make_adder(policy, block_items=run.storage.manifest.block_items)
    episodes = OpenEpisodes(Mailbox(run.store, run.name, f"steps:{actor_id}"), spaces, settings)
    stack.callback(lambda: episodes.close(progress.latest.finished))
    greedy = partial(agent.make_greedy_policy, epsilon=settings.eval.epsilon, seed=seed + 1)
    both = ActorPolicy(
        policy, greedy(), slots=len(positions), agents=1, episodes=settings.eval.episodes, can_reset=False
    )
    return RemoteGroup(episodes, spaces, both, adder, greedy)


def _assemble(
    run: Run,
    settings: Settings,
    actor_id: int,
    each_group: Sequence[Group],
    progress: ProgressClient,
    sink: Sink,
    *,
    serial: bool,
    shared_weights: int | None,
) -> Actor:
    executor = InlineExecutor() if serial else ThreadPoolExecutor(3)
    groups = EnvGroups(each_group, executor)
    weights = WeightClient(
        run,
        progress,
        groups.load,
        every=settings.actor.pull_every,
        polls=settings.actor.pull_every < settings.actor.flush,  # Otherwise the poll after each flush will do.
        executor=executor,
        shared=None if shared_weights is None else SharedWeights(run, shared_weights),
    )
    trials = TrialClient(run, f"{ACTOR}{actor_id}", progress, groups, executor)
    first, between_episodes = each_group[0], settings.actor.throttle_between_episodes
    parts = (
        settings.throttle(),
        progress,
        weights,
        trials,
        Waiting(THREADED if not serial and isinstance(first, EnvGroup) else INLINE, says=not serial),
    )
    gate = (
        RealTimeGate(*parts, first.envs) if isinstance(first, EnvGroup) and between_episodes else ThrottleGate(*parts)
    )
    if isinstance(first, RemoteGroup):
        gate = first.gate = ServingGate(*parts, starts_only=between_episodes)
    outbox = Outbox(
        sink,
        run.storage.layout,
        settings,
        actor=actor_id,
        with_priorities=settings.agent.first_priority == "actor" and first.policy.exploring.has_values,
        close_blocks=groups.close_blocks,
        clock=(lambda: 0.0) if serial else time.monotonic,
        has_interventions=open_kept(run, "interventions") is not None,
    )
    behaviour = ActorStatistics(
        EnvironmentSpec.from_dict(run.manifest.spaces), settings.agent.gamma, settings.agent.shape_rewards
    )
    return Actor(gate, weights, trials, groups, outbox, behaviour, Stopwatch(*STAGES))
