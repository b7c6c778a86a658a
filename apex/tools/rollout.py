"""`apex rollout`: steps Gymnasium environments as a client of a run with --env remote. It needs no torch."""

import logging
import math
import secrets
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from apex.client import Client, Episode, RefusedError, RunEndedError
from apex.config.schema import Tag
from apex.config.sections import EnvSettings
from apex.config.settings import Settings, tags_of
from apex.config.sources import Overrides
from apex.envs.failing import HangCount, RestartingEnv
from apex.envs.isolation import Env, boundary, close_all, import_user_code
from apex.envs.lookalikes import DiscreteAction
from apex.envs.make import Builder
from apex.envs.multi_agent import MultiAgentEnv
from apex.envs.native import NativeEnv
from apex.envs.registry import is_built_in
from apex.envs.sharing import refuse_shared_simulator
from apex.envs.vector import STEP_RESULTS, checked
from apex.envs.watchdog import FAILURES, Call, own_board, watchdog
from apex.errors import ApexError, UsageError
from apex.run.connecting import RunAddress

log = logging.getLogger(__name__)

_SECONDS_BEFORE_SAYING = 2.0
_SECONDS_PER_TURN = 0.25


@dataclass
class _Simulator:
    """One environment, and its episode at the client. If it fails, it is built again, and begins another."""

    env: RestartingEnv
    index: int
    client: Client
    hangs: HangCount
    greedy: bool
    episode: Episode | None = None
    is_new: bool = True
    """Whether the episode has yet to get its first action."""
    has_started: bool = False

    def start(self) -> None:
        with own_board().during(Call.NONE):
            self.episode = self.env.start(self._reset, seeded=not self.has_started)
        self.has_started = True

    def step(self, action: Any) -> bool:
        """Take an action, and tell the client what came of it. Returns whether an episode has ended."""
        assert self.episode
        self.is_new = False
        with own_board().during(Call.NONE):
            try:
                self.env.begin_step()
                returned = self.env.env.step(DiscreteAction(action) if isinstance(action, int) else action)
                self.episode.step(*checked(returned, "step", STEP_RESULTS))
            except RefusedError:
                raise
            except FAILURES as error:
                cause = self.env.explain(error)
                log.warning("environment %d failed, and is built again: %s", self.index, cause)
                self.episode.close()
                self.episode = self.env.rebuild(self._reset, cause)
                return False
        is_over = self.episode.is_over
        self.env.end_step(ends_episode=is_over)
        self.hangs.note_step(ends_episode=is_over)
        if is_over:
            self.episode = None
        return is_over

    def _reset(self, env: Env, seed: int | None) -> Episode:
        observation, info = checked(env.reset(seed=seed), "reset", ("observation", "info"))
        self.is_new = True
        try:
            return self.client.start(observation, info, greedy=self.greedy)
        except RefusedError as error:  # Another environment would not mend that.
            raise UsageError(str(error)) from None


def run_rollout(
    overrides: Overrides,
    address: RunAddress,
    stop: threading.Event,
    *,
    envs: int,
    episodes: int | None,
    greedy: bool,
    seed: int | None,
    actor: int,
) -> None:
    """Play until the run ends, or until so many `episodes` have."""
    if unread := [name for name in overrides.values if Tag.FOR_ROLLOUT not in tags_of(name)]:
        log.warning("these settings are the run's, and do nothing here: %s", ", ".join(unread))
    import_user_code(overrides.imports)
    settings = Settings.from_values({name: value for name, value in overrides.values.items() if name not in unread}).env
    hangs = HangCount(settings.id, envs=min(envs, episodes or envs))
    with ExitStack() as stack:
        built = _open_envs(settings, actor, secrets.randbits(31) if seed is None else seed, hangs, stack)
        spaces = {"observation_space": built[0].env.observation_space, "action_space": built[0].env.action_space}
        try:
            with Client(address.url, run=address.name, buffered=True, **spaces) as client:
                log.info("playing %d of %s in run %r, as %s", len(built), settings.id, address.name, client.name)
                simulators = [_Simulator(env, index, client, hangs, greedy=greedy) for index, env in enumerate(built)]
                _play(simulators, episodes or math.inf, stop, address.wait)
        except RunEndedError as error:
            log.info("%s", error)
        except ValueError as error:
            raise UsageError(str(error)) from None


def _open_envs(settings: EnvSettings, actor: int, seed: int, hangs: HangCount, stack: ExitStack) -> list[RestartingEnv]:
    builder = Builder(settings, actor=actor)
    if not is_built_in(settings):
        watchdog.watch(settings.id, settings.step_timeout)
        if hangs.envs > 1:
            refuse_shared_simulator(settings, builder.env)
    envs: list[RestartingEnv] = []
    stack.callback(lambda: close_all([each.env for each in envs]))
    with boundary.in_user_code(), own_board().during(Call.NONE):
        for index in range(hangs.envs):
            build = partial(builder.env, index)
            envs.append(RestartingEnv(settings, build, (seed + index) % 2**31, hangs, seeds_spaces=False))
    if isinstance(envs[0].env.unwrapped, MultiAgentEnv | NativeEnv):
        raise UsageError("`apex rollout` takes single environments: give PettingZoo or a VectorEnv to `apex actor`")
    return envs


def _play(simulators: list[_Simulator], episodes: float, stop: threading.Event, longest_wait: float) -> None:
    """Play so many episodes. No more are begun than that, since counting the first to end would favour short ones."""
    moved_at = time.monotonic()
    said = ""
    turn = _Turn(episodes)
    while turn.episodes_left and not stop.is_set():
        with boundary.in_user_code():
            turn = _take_turn(simulators, turn)
        waited = time.monotonic() - moved_at
        if turn.has_moved or not turn.waiting_for:
            moved_at = time.monotonic()
            said = ""
        elif waited >= longest_wait:
            raise ApexError(f"gave up waiting for {turn.waiting_for}")
        elif waited >= _SECONDS_BEFORE_SAYING and turn.waiting_for != said:
            said = turn.waiting_for
            log.info("waiting for %s", said)


@dataclass
class _Turn:
    """What came of offering each simulator one step."""

    episodes_left: float
    has_moved: bool = False
    waiting_for: str = ""


def _take_turn(simulators: list[_Simulator], last: _Turn) -> _Turn:
    turn = _Turn(last.episodes_left)
    patience = _SECONDS_PER_TURN
    for simulator in simulators:
        if simulator.episode:
            # A new episode may be waiting for a slot that only the end of another can free.
            is_optional = simulator.is_new and (last.has_moved or turn.has_moved or turn.waiting_for)
            seconds = 0 if is_optional else patience
            try:
                action = simulator.episode.action(seconds)
            except RunEndedError:
                raise
            except TimeoutError as error:
                turn.waiting_for = str(error).partition(" for ")[2]
                patience -= seconds
                continue
            turn.has_moved = True
            if simulator.step(action):
                turn.episodes_left -= 1
        if not simulator.episode and sum(bool(each.episode) for each in simulators) < turn.episodes_left:
            simulator.start()
    return turn
