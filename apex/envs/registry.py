"""Environments' ids: what an id stands for, and the id and the fingerprint of a class or function that makes one."""

import dis
import hashlib
import pickle
import re
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from apex.config.sections import OBJECT_PREFIX, REMOTE, EnvSettings
from apex.core.lazy import import_extra
from apex.envs.isolation import CodeBundle
from apex.envs.multi_agent import pettingzoo_specs
from apex.envs.pools import ENVPOOL_PREFIX, envpool_spec, is_pool, recipe_of
from apex.envs.wrappers import is_built_in_wrapper
from apex.errors import UnknownEnvError, UsageError, unknown

EnvSource = str | Callable[..., Any] | VectorEnv
Family = Literal["atari", "minatar", "other"]

_FAMILIES: dict[str, Family] = {"ALE": "atari", "MinAtar": "minatar"}
_KNOWN_PACKAGES = ("gymnasium", "ale_py", "minatar", "envpool")

_DEEPEST = 8
_INCIDENTAL = ("CACHE", "EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME")
"""Instructions that come and go with the place where the same source is compiled."""
_READS_NAME = ("LOAD_GLOBAL", "LOAD_DEREF")
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")

_registry_lock = threading.RLock()
"""Calls on several threads may give different objects one id, so they take turns."""


def family(env_id: str) -> Family:
    return _FAMILIES.get(env_id.partition("/")[0], "other")


def find_spec(env_id: str) -> EnvSpec:
    """Look an id up. It may come from Redis, so it is never taken for the name of a module to import."""
    _register(family(env_id))
    if env_id == REMOTE:
        raise UsageError(
            "with --env remote the environment is a client's, so there is none here. Name one with --env, "
            "or score the run with a client's greedy episodes"
        )
    if env_id not in gymnasium.registry:
        if env_id.startswith(ENVPOOL_PREFIX):
            return envpool_spec(env_id)
        if env_id.startswith(OBJECT_PREFIX):
            raise UsageError(
                f"this run's environment is {env_id.removeprefix(OBJECT_PREFIX)[:200]}, an object given to apex.train: "
                "pass it again as `env`. For `apex eval`, register it in a module, and use --env MODULE:ID"
            )
        multi_agent = pettingzoo_specs()
        if env_id in multi_agent:
            return multi_agent[env_id]
        for optional in _FAMILIES.values():
            with suppress(UsageError):
                _register(optional)
        known = [name for name, spec in gymnasium.registry.items() if _is_usable(name, spec)]
        raise UnknownEnvError(str(unknown("environment", env_id, [*known, *multi_agent])))
    spec = gymnasium.registry[env_id]
    if not _is_usable(env_id, spec):
        raise UsageError(f"name Atari games as ALE does now, such as 'ALE/Pong-v5', not {env_id!r}")
    return spec


def entry_point_of(spec: EnvSpec, env: EnvSettings) -> Any:
    """What builds it. Of an id that has both kinds of entry point, `env.native` chooses the vectorised one."""
    return (spec.vector_entry_point if env.native else None) or spec.entry_point or spec.vector_entry_point


def is_built_in(env: EnvSettings) -> bool:
    """Whether it is free of the user's code. Then any process can build it, and any number of it."""
    entry_point = entry_point_of(find_spec(env.id), env)
    is_known = isinstance(entry_point, str) and re.split("[.:]", entry_point)[0] in _KNOWN_PACKAGES
    return is_known and all(map(is_built_in_wrapper, env.wrappers))


def may_never_end(env: EnvSettings) -> bool:
    """Whether no time limit is known for its episodes. Atari and MinAtar games are taken to end."""
    is_wrapped = any(entry.get("name") == "TimeLimit" for entry in env.wrappers)
    has_limit = env.max_episode_steps or find_spec(env.id).max_episode_steps or is_wrapped
    return not has_limit and family(env.id) == "other"


def _is_usable(env_id: str, spec: EnvSpec) -> bool:
    """False for ALE's older ids. They imply preprocessing of their own, which apex would silently replace."""
    return family(env_id) == "atari" or not str(spec.entry_point).startswith("ale_py")


def _register(name: Family) -> None:
    if name == "atari":
        import_extra("ale_py", "atari")
    elif name == "minatar" and "MinAtar/Breakout-v0" not in gymnasium.registry:
        import_extra("minatar.gym", "minatar").register_envs()


@contextmanager
def named(env: EnvSource | None) -> Iterator[str | None]:
    """Register a class, function or `VectorEnv` for this block, and yield its id. An id is yielded as it is.

    The id comes from the object's name, so a resume with the same object finds the same id.
    """
    with _registry_lock:
        if env is None or isinstance(env, str):
            yield env
            return
        name = getattr(getattr(env, "func", env), "__name__", type(env).__name__)
        make: Any = env
        if isinstance(env, VectorEnv):
            make = recipe_of(env) if is_pool(env) else _Copies(env)
        if not callable(make) or isinstance(make, gymnasium.Env):
            raise UsageError(
                f"env is {str(env)[:100]}, but each actor builds environments of its own: pass an id, a class, "
                "or a function that makes one, such as `lambda: MyEnv(size=5)`"
            )
        env_id = OBJECT_PREFIX + (re.sub(r"\W", "", name) or "env")
        earlier = gymnasium.registry.get(env_id)
        gymnasium.registry[env_id] = EnvSpec(env_id, make)
        try:
            yield env_id
        finally:
            del gymnasium.registry[env_id]
            if earlier:
                gymnasium.registry[env_id] = earlier


