"""How much sooner more simulators bring a good policy, and what an actor makes of slow and uneven ones."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import gymnasium
from matplotlib.figure import Figure

from apex.actor.build import open_actor
from apex.actor.local_envs import envs_of
from apex.agents.devices import choose_device, set_up_torch
from apex.agents.registry import make_agent
from apex.config.sections import EnvSettings
from apex.config.settings import Settings
from apex.core.signals import Stop
from apex.envs.isolation import import_user_code, isolate_global_state
from apex.errors import NotFoundError
from apex.evaluator.play import play
from apex.run.state import Run
from apex.store.connection import Store
from apex.store.server import LocalServer
from scripts.benchmark.measure import Results, paused
from scripts.benchmark.peers import Worker
from scripts.benchmark.runs import bench
from scripts.benchmark.training import fill_cache

SIMULATOR = str(Path(__file__).parent / "workers" / "slow_simulator.py")
SEEDS = (0, 1, 2)
GOALS = {"CartPole-v1": 475, "Pendulum-v1": -200, "Acrobot-v1": -100, "LunarLander-v3": 200}
TASKS = ("CartPole-v1", "Pendulum-v1")
EPISODES = {"Pendulum-v1": (30, 100)}
"""How many reach the goal first, and how many confirm it, if not 10 and 30. A pendulum's return follows its start."""
PATIENCE = 2.5
"""A peer is stopped after this many times apex's median."""
BY_HAND = {
    "16 simulators": ["actor.envs=16"],
    "64 at a ratio of 32": ["actor.envs=64", "replay.samples_per_insert=32"],
}
MOST_SECONDS = {1: 1500, 16: 300, 64: 300}
"""A run of the curve is stopped after this long, by its count of simulators."""


class Finish(NamedTuple):
    seconds: float
    """From the first step until the learner had published weights that reach the goal."""
    steps: int
    updates: int
    simulators: int
    is_solved: bool = True
    """If not, the run was stopped, and its time is only a lower bound."""


def curve(results: Results) -> None:
    """Time 1, 16 and 64 simulators that wait 100 ms a step, and draw the curve into runs/scaling.png."""
    curves: dict[str, dict[int, list[Finish]]] = {task: {} for task in TASKS}
    for task, finishes in curves.items():
        fill_cache(task)
        for count, limit in MOST_SECONDS.items():
            # One simulator leaves the cores nearly idle, so that all seeds can run at once.
            with ThreadPoolExecutor(len(SEEDS) if count == 1 else 1) as threads:
                run = partial(solve, task, 0.1, [f"actor.envs={count}"], limit=limit)
                finishes[count] = list(threads.map(run, SEEDS))
            seconds, alone = ([finish.seconds for finish in finishes[each]] for each in (count, 1))
            results.add(f"{task}, {count} at 100 ms", "s", seconds, "one", alone, is_time=True)
            results.rows[-1]["finishes"] = [finish._asdict() for finish in finishes[count]]
    draw(curves, Path("runs/scaling.png"))


