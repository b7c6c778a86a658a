"""Builds an actor from a run's settings, and runs it."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise

import numpy as np
import psutil

from apex.agents.exploration import rungs
from apex.agents.registry import find_encoder
from apex.config.settings import Settings
from apex.envs.registry import find_spec
from apex.launch.agents import make_agent
from apex.launch.fleet import SHARED_WEIGHTS
from apex.launch.joining import Place, beside_an_actor, envs_of, follow
from apex.launch.machine import choose_device, set_up_torch
from apex.launch.signals import LIFELINE, Stop, lifeline, report_failure
from apex.roles.actor import Actor, Lane
from apex.roles.background import Chores, InTurnExecutor
from apex.roles.follower import Follower
from apex.roles.outbox import Outbox, Sink
from apex.roles.waiting import Waiting
from apex.roles.watchdog import Watchdog, watched_start
from apex.roles.writer import Writer
from apex.roles.writer_process import WriterProcess
from apex.run.lease import Lease
from apex.run.shared_weights import SharedWeights
from apex.run.state import ACTOR, Run
from apex.store.errors import ApexError, ReplacedError
from apex.store.files import absolute

log = logging.getLogger(__name__)

_LAST_ERROR = "APEX_LAST_ERROR"
"""Carries the cause of a restart into the new process, for `apex status`."""
_HANGS = "APEX_HANGS"
"""Carries the number of hangs since the actor last finished an episode."""
_MAX_HANGS_IN_A_ROW = 4


def run_actor(place: Place, actor_id: int | None, device: str, stop: Stop) -> None:
    """Without an id it takes a free one, and another if that is taken while it is cut off."""
    choose_device(device)

    def act(run: Run) -> None:
        with open_actor(run, actor_id, stop, device=device) as actor:
            log.info("joined run %r", run.name)
            while not (stop.is_set() or actor.ending):
                actor.step()
        if actor.ending:
            log.info("the run has ended: %s", actor.ending)

    follow(place, stop, act, rejoin_after=(ReplacedError,) if actor_id is None else ())


def actor_seeds(run_seed: int, actor_id: int, starts: int, env_steps: int, count: int) -> list[int]:
    """They differ between actors, and between the starts of one actor, even if the server forgot those."""
    words = np.random.SeedSequence(run_seed, spawn_key=(actor_id, starts, env_steps)).generate_state(count)
    return [int(word) >> 1 for word in words]  # ALE takes 31 bits.


@contextmanager
def open_actor(
    run: Run, actor_id: int | None, stop: Stop, *, device: str = "cpu", serial: bool = False
) -> Iterator[Actor]:
    """On leaving, every step that the actor took is stored. A `serial` actor has no writer process."""
    settings = Settings.from_sections(run.manifest.settings)
    find_spec(settings.env.id)
    if serial and actor_id:
        settings = beside_an_actor(settings)
    find_encoder(settings.network.encoder)
    if actor_id is None:
        lease = Lease.claim_any_actor(run)
        actor_id = int(lease.member.removeprefix(ACTOR))
        log.info("took id %d", actor_id)
    else:
        lease = Lease.claim(run, f"{ACTOR}{actor_id}", stop)
    with ExitStack() as stack:
        sink: Sink = Writer(lease) if serial else WriterProcess(lease, stop)
        stack.callback(sink.close)
        executor = InTurnExecutor() if serial else ThreadPoolExecutor(2)
        shared = SharedWeights(run, int(os.environ[SHARED_WEIGHTS])) if SHARED_WEIGHTS in os.environ else None
        follower = Follower(run, patience=run.store.patience, executor=executor, shared=shared)
        torch_seed, *seeds = actor_seeds(
            settings.run.seed, actor_id, lease.starts, follower.progress.env_steps, 2 + settings.actor.envs
        )
        if not serial:
            set_up_torch(threads=settings.actor.threads, seed=torch_seed)
        with watched_start(None if serial else settings.env.step_timeout, envs=settings.actor.envs):
            lanes = _open_lanes(run, settings, actor_id, seeds, device, stack)
        with_priorities = settings.agent.first_priority == "actor"
        error = os.environ.get(_LAST_ERROR)
        watchdog = stack.enter_context(
            closing(Watchdog([lane.envs for lane in lanes], stop, timeout=settings.env.step_timeout))
        )
        actor = Actor(
            lanes=lanes,
            executor=executor,
            outbox=Outbox(sink, run.storage.layout, actor=actor_id, with_priorities=with_priorities, error=error),
            follower=follower,
            throttle=settings.throttle(),
            waiting=Waiting(sleeps=not serial, says=not serial),
            watchdog=watchdog,
            settings=settings.actor,
            clock=(lambda: 0.0) if serial else time.monotonic,
        )
        if not serial:  # There, a long step is more likely a breakpoint.
            chores = stack.enter_context(closing(Chores()))
            chores.add(lambda: watchdog.check(lambda cause: _abandon(actor, sink, stop, cause)), every=0.2)
        else:
            stop.rescues += [sink.close, actor.finish]
        try:
            yield actor
        except ApexError:
            with suppress(ApexError):  # If the writer is what failed, the first error is the one to report.
                actor.finish()
            raise
        actor.finish()


def _open_lanes(
    run: Run, settings: Settings, actor_id: int, seeds: list[int], device_name: str, stack: ExitStack
) -> list[Lane]:
    (policy_seed, *env_seeds), count, device = seeds, settings.actor.envs, choose_device(device_name)
    overlaps = device.type == "cuda" if settings.actor.overlap is None else settings.actor.overlap
    lanes = []
    for first, last in pairwise([0, count // 2, count] if overlaps and count > 1 else [0, count]):
        envs = stack.enter_context(
            closing(envs_of(run.manifest, settings, env_seeds[first:last], actor=actor_id, first_env=first))
        )
        agent = make_agent(settings, envs.spaces, device)
        ladder, every = rungs(actor=actor_id, envs=count)[first:last], settings.actor.noise_every
        policy = agent.exploring_policy(rungs=ladder, noise_every=every, seed=policy_seed + first)
        lanes.append(Lane(envs, policy, agent.adder(policy, block_items=run.storage.manifest.block_items), first))
    return lanes


def _abandon(actor: Actor, sink: Sink, stop: Stop, cause: str | None) -> None:
    """Store the steps before the one that is stuck. Then exit, or after a hang, start this command again."""
    with suppress(ApexError), closing(sink):
        actor.finish()
    if cause is None:
        os._exit(stop.exit_code)
    for child in psutil.Process().children(recursive=True):  # A simulator would keep its port.
        with suppress(psutil.Error):
            child.kill()
    hangs = 1 if actor.episodes else int(os.environ.get(_HANGS, 0)) + 1
    if hangs == _MAX_HANGS_IN_A_ROW:
        report_failure(f"{cause}, {hangs} times in a row")
        os._exit(1)
    log.warning("%s: its episode is cut, and the actor restarts", cause)
    supervised = {}
    if (descriptor := lifeline()) is not None:
        os.set_inheritable(descriptor, True)
        supervised[LIFELINE] = str(descriptor)
    os.chdir(absolute())
    os.execve(
        sys.executable,
        [sys.executable, *sys.orig_argv[1:]],
        os.environ | supervised | {_LAST_ERROR: cause, _HANGS: str(hangs)},
    )
