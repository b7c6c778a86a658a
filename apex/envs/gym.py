"""Gymnasium and PettingZoo environments, stepped one after another."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import gymnasium
import numpy as np

from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import TimeStep
from apex.envs.convert import NotFiniteError
from apex.envs.failing import FailureCount, HangCount, cause_of, old_api, one_simulator, refuse_if_lasting
from apex.envs.goals import Hindsight
from apex.envs.isolation import Env, Generators, boundary, close_all
from apex.envs.multi_agent import MultiAgentEnv, WorldPlayer
from apex.envs.players import EnvAdapter, SinglePlayer, Truncating
from apex.envs.settings import EnvSettings
from apex.envs.watchdog import FAILURES, Call, Hung, own_board, watchdog
from apex.errors import ApexError, UsageError
from apex.run.withheld import redact

log = logging.getLogger(__name__)

_OLD_API = ("must return (", "values to unpack (expected 5, got 4)")
_SEED_HINT = "; if its seed is the cause, set env.seed_limit"
_QUICK_RESET_SECONDS = 1.0
_QUICK_RESETS = 10
"""After so many in a row, resets are taken to need no person."""


class GymEnvs:
    """An environment that raises, hangs or returns something unusable, loses its episode and is built again."""

    spaces: EnvironmentSpec
    observations: Array

    def __init__(
        self,
        settings: EnvSettings,
        build: Callable[[int], Env],
        *,
        seeds: list[int],
        release: Callable[[list[Env]], None] = close_all,
        is_built_in: bool = False,
        hindsight: Hindsight | None = None,
        neighbours: int = 0,
    ) -> None:
        """`build` takes the environment's index. One that `is_built_in` is known to need no boundary and no watchdog.

        `neighbours` counts the environments that this process has besides these.
        """
        self._name = settings.id
        self._settings = settings
        self._build = build
        self._release = release
        self._seeds = list(seeds)
        self._generators = None if is_built_in else Generators(seeds[0])
        self._failures = [FailureCount(settings.id) for _ in seeds]
        self._hangs = HangCount(settings.id, envs=len(seeds) + neighbours)
        self._board = own_board()
        self._is_alone = len(seeds) + neighbours == 1
        self._quick_resets = 0
        self._step_call = Call.FIRST_STEP
        self._cuts: set[int] = set()
        self._envs: list[Env] = []
        if not is_built_in:
            watchdog.watch(settings.id, settings.step_timeout)
        try:
            for index in range(len(seeds)):
                with self._crossing():
                    self._envs.append(self._first_build(index))
            refuse_one_object(settings.id, self._envs)
            self._players: list[EnvAdapter] = [
                WorldPlayer(settings)
                if isinstance(env.unwrapped, MultiAgentEnv)
                else SinglePlayer(settings, hindsight, seed)
                for env, seed in zip(self._envs, seeds, strict=True)
            ]
            self._start_all(seeded=True)
        except BaseException:
            release(self._envs)
            raise

    def step(self, actions: Array) -> TimeStep:
        outcome = TimeStep(np.empty_like(self.observations), np.zeros(len(self.observations)), {}, [])
        chosen = actions.tolist()
        with self._crossing():
            for index in range(len(self._envs)):
                self._step_one(index, chosen, outcome)
        self._cuts.clear()
        self._hangs.note_step(ends_episode=bool(outcome.episodes))
        self.observations = outcome.observations
        return outcome

    def cut(self, env: int) -> None:
        self._cuts.add(env)

    def restart(self, seeds: list[int] | None = None) -> None:
        self._cuts.clear()
        if seeds:
            self._seeds, self._generators = list(seeds), self._generators and Generators(seeds[0])
        self._start_all(seeded=bool(seeds))

    def render(self) -> Array:
        try:
            with self._crossing():
                self._board.enter(Call.RENDER)
                image: Array = np.asarray(self._envs[0].render())
        except Hung as hang:
            raise ApexError(f"{self._name} cannot render: {cause_of(hang)}") from None
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self._name} cannot render: {error}") from None
        if image.ndim != 3:
            raise UsageError(f"{self._name} does not render RGB images")
        return (255 * image).astype(np.uint8) if image.dtype.kind == "f" else image

    def close(self) -> None:
        envs, self._envs = self._envs, []
        self._release(envs)

    @contextmanager
    def _crossing(self) -> Iterator[None]:
        """Around calls of the simulator. Each is entered on the board, and lasts until the next, or until this ends."""
        with boundary.crossed(self._generators) if self._generators else nullcontext():
            try:
                yield
            finally:
                self._board.enter(Call.NONE)

    def _first_build(self, index: int) -> Env:
        """A build that raises is an error, and one that hangs is tried again."""
        while True:
            try:
                self._board.enter(Call.BUILD)
                return self._build(index)
            except FAILURES as error:
                if not _hang_in(error):
                    raise
                log.warning("%s is built again: %s", self._name, self._cause(error))

    def _step_one(self, index: int, actions: list[object], outcome: TimeStep) -> None:
        first, failures = index * self.spaces.agents, outcome.failures
        rows = range(first, first + self.spaces.agents)
        env = Truncating(self._envs[index]) if index in self._cuts else self._envs[index]
        try:
            self._board.enter(self._step_call)
            is_over = self._players[index].step(env, first, actions, self.observations, outcome)
            self._step_call = Call.STEP
            self._failures[index].steps += 1
            if is_over:
                failures = outcome.reset_failures
                self._failures[index].note_episode()
                outcome.observations[first : rows.stop] = self._reset(index, Call.RESET)
        except FAILURES as error:
            cause = self._cause(error)
            failures.update((row, cause) for row in rows if row not in outcome.idle)
            outcome.observations[first : rows.stop] = self._rebuild(index, cause)

    def _start_all(self, *, seeded: bool) -> None:
        with self._crossing():
            rows = [row for index in range(len(self._envs)) for row in self._start(index, seeded)]
        self.spaces, self.observations = self._players[0].spaces, np.array(rows)

    def _start(self, index: int, seeded: bool) -> Array:
        try:
            return self._reset(index, Call.FIRST_RESET, self._seeds[index] if seeded else None)
        except FAILURES as error:
            cause = self._cause(error)
            log.warning("a reset of %s failed, so it is built again: %s", self._name, cause)
            return self._rebuild(index, cause)

    def _reset(self, index: int, call: Call, seed: int | None = None) -> Array:
        env, limit = self._envs[index], self._settings.seed_limit
        if seed is not None and self._generators:  # Some environments sample from their spaces.
            for offset, name in enumerate(("observation_space", "action_space"), 1):
                getattr(env.unwrapped, name, getattr(env, name)).seed(seed + offset)
        if seed is not None and limit is not None:
            seed = seed % limit if limit else None
        # An environment that needs a person, such as a robot, has a process to itself.
        self._board.resets_alone = not self._is_alone or self._quick_resets >= _QUICK_RESETS
        self._board.enter(call)
        began = time.monotonic()
        observations = self._players[index].reset(env, seed)
        self._quick_resets = self._quick_resets + 1 if time.monotonic() - began < _QUICK_RESET_SECONDS else 0
        return observations

    def _cause(self, error: BaseException) -> str:
        refuse_if_lasting(self._name, error)
        hang = _hang_in(error)
        cause = redact(cause_of(hang or error), self._settings.kwargs, self._settings.wrappers)
        if hang:
            self._hangs.note_hang(cause)
            self._quick_resets = 0
        if self._step_call is Call.FIRST_STEP and any(words in cause for words in _OLD_API):
            raise old_api(self._name) from error
        return cause

    def _rebuild(self, index: int, cause: str) -> Array:
        is_open = True
        while True:
            self._failures[index].note_failure(cause)
            self._board.enter(Call.BUILD)
            if is_open:
                close_all([self._envs[index]])
            # A new seed, or a deterministic environment would run into the same failure.
            self._seeds[index], is_open = int(np.random.default_rng(self._seeds[index]).integers(2**31)), False
            try:
                self._envs[index], is_open = self._build(index), True
                return self._reset(index, Call.FIRST_RESET, self._seeds[index])
            except FAILURES as error:
                may_be_seed = is_open and self._settings.seed_limit is None and not isinstance(error, NotFiniteError)
                cause = self._cause(error) + _SEED_HINT * may_be_seed


def refuse_one_object(name: str, envs: list[Env]) -> None:
    """Raises if two of `envs` are one object, whatever wrappers are around it."""
    cores = [env.unwrapped for env in envs]
    cores = [
        getattr(core.parallel, "unwrapped", core.parallel) if isinstance(core, MultiAgentEnv) else core
        for core in cores
    ]
    if len(set(map(id, cores))) < len(cores):
        raise one_simulator(name, f"two of them are the same {type(cores[0]).__name__} object")


def _hang_in(error: BaseException) -> Hung | None:
    """A builder puts whatever is raised in it into an error of its own."""
    return next((each for each in (error, error.__cause__) if isinstance(each, Hung)), None)