def draw(curves: dict[str, dict[int, list[Finish]]], path: Path) -> None:
    """`curves` has each seed's finish, by task and by count of simulators."""
    figure = Figure(figsize=(3.8 * len(curves), 3.2), layout="constrained")
    for axes, (task, finishes) in zip(figure.subplots(1, len(curves), sharey=True), curves.items(), strict=True):
        counts = list(finishes)
        medians = [median(finish.seconds for finish in each) for each in finishes.values()]
        axes.loglog(counts, [medians[0] / count for count in counts], "--", color="grey", label="in proportion")
        axes.loglog(counts, medians, color="C0", label="median")
        for is_solved, style, label in ((True, "C0.", "a seed"), (False, "C3^", "stopped unsolved")):
            points = [(n, each.seconds) for n in counts for each in finishes[n] if each.is_solved == is_solved]
            if points:
                axes.loglog(*zip(*points, strict=True), style, label=label)
        axes.set(title=f"{task}, to a score of {GOALS[task]}", xlabel="simulators of 100 ms a step", ylabel="seconds")
        axes.set_xticks(counts, map(str, counts))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.label_outer()
        axes.legend(frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def plain_command(results: Results) -> None:
    """Time the plain command at 20 ms a step, against settings by hand and against Stable-Baselines3."""
    for task in TASKS:
        fill_cache(task)
        finishes = [solve(task, 0.02, [], seed) for seed in SEEDS]
        seconds = [finish.seconds for finish in finishes]
        simulators = int(median(finish.simulators for finish in finishes))
        title = f"{task} at 20 ms, on the {simulators} that apex chose"
        for name, assignments in BY_HAND.items():
            theirs = [solve(task, 0.02, assignments, seed).seconds for seed in SEEDS]
            results.add(title, "s", seconds, name, theirs, is_time=True)
        limit = PATIENCE * median(seconds)
        for algorithm in ("PPO", "DQN" if task == "CartPole-v1" else "SAC"):
            with closing(Worker("sb3")) as sb3:
                results.versions["SB3"] = sb3.version
                ask = partial(sb3.ask, "scale", algorithm, task, 0.02, simulators)
                theirs = [ask(seed, GOALS[task], _seeds(task), limit) for seed in SEEDS]
            results.add(title, "s", seconds, f"SB3's {algorithm}, stopped at {limit:.0f} s", theirs, is_time=True)


def uneven(results: Results) -> None:
    """Compare an actor's steps a second with those of loops that need no policy and do not wait for each other."""
    cases: dict[str, dict[str, object]] = {"1 s resets": {"reset_wait": 1}, "steps of uneven length": {"uneven": True}}
    for wait in (0.02, 0.1):
        for title, kwargs in cases.items():
            _uneven(results, f"of {1000 * wait:.0f} ms with {title}", {"wait": wait, **kwargs}, length=round(1 / wait))


def _uneven(results: Results, title: str, kwargs: dict[str, object], *, length: int) -> None:
    """An episode has `length` steps."""
    task = "SlowPendulum-v1"
    count = 16
    seconds = 4 * results.seconds
    given = [f"env.kwargs.{name}={str(value).lower()}" for name, value in kwargs.items()]
    given += [f"actor.envs={count}", f"env.max_episode_steps={length}", "replay.samples_per_insert=0"]

    def loop(_: int) -> float:
        env = gymnasium.make(task, max_episode_steps=length, **kwargs)  # type: ignore[arg-type]
        began = time.monotonic()
        steps = 0
        while time.monotonic() - began < seconds:
            env.reset()
            steps += sum(1 for _ in range(length) if env.step(env.action_space.sample()))
        return steps / (time.monotonic() - began)

    def independent() -> float:
        with ThreadPoolExecutor(count) as threads:
            return sum(threads.map(loop, range(count)))

    with isolate_global_state():
        import_user_code([SIMULATOR])
        with bench(task, *given) as setup, setup.learner(), open_actor(setup.run(), 0, Stop()) as actor:

            def ours() -> float:
                """Time whole rounds of episodes, so that each has its share of resets."""
                marks = []
                while len(marks) < 2 or marks[-1][0] - marks[0][0] < seconds:
                    before = actor.outbox.steps
                    actor.step()
                    if actor.outbox.steps // (length * count) > before // (length * count):
                        marks.append((time.monotonic(), actor.outbox.steps))
                return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])

            turns = results.take_turns({"ours": ours, "loops": independent})
    results.add(f"Actor, 16 simulators {title}", "steps/s", turns["ours"], "independent loops", turns["loops"])


def solve(task: str, wait: float, assignments: Sequence[str], seed: int, limit: float = math.inf) -> Finish:
    """Run `apex train`, and score its newest weights on the task without the wait, until they reach the goal."""
    set_up_torch(threads=1, seed=0)
    options = [f"--set={each}" for each in (f"env.kwargs.wait={wait}", *assignments)]
    command = [sys.executable, "-m", "apex", "train", f"--import={SIMULATOR}", f"--env=Slow{task}", f"--seed={seed}"]
    with LocalServer() as server, tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        places = ["--device=cpu", f"--redis={server.url}", f"--out={folder}/scaling"]
        with (
            closing(Store(server.url)) as store,
            subprocess.Popen([*command, *places, *options], stdout=log, stderr=log) as train,
        ):
            try:
                return _watch(store, train, task, wait, limit)
            except ChildProcessError:
                sys.exit(f"apex train ended short of the goal:\n{Path(log.name).read_text()[-2000:]}")
            finally:
                train.terminate()


def _watch(store: Store, train: subprocess.Popen, task: str, wait: float, limit: float) -> Finish:
    """Scoring is off the clock. A simulator's wait goes on through that pause, so half of one is charged for it."""
    run = None
    while not (run and run.progress().env_steps):
        _sleep(train, 0.02)
        with suppress(NotFoundError):
            run = run or Run.open(store, "scaling")
    started = time.monotonic()
    while True:
        _sleep(train, max(1.0, 0.03 * (time.monotonic() - started)))
        with paused(train.pid):
            seconds = time.monotonic() - started
            progress = run.progress()
            simulators = run.heartbeat("actor 0")["envs"]
            is_solved = _reaches_goal(run, task)
            if is_solved or seconds >= limit:
                return Finish(seconds, progress.env_steps, progress.learner_steps, simulators, is_solved)
            started = time.monotonic() - seconds - wait / 2


def _sleep(train: subprocess.Popen, seconds: float) -> None:
    if train.poll() is not None:
        raise ChildProcessError
    time.sleep(seconds)


def _seeds(task: str) -> list[list[int]]:
    first, further = EPISODES.get(task, (10, 30))
    return [list(range(1000, 1000 + first)), list(range(2000, 2000 + further))]


def _reaches_goal(run: Run, task: str) -> bool:
    """Whether the newest weights reach it on some episodes, and then on more."""
    weights = run.weights()
    if not weights:
        return False
    settings = replace(Settings.from_sections(run.manifest.settings), env=EnvSettings(task))
    for seeds in _seeds(task):
        with closing(envs_of(run.manifest, settings, seeds)) as envs:
            policy = make_agent(settings, envs.spaces, choose_device("cpu")).make_greedy_policy(epsilon=0, seed=0)
            policy.load(weights.tensors)
            if fmean(each.score for each in play(envs, policy, len(seeds), on_step=lambda _: True)) < GOALS[task]:
                return False
    return True
