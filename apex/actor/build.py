"""Builds an actor from a run's settings, and runs it."""

import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise

import numpy as np
import torch

from apex.actor.env_groups import EnvGroup, EnvGroups
from apex.actor.gate import RealTimeGate, ThrottleGate
from apex.actor.loop import STAGES, Actor
from apex.actor.outbox import Outbox, Sink
from apex.actor.writer import Writer
from apex.actor.writer_process import WriterProcess
from apex.agents.devices import choose_device, set_up_torch
from apex.agents.exploration import ladder_positions
from apex.agents.registry import find_agent, find_encoder
from apex.config.settings import Settings
from apex.envs.registry import find_spec
from apex.errors import ApexError, ReplacedError
from apex.run.lease import Lease
from apex.run.shared_weights import SharedWeights
from apex.run.state import ACTOR, Run
from apex.runtime.background import InlineExecutor
from apex.runtime.compiling import compiling
from apex.runtime.connecting import RunAddress, join_run
from apex.runtime.environments import beside_an_actor, envs_of
from apex.runtime.progress import ProgressClient
from apex.runtime.signals import Stop
from apex.runtime.stopwatch import Stopwatch
from apex.runtime.waiting import Waiting
from apex.runtime.weights import SHARED_WEIGHTS, WeightClient

log = logging.getLogger(__name__)


def run_actor(address: RunAddress, actor_id: int | None, device: str | None, stop: Stop) -> None:
    """Without an id it takes a free one, and another if that is taken while it is cut off."""
    if device:
        choose_device(device)

    def act(run: Run) -> None:
        with open_actor(run, actor_id, stop, device=device) as actor:
            log.info("joined run %r", run.name)
            while not (stop.is_set() or actor.gate.ending):
                actor.step()
        if actor.gate.ending:
            log.info("the run has ended: %s", actor.gate.ending)

    join_run(address, stop, act, rejoin_after=(ReplacedError,) if actor_id is None else ())


def actor_seeds(run_seed: int, actor_id: int, starts: int, env_steps: int, count: int) -> list[int]:
    """They differ between actors, and between the starts of one actor, even if the server forgot those."""
    words = np.random.SeedSequence(run_seed, spawn_key=(actor_id, starts, env_steps)).generate_state(count)
    return [int(word) >> 1 for word in words]  # ALE takes 31 bits.


@contextmanager
def open_actor(
    run: Run, actor_id: int | None, stop: Stop, *, device: str | None = None, serial: bool = False
) -> Iterator[Actor]:
    """On leaving, every step that the actor took is stored. A `serial` actor has no writer process and no threads."""
    settings = Settings.from_sections(run.manifest.settings)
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
        progress = ProgressClient(run, patience=run.store.patience)
        torch_seed, *seeds = actor_seeds(
            settings.run.seed, actor_id, lease.starts, progress.latest.env_steps, 2 + settings.actor.envs
        )
        if not serial:
            set_up_torch(threads=settings.actor.threads, seed=torch_seed)
        place = choose_device(device or settings.actor.device)
        groups = _open_groups(run, settings, actor_id, seeds, place, stack, serial=serial)
        if place.type == "cpu":  # On a GPU, stepping overlaps with acting, and hides it.
            policies, asked = [group.policy for group in groups], settings.actor.compile
            stack.enter_context(
                compiling(
                    "acting", policies, settings, place, asked=asked, wait=lambda: not stop.is_set(), serial=serial
                )
            )
        actor = _assemble(run, settings, actor_id, groups, progress, sink, serial=serial)
        stack.enter_context(stop.rescuing(actor.finish, sink.close))
        try:
            yield actor
        except ApexError:
            with suppress(ApexError):  # If the writer is what failed, the first error is the one to report.
                actor.finish()
            raise
        actor.finish()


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
    """In a `serial` run, a long step is more likely a breakpoint than a hang."""
    (policy_seed, *env_seeds), count = seeds, settings.actor.envs
    overlaps = device.type == "cuda" if settings.actor.overlap is None else settings.actor.overlap
    groups = []
    for first, last in pairwise([0, count // 2, count] if overlaps and count > 1 else [0, count]):
        envs = envs_of(run.manifest, settings, env_seeds[first:last], actor=actor_id, first_env=first, timed=not serial)
        stack.callback(envs.close)
        agent = settings.make_agent(envs.spaces, device)
        positions, every = ladder_positions(actor=actor_id, envs=count)[first:last], settings.actor.noise_every
        policy = agent.make_exploring_policy(positions=positions, noise_every=every, seed=policy_seed + first)
        adder = agent.make_adder(policy, block_items=run.storage.manifest.block_items)
        groups.append(EnvGroup(envs, policy, adder, first))
    return groups


def _assemble(
    run: Run,
    settings: Settings,
    actor_id: int,
    each_group: list[EnvGroup],
    progress: ProgressClient,
    sink: Sink,
    *,
    serial: bool,
) -> Actor:
    executor = InlineExecutor() if serial else ThreadPoolExecutor(2)
    groups = EnvGroups(each_group, executor)
    weights = WeightClient(
        run,
        progress,
        groups.load,
        every=settings.actor.pull_every,
        polls=settings.actor.pull_every < settings.actor.flush,  # Otherwise the poll after each flush will do.
        executor=executor,
        shared=SharedWeights(run, int(os.environ[SHARED_WEIGHTS])) if SHARED_WEIGHTS in os.environ else None,
    )
    parts = settings.throttle(), progress, weights, Waiting(sleeps=not serial, says=not serial)
    gate = (
        RealTimeGate(*parts, each_group[0].envs) if settings.actor.throttle_between_episodes else ThrottleGate(*parts)
    )
    outbox = Outbox(
        sink,
        run.storage.layout,
        settings,
        actor=actor_id,
        with_priorities=settings.agent.first_priority == "actor" and each_group[0].policy.has_values,
        close_blocks=groups.close_blocks,
        clock=(lambda: 0.0) if serial else time.monotonic,
    )
    return Actor(gate, weights, groups, outbox, Stopwatch(*STAGES))
