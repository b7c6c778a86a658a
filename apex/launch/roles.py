"""A role of a run: what a launcher is told of it, the user's code that it needs, and the function that runs it."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, Literal, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from apex.agents.registry import find_agent, register_agent
from apex.config.agents import find_agent_spec
from apex.config.encoders import find_encoder, register_encoder
from apex.config.resolving import RunSpec
from apex.config.sections import REMOTE
from apex.config.settings import Settings, Values
from apex.core.process import Parent, Subprocess
from apex.core.signals import Stop
from apex.envs.isolation import CodeBundle, boundary
from apex.envs.registry import entry_point_of, family, find_spec, is_built_in
from apex.envs.watchdog import watchdog
from apex.envs.wrappers import find_wrapper, is_built_in_wrapper, register_wrapper
from apex.errors import ApexError, UsageError
from apex.launch.command import importing_torch
from apex.run.connecting import RunAddress
from apex.run.folder import RunFolder
from apex.run.state import ACTOR, LEARNER
from apex.run.status import NoProgressError


@dataclass(frozen=True, kw_only=True)
class RoleSpec:
    """All that a role needs besides the user's code. It is plain JSON, and means the same on any host.

    The URL may hold a password, so a launcher must keep the spec off command lines.
    """

    role: Literal["learner", "actor"]
    url: str
    run_name: str
    wait: float | None = None
    """How many seconds to wait for the server or the learner. None is for ever."""
    needs_workers: bool = False
    """Whether a simulator has hung its predecessor, so that the environments must step in worker processes."""

    actor_id: int | None = None
    """An actor without one takes a free one."""
    device: str | None = None
    """For an actor's policy, in place of the run's `actor.device`."""
    actors_on_host: int = 1
    """How many actors share this one's host, itself included."""
    steer: Sequence[str] = ()
    """The attributes and methods of an actor's environments that the run may use."""

    run: dict[str, Any] | None = None
    """The run that a learner is to create or resume, as `RunSpec.to_dict` gives it."""
    folder: str | None = None
    seconds_used: float | None = None
    """For a learner that is restarted: how much of the time limit has passed."""
    expects_steps: bool = True
    """Whether the learner fails if its time limit comes before any new step."""

    @classmethod
    def at(cls, address: RunAddress, role: Literal["learner", "actor"]) -> Self:
        wait = None if address.wait == math.inf else address.wait
        return cls(role=role, url=address.url, run_name=address.name, wait=wait)

    @property
    def address(self) -> RunAddress:
        return RunAddress(self.url, self.run_name, math.inf if self.wait is None else self.wait)

    @property
    def name(self) -> str:
        """What the role is called in the log. Unless it is an actor without an id, its lease has that name too."""
        if self.role == "learner":
            return LEARNER
        return "actor" if self.actor_id is None else f"{ACTOR}{self.actor_id}"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


def run_role(spec: RoleSpec, code: CodeBundle, stop: Stop, *, shared_weights: int | None = None) -> None:
    """Play the role in this process, until its run ends or `stop` is set.

    `shared_weights` is the descriptor of a file through which the actors of one host share their downloads.
    """
    started = None if spec.seconds_used is None else time.monotonic() - spec.seconds_used
    if spec.needs_workers:
        watchdog.needs_workers = True
    install_code(code)
    if spec.role == "learner":
        _run_learner(spec, stop, started)
    else:
        with importing_torch():
            from apex.actor.build import run_actor

        run_actor(
            spec.address,
            spec.actor_id,
            spec.device,
            stop,
            shared_weights=shared_weights,
            actors_on_host=spec.actors_on_host,
            steer=spec.steer,
        )


def _run_learner(spec: RoleSpec, stop: Stop, started: float | None) -> None:
    with importing_torch():
        from apex.learner.build import run_learner
        from apex.learner.ranks import Ranks

    assert spec.run and spec.folder
    run = RunSpec.from_dict(spec.run)
    try:
        run_learner(run, spec.address, RunFolder(Path(spec.folder)), stop, Ranks(), started=started)
    except NoProgressError:
        if spec.expects_steps:
            raise


def bundle_code(values: Values, imports: Sequence[str]) -> CodeBundle:
    """Bundle what this process has registered for these settings. Raises `UsageError` if a child cannot load it."""
    calls = _registrations(values)
    if not calls:
        return CodeBundle(tuple(imports))
    code = CodeBundle.of(calls)
    # A module that only this process can find pickles well enough, so a child has to try.
    with Subprocess(_try_to_install, code, stdout=DEVNULL, stderr=DEVNULL) as trial:
        try:
            trial.result()
        except ApexError as error:
            raise UsageError(str(error)) from None
    return replace(code, imports=tuple(imports))


def _registrations(values: Values) -> list[Callable[[], None]]:
    """Return the calls by which another process would come to know the user's code that these settings name."""
    env = Settings.from_values({name: value for name, value in values.items() if name.startswith("env.")}).env
    calls = list[Callable[[], None]]()
    if env.id != REMOTE and family(env.id) == "other":  # Even one of Gymnasium's classes may have an id of the user's.
        spec = find_spec(env.id)
        if isinstance(entry_point := entry_point_of(spec, env), str) and not is_built_in(replace(env, wrappers=[])):
            name = "entry_point" if entry_point == spec.entry_point else "vector_entry_point"
            loaded: dict[str, Any] = {name: load_env_creator(entry_point)}  # It may lie in `__main__`.
            spec = replace(spec, **loaded)
        calls.append(partial(_register_env, env.id, spec))
    for entry in env.wrappers:
        if not is_built_in_wrapper(entry):
            calls.append(partial(register_wrapper, entry["name"], find_wrapper(entry, ())[0]))
    encoder_name = str(values.get("network.encoder", "mlp"))
    if encoder := find_encoder(encoder_name):
        calls.append(partial(register_encoder, encoder_name, encoder))
    kind = str(values.get("agent.kind", ""))
    if kind and not find_agent_spec(kind).is_built_in:
        calls.append(partial(register_agent, kind, find_agent(kind)))
    return calls


def _register_env(name: str, spec: EnvSpec) -> None:
    gymnasium.registry[name] = spec


def install_code(code: CodeBundle) -> None:
    """Import the bundle's modules, and make its registrations."""
    for register in code.load() or ():
        with boundary.in_user_code():
            register()


def _try_to_install(_: Parent, code: CodeBundle) -> None:
    try:
        install_code(code)
    except Exception as error:  # The user's modules may raise anything.
        raise UsageError(f"{type(error).__name__}: {error}") from None
