"""Hands what a script or a notebook has registered to the processes that it starts.

It is pickled into a file without a name, whose descriptor only those children get. None of it is ever stored.
"""

import dataclasses
import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from apex.agents.registry import find_agent, find_encoder, register_agent, register_encoder, require_traits
from apex.config.settings import Settings, Values
from apex.core.host import start_module
from apex.core.signals import REGISTERED
from apex.envs.isolation import boundary
from apex.envs.registry import family, find_spec, is_built_in
from apex.envs.settings import REMOTE
from apex.envs.wrappers import find_wrapper, is_built_in_wrapper, register_wrapper
from apex.errors import UsageError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A dataclass that is sent by value would otherwise have a copy of MISSING, which counts as a default."""

    def reducer_override(self, value: Any) -> Any:
        return (getattr, (dataclasses, "MISSING")) if value is dataclasses.MISSING else super().reducer_override(value)


def registrations(values: Values) -> list[Callable[[], None]]:
    """The calls by which another process would know the user's code that these settings name."""
    env = Settings.from_values({name: value for name, value in values.items() if name.startswith("env.")}).env
    calls = list[Callable[[], None]]()
    if env.id != REMOTE and family(env.id) == "other":  # Even one of Gymnasium's classes may have an id of the user's.
        spec = find_spec(env.id)
        if isinstance(spec.entry_point, str) and not is_built_in(dataclasses.replace(env, wrappers=[])):
            create: Any = load_env_creator(spec.entry_point)  # It may lie in `__main__`.
            spec = dataclasses.replace(spec, entry_point=create)
        calls.append(partial(_register_env, env.id, spec))
    for entry in env.wrappers:
        if not is_built_in_wrapper(entry):
            calls.append(partial(register_wrapper, entry["name"], find_wrapper(entry, ())[0]))
    if encoder := find_encoder(name := str(values.get("network.encoder", "mlp"))):
        calls.append(partial(register_encoder, name, encoder))
    if (kind := values.get("agent.kind")) and not require_traits(str(kind)).__module__.startswith("apex.agents."):
        calls.append(partial(register_agent, str(kind), find_agent(str(kind))))
    return calls


def packed(calls: list[Callable[[], None]]) -> IO[bytes]:
    """A child tries the file first, since a module that only this process can find pickles well enough."""
    try:
        _Pickler(pickled := io.BytesIO()).dump(calls)
    except Exception as error:  # The user's objects may raise anything.
        raise UsageError(f"{type(error).__name__}: {error}") from None
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    pickle.dump((sys.path, pickled.getvalue()), file)
    file.flush()
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with start_module(__name__, file.fileno(), pass_fds=[file.fileno()], start_new_session=True, **options) as trial:
        said = trial.communicate()[1].decode(errors="replace").strip()
    if trial.returncode:
        file.close()
        raise UsageError(said.rpartition("\n")[2])
    return file


def unpack(descriptor: int) -> None:
    """Several children read the file at once, so its position is left alone."""
    sys.path[:], calls = pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    os.close(descriptor)
    os.environ.pop(REGISTERED, None)
    with boundary.crossed():
        for call in pickle.loads(calls):
            call()


def _register_env(name: str, spec: EnvSpec) -> None:
    gymnasium.registry[name] = spec


if __name__ == "__main__":
    unpack(int(sys.argv.pop()))
    os._exit(0)  # A thread that the user's module has started must not hold this up.
