"""What the way through Redis costs a client, on loopback. The actor has trained weights, and no learner or throttle."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import gymnasium

from apex.client import Client
from apex.run.state import Run, RunProgress, read_manifest
from apex.store.connection import Store
from apex.store.server import LocalServer
from scripts.benchmark.measure import Results
from tests.support.servers import free_port

ENV = "CartPole-v1"
_SETTINGS = ("replay.samples_per_insert=0", "run.steps=1e12", "actor.envs=64", "actor.compile=false")


def clients(results: Results) -> None:
    port = free_port()
    url, seconds = f"redis://127.0.0.1:{port}", 3 * results.seconds
    with LocalServer({"port": str(port), "bind": "127.0.0.1"}), tempfile.TemporaryDirectory() as folder:
        for name, env in (("local", ENV), ("remote", "remote")):
            with _running(url, name, ["actor"], *[["rollout"]] * (name == "remote")), closing(Store(url)) as store:
                settings = [f"--env={env}", f"--out={folder}/{name}", *(f"--set={each}" for each in _SETTINGS)]
                with _running(url, name, ["learner", *settings]):
                    _wait_until(store, name, lambda progress: progress.learner_steps > 500)
        with _running(url, "remote", ["actor"]):
            turns = results.take_turns({"ours": partial(_median_wait, url, seconds)})
        results.add("One episode, from observation to action", "ms", turns["ours"])
        local = partial(_steps_per_second, url, "local", seconds, [["actor"]])
        remote = partial(_steps_per_second, url, "remote", seconds, [["actor"], *[["rollout", "--envs=16"]] * 4])
        turns = results.take_turns({"ours": remote, "local": local}, warms_up=False)
        results.add("Four clients with 16 episodes each", "steps/s", turns["ours"], "a local actor", turns["local"])


@contextmanager
def _running(url: str, name: str, *commands: list[str]) -> Iterator[None]:
    variables = os.environ | {"APEX_REDIS_URL": url, "APEX_RUN": name}
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        for command in commands:
            process = subprocess.Popen([sys.executable, "-m", "apex", *command], env=variables, **quiet)
            stack.enter_context(process)
            stack.callback(process.terminate)
        yield


def _wait_until(store: Store, name: str, condition: Callable[[RunProgress], bool]) -> None:
    deadline = time.monotonic() + 120
    while not (read_manifest(store, name) and condition(Run.open(store, name).progress())):
        assert time.monotonic() < deadline, f"the run {name!r} does not move"
        time.sleep(0.2)


def _median_wait(url: str, seconds: float) -> float:
    env, waits = gymnasium.make(ENV), []
    with Client(url, run="remote", observation_space=env.observation_space, action_space=env.action_space) as client:
        (episode := client.start(*env.reset())).action(120)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            outcome, began = env.step(episode.action()), time.perf_counter()
            episode.step(*outcome)
            if episode.is_over:
                episode = client.start(*env.reset())
            episode.action(10)
            waits.append(time.perf_counter() - began)
    return 1000 * statistics.median(waits)


def _steps_per_second(url: str, name: str, seconds: float, commands: list[list[str]]) -> float:
    with closing(Store(url)) as store:
        goal = (run := Run.open(store, name)).progress().env_steps + 30_000
        with _running(url, name, *commands):
            _wait_until(store, name, lambda progress: progress.env_steps > goal)
            first = run.progress()
            time.sleep(seconds)
            last = run.progress()
    return (last.env_steps - first.env_steps) / (last.now - first.now)
