"""How much sooner more simulators bring a good policy, and what an actor makes of slow and uneven ones."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import gymnasium
from matplotlib.figure import Figure

from apex.actor.build import open_actor
from apex.core.signals import Stop
from apex.envs.isolation import import_user_code, isolate_global_state
from scripts.benchmark.goals import GOALS, SEEDS, episode_seeds, reaches_goal, training
from scripts.benchmark.measure import Results, paused
from scripts.benchmark.peers import Worker
from scripts.benchmark.runs import bench
from scripts.benchmark.training import fill_cache

SIMULATOR = str(Path(__file__).parent / "workers" / "slow_simulator.py")
TASKS = ("CartPole-v1", "Pendulum-v1")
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
                theirs = [ask(seed, GOALS[task], episode_seeds(task), limit) for seed in SEEDS]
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
    options = [f"--set={each}" for each in (f"env.kwargs.wait={wait}", *assignments)]
    with training([f"--import={SIMULATOR}", f"--env=Slow{task}", f"--seed={seed}", *options]) as train:
        run = train.await_first_step()
        started = time.monotonic()
        while True:
            train.sleep(max(1.0, 0.03 * (time.monotonic() - started)))
            with paused(train.process.pid):
                seconds = time.monotonic() - started
                progress = run.progress()
                simulators = run.heartbeat("actor 0")["envs"]
                is_solved = reaches_goal(run, task)
                if is_solved or seconds >= limit:
                    return Finish(seconds, progress.env_steps, progress.learner_steps, simulators, is_solved)
                # Scoring is off the clock. A simulator's wait goes on through it, so half of one is charged.
                started = time.monotonic() - seconds - wait / 2
