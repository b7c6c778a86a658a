"""`apex rollout`: steps Gymnasium environments as a client of a run with --env remote. It needs no torch."""

import logging
import math
import secrets
import threading
import time
from contextlib import ExitStack, closing
from typing import Any

from apex.client import Client, Episode, RefusedError, RunEndedError
from apex.config.request import Request
from apex.config.settings import Settings
from apex.envs.convert import DiscreteAction
from apex.envs.failing import FailureCount, cause_of, refuse_if_lasting
from apex.envs.isolation import Env, boundary, close_all
from apex.envs.make import Builder
from apex.envs.multi_agent import MultiAgentEnv
from apex.envs.players import checked
from apex.envs.registry import is_built_in
from apex.envs.sharing import refuse_shared_simulator
from apex.envs.watchdog import FAILURES, Call, own_board, watchdog
from apex.errors import ApexError, UsageError
from apex.run.connecting import RunAddress
from apex.run.withheld import redact

log = logging.getLogger(__name__)

_WORTH_SAYING = 2.0
_READ = ("id", "kwargs", "wrappers", "action_masks", "max_episode_steps", "seed_limit", "info_sum", "step_timeout")


class _Simulator:
    """One environment. If it fails, its episode is cut, and it is built again."""

    def __init__(self, builder: Builder, index: int, seed: int) -> None:
        self.episode: Episode | None = None
        self.is_new = True
        self._builder, self._index, self._next_seed = builder, index, seed
        self._seed: int | None = None
        self._failures = FailureCount(builder.settings.id)
        self._step_call = Call.FIRST_STEP
        self._build()

    def start(self, client: Client, greedy: bool) -> None:
        while self.episode is None:
            try:
                (seed, self._seed), limit = (self._seed, None), self._builder.settings.seed_limit
                seed = seed if seed is None or limit is None else seed % limit if limit else None
                with boundary.crossed(), own_board().during(Call.FIRST_RESET):
                    observation, info = checked(self.env.reset(seed=seed), "reset", ("observation", "info"))
                self.episode, self.is_new = client.start(observation, info, greedy=greedy), True
            except FAILURES as error:
                self._rebuild(error)

    def step(self, action: Any) -> bool:
        """Returns whether an episode has ended. It is called inside the boundary."""
        assert self.episode
        self.is_new = False
        try:
            with own_board().during(self._step_call):
                returned = self.env.step(DiscreteAction(action) if isinstance(action, int) else action)
            self._step_call = Call.STEP
            self.episode.step(*returned)
        except FAILURES as error:
            self._rebuild(error)
            return False
        self._failures.steps += 1
        if self.episode.is_over:
            self.episode = None
            self._failures.note_episode()
        return self.episode is None

    def close(self) -> None:
        close_all([self.env])

    def _build(self) -> None:
        with boundary.crossed(), own_board().during(Call.BUILD):
            self.env: Env = self._builder.env(self._index)
        self._seed = self._next_seed % 2**31
        self._next_seed += 1 << 20

    def _rebuild(self, error: BaseException) -> None:
        if isinstance(error, RefusedError):
            raise error
        refuse_if_lasting(self._builder.settings.id, error)
        cause = redact(cause_of(error), self._builder.settings.kwargs, self._builder.settings.wrappers)
        self._failures.note_failure(cause)
        log.warning("environment %d failed, and is built again: %s", self._index, cause)
        if self.episode:
            self.episode.close()
        self.episode = None
        self.close()
        self._build()


def run_rollout(
    request: Request,
    address: RunAddress,
    stop: threading.Event,
    *,
    envs: int,
    episodes: int | None,
    greedy: bool,
    seed: int | None,
    actor: int,
) -> None:
    """Until the run ends, or so many `episodes` have."""
    if unread := [name for name in request.values if name.split(".")[:2] not in (["env", each] for each in _READ)]:
        log.warning("these settings are the run's, and do nothing here: %s", ", ".join(unread))
    request.import_code()
    settings = Settings.from_values({name: value for name, value in request.values.items() if name not in unread}).env
    builder = Builder.of(settings, render=False, actor=actor, asks_method=settings.action_masks)
    seed = secrets.randbits(31) if seed is None else seed
    with ExitStack() as stack:
        count = min(envs, episodes or envs)
        if not is_built_in(settings):
            watchdog.watch(settings.id, settings.step_timeout)
            if count > 1:
                refuse_shared_simulator(settings, builder.env)
        own_board().resets_alone = count > 1
        simulators = [stack.enter_context(closing(_Simulator(builder, index, seed + index))) for index in range(count)]
        if isinstance((env := simulators[0].env).unwrapped, MultiAgentEnv):
            raise UsageError("`apex rollout` takes Gymnasium environments: give a PettingZoo one to `apex actor`")
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        try:
            with Client(address.url, run=address.name, **spaces) as client:
                log.info("playing %d of %s in run %r, as %s", count, settings.id, address.name, client.name)
                _play(client, simulators, episodes or math.inf, greedy, stop, address.wait)
        except RunEndedError as error:
            log.info("%s", error)
        except ValueError as error:
            raise UsageError(str(error)) from None


def _play(
    client: Client, simulators: list[_Simulator], episodes: float, greedy: bool, stop: threading.Event, wait: float
) -> None:
    """No more episodes are begun than are wanted, since counting the first to end would favour short ones."""
    moved_at, said, has_moved = time.monotonic(), "", False
    while episodes and not stop.is_set():
        reason, patience, had_moved, has_moved = "", 0.25, has_moved, False
        with boundary.crossed():
            for simulator in simulators:
                if simulator.episode:
                    # A new episode may be waiting for a slot that only the end of another can free.
                    seconds = 0 if simulator.is_new and (had_moved or has_moved or reason) else patience
                    try:
                        action = simulator.episode.action(seconds)
                    except RunEndedError:
                        raise
                    except TimeoutError as error:
                        reason, patience = str(error).partition(" for ")[2], patience - seconds
                        continue
                    episodes, has_moved = episodes - simulator.step(action), True
                if not simulator.episode and sum(bool(each.episode) for each in simulators) < episodes:
                    simulator.start(client, greedy)
        if has_moved or not reason:
            moved_at, said = time.monotonic(), ""
        elif (waited := time.monotonic() - moved_at) >= wait:
            raise ApexError(f"gave up waiting for {reason}")
        elif waited >= _WORTH_SAYING and reason != said:
            log.info("waiting for %s", said := reason)