class _Copies:
    """Builds copies of a `VectorEnv`, so that each actor has its own, and the caller's stays as it is."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.identity = str(env), str(env.single_observation_space), str(env.single_action_space)
        """What its fingerprint covers. Its state differs from one process to the next."""
        try:
            self._code = CodeBundle.of(env)
        except UsageError as error:
            raise UsageError(
                f"each actor needs a copy of {env}, but it cannot be copied ({error}): pass a function that makes it"
            ) from None

    def __call__(self) -> Any:
        return pickle.loads(self._code.pickled or b"")


def fingerprint(make: object) -> str:
    """A digest that tells one function that makes an environment from another.

    It covers the function's code and the values that the code reads. It is the same in a new process, and for a
    notebook's cell that was run again. A class at the top of a module counts by its name alone, as an id does.
    """
    if isinstance(make, _Copies):
        make = make.identity
    home = getattr(getattr(make, "func", make), "__module__", None)
    return hashlib.sha256(repr(_Describer(home).describe(make, ())).encode()).hexdigest()[:12]


class _Describer:
    """Turns a value into nested lists of text. Functions of modules other than `home` count by their names."""

    def __init__(self, home: str | None) -> None:
        self._home = home

    def describe(self, value: Any, path: tuple[int, ...]) -> Any:
        """`path` has the identities of the objects that led here."""
        if value is None or isinstance(value, str | bytes | int | float | complex | range | Enum | PurePath):
            return repr(value)
        if id(value) in path or len(path) > _DEEPEST:
            return _name(type(value))
        inner = partial(self.describe, path=(*path, id(value)))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            if "<locals>" not in value.__qualname__:
                return _name(value)
            return [_name(value), inner(value.__bases__), inner(_members(value))]
        if isinstance(value, FunctionType):
            if value.__module__ != self._home and "<" not in value.__qualname__:
                return _name(value)
            return [_instructions(value.__code__), inner((value.__defaults__, value.__kwdefaults__, _inputs(value)))]
        if isinstance(value, MethodType):
            return inner((value.__func__, value.__self__))
        if isinstance(value, partial):
            return inner((value.func, value.args, value.keywords))
        if isinstance(value, Mapping):
            return sorted(repr((inner(key), inner(each))) for key, each in value.items())
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(each)) for each in value)
        if isinstance(value, list | tuple):
            return [inner(each) for each in value]
        return self._describe_object(value, inner)

    def _describe_object(self, value: Any, inner: Callable[[Any], Any]) -> Any:
        """Describe an array or an instance. A lock, a logger or the like counts only by its type."""
        if hasattr(type(value), "__array__"):
            with suppress(TypeError, ValueError, RuntimeError):
                array = np.asarray(value)
                if array.dtype.hasobject:
                    return inner(array.tolist())
                return [array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
        is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        if is_standard and not isinstance(value, Namespace | SimpleNamespace):
            return [_name(type(value)), getattr(value, "__qualname__", "")]
        return [inner(type(value)), inner(_members(value))]


def _name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _members(value: Any) -> dict[str, Any]:
    """Its attributes, without those that Python adds or caches."""
    names = {*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())}
    own = (name for name in names if name == "__init__" or not name.startswith(("__", "_abc_", "_np_random")))
    return {name: getattr(value, name, None) for name in own}


def _essential(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _INCIDENTAL]


def _instructions(code: CodeType) -> list[Any]:
    """What the code does, without its file, its lines, or the places in its tables."""
    described: list[Any] = []
    for each in _essential(code):
        argument = each.argval
        if isinstance(argument, CodeType):
            argument = _instructions(argument)
        elif each.opname == "KW_NAMES":
            argument = code.co_consts[each.arg or 0]
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif each.opcode in dis.hasjrel:
            argument = None
        described.append(("LOAD_ATTR" if each.opname in _READS_ATTRIBUTE else each.opname, argument))
    return described


def _inputs(function: FunctionType) -> list[Any]:
    """The values that it reads from its closure and its module."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            scope[name] = cell.cell_contents
    return list(_read_by(function.__code__, scope))


def _read_by(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    scope = {name: value for name, value in scope.items() if name not in code.co_cellvars}
    instructions = _essential(code)
    for at, each in enumerate(instructions):
        if isinstance(each.argval, CodeType):
            yield from _read_by(each.argval, scope)
        elif each.opname in _READS_NAME and each.argval in scope:
            yield _narrowed(scope[each.argval], instructions[at + 1 :])


def _narrowed(value: Any, following: list[dis.Instruction]) -> Any:
    """Follow `args.size` or `config["size"]` to the size, so that the number of steps beside it may change."""
    if len(following) < 2:
        return value
    first, second = following[:2]
    if first.opname in _READS_ATTRIBUTE and first.argval in getattr(value, "__dict__", ()):
        member = vars(value)[first.argval]
        # A library's classes and functions are already named by the code, and move between its versions.
        if not (isinstance(value, type) or (isinstance(value, ModuleType) and callable(member))):
            return _narrowed(member, following[1:])
    is_lookup = first.opname == "LOAD_CONST" and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]")
    if is_lookup and isinstance(value, dict) and first.argval in value:
        return _narrowed(value[first.argval], following[2:])
    return value
