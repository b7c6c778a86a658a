import os
import subprocess
import sys

import gymnasium
import pytest

import apex
from apex.config.sources import Overrides
from apex.envs.registry import fingerprint, named
from apex.launch.planning import plan
from tests.support.runs import resolved

START = """
import argparse, functools, logging, threading
import gymnasium, numpy as np
class Env: pass
"""


def of_cells(*cells):
    """The fingerprint of `make`, after a notebook has run these cells."""
    scope = {"__name__": "__main__"}
    for cell in (START, *cells):
        exec(cell, scope)
    return fingerprint(scope["make"])


@pytest.mark.parametrize(
    "cell",
    [
        "make = lambda: Env(size=N)",
        "make = lambda: Env(sizeN=1)",
        "make = lambda size=N: Env(size)",
        "size = N\nmake = lambda: Env(size)",
        "size = N\nmake = lambda: [Env(size) for _ in 'a'][0]",
        "make = (lambda size: lambda: Env(size))(N)",
        "make = functools.partial(Env, size=N)",
        "config = {'size': N}\nmake = lambda: Env(**config)",
        "args = argparse.Namespace(size=N)\nmake = lambda: Env(args)",
        "walls = np.full(5000, 1); walls[2500] = N\nmake = lambda: Env(walls)",
        "def helper(): return Env(N)\nmake = lambda: helper()",
        "class EnvN: pass\nchosen = EnvN\nmake = lambda: chosen()",
        "def sized(n):\n class Sized: size = n\n return Sized\nmake = sized(N)",
        "class Maker:\n def __init__(self): self._size = N\n def make(self): pass\nmake = Maker().make",
    ],
)
def test_what_decides_the_environment_decides_the_fingerprint(cell):
    first, again, other = (of_cells(cell.replace("N", size).replace(f"{size}amespace", "Namespace")) for size in "557")
    assert first == again != other


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("make = lambda: gymnasium.make('A')", "import gymnasium\n\n\nmake = lambda: gymnasium.make( 'A' )  # Again"),
        (
            "c = {'a': 1, 'steps': 1}\nmake = lambda: Env(c['a'])",
            "c = {'a': 1, 'steps': 2}\nmake = lambda: Env(c['a'])",
        ),
        (
            "args = argparse.Namespace(a=1, steps=1)\nmake = lambda: Env(args.a)",
            "args = argparse.Namespace(a=1, steps=2)\nmake = lambda: Env(args.a)",
        ),
        ("make = Env", "class Env: mended = True\nmake = Env"),
    ],
)
def test_what_does_not_leaves_it_alone(first, second):
    assert of_cells(first) == of_cells(second)


def test_a_new_process_finds_the_same_fingerprint():
    cell = """
lock, log, tags, space = threading.Lock(), logging.getLogger(), {'a', 'b', 'c'}, gymnasium.spaces.Discrete(2)
def make(): return Env(lock, log, tags, space, object, 'a' in {'a', 'b', 'c'}, make)
"""
    program = f"{START}{cell}from apex.envs.registry import fingerprint\nprint(fingerprint(make))"
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert printed.decode().strip() == of_cells(cell)


def test_a_run_without_a_fingerprint_resumes():
    with named(lambda: gymnasium.make("CartPole-v1")) as env_id:
        stored = plan(Overrides.load(assignments=[f"env.id={env_id}"])).settings
        assert stored.env.fingerprint is None
        assert resolved(Overrides.load(flags={"env.id": env_id}), stored) == stored


def test_a_run_resumes_only_with_its_own_lambda(tmp_path):
    def train(limit, steps, **options):
        make = lambda: gymnasium.make("CartPole-v1", max_episode_steps=limit)  # noqa: E731
        return apex.train(make, steps=steps, serial=True, out=tmp_path, **options).env_steps

    first = train(5, 100)
    with pytest.raises(ValueError, match="trained on another lambda"):
        train(7, 100)
    assert first < train(5, 400) < train(7, 800, allow_change=["env.fingerprint"])


def test_allowing_another_id_allows_another_function():
    with named(lambda: gymnasium.make("CartPole-v1")) as env_id:
        stored = plan(Overrides.load(flags={"env.id": env_id})).settings
    with named(lambda: gymnasium.make("CartPole-v1", max_episode_steps=5)) as env_id:
        resumed = resolved(Overrides.load(flags={"env.id": env_id}, allowed_changes=["env.id"]), stored)
    assert resumed.env.fingerprint != stored.env.fingerprint
