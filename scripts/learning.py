"""Trains each task through the real processes, and reports every seed against the task's goal.

    python -m scripts.learning                      # everything: many hours on two cores
    python -m scripts.learning cartpole acrobot     # some tasks

Finished runs in --out are not repeated. The table goes to standard output, and the curves to curves.png.
"""

import argparse
import csv
import json
import math
import shutil
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TextIO

import gymnasium
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from apex.store.server import LocalServer


@dataclass(frozen=True)
class Task:
    env: str
    goal: float
    """The mean should rise to it. With 0, it should fall to it."""
    steps: int
    seeds: int = 3
    first_seed: int = 0
    """Lower ones had a part in choosing the defaults."""
    window: int = 100
    """The episodes in the mean."""
    stops_at_goal: bool = False
    """Such a task is about time, so its runs have the machine to themselves."""
    options: tuple[str, ...] = ()
    greedy: int = 0
    """If the goal is for the policy that the run delivers, the episodes that it plays."""
    variant: str = ""
    column: str = "return"
    """What is scored, in episodes.csv."""
    by_clients: bool = False
    """Whether two clients play it, one of which is killed after 20,000 steps."""
    recorded_by: str = ""
    """A module that writes demonstrations to the path that it is given."""
    exported: bool = False
    """Whether its ONNX export plays as many episodes. It must be a task of scripts/tasks.py with a `Dict` action."""

    @property
    def own_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)

    @property
    def title(self) -> str:
        return f"{self.env} {self.variant}".strip()


TAXI = tuple(
    f"--set={setting}"
    for setting in (
        "agent.gamma=0.9",
        "agent.n_step=1",
        "agent.target_every=25",
        "optimizer.final_learning_rate=1e-4",
        "optimizer.decay_updates=4000",
    )
)
DRIVING = ("--import=examples/driving.py", "--config=examples/driving.toml", "--actors=2")
MEMORY = ("--import=examples/memory.py", "--preset=r2d2-small")
SUCCESS = "info_is_success"
OURS = ("--import=scripts/tasks.py",)
SPARSE = ("--import=scripts/sparse_tasks.py",)
FETCH, PARKING = ("--import=gymnasium_robotics",), ("--import=highway_env",)
SMALL_REPLAY = (*SPARSE, "--set=replay.capacity=5000")
HELPED = (*SPARSE, "--set=env.kwargs.watched=1")
UNREPORTED = (*HELPED, '--set=env.wrappers=[{name="Unreported"}]', '--set=env.info_sum=["helped"]')
TASKS = {
    "cartpole": Task("CartPole-v1", 475, 400_000, seeds=5, stops_at_goal=True),
    "cartpole-clients": Task("CartPole-v1", 475, 400_000, stops_at_goal=True, by_clients=True, variant="by clients"),
    "acrobot": Task("Acrobot-v1", -90, 150_000),
    "lunarlander": Task("LunarLander-v3", 200, 200_000, seeds=5, greedy=50),
    "mountaincar": Task("MountainCar-v0", -130, 200_000, seeds=5, greedy=100),
    "taxi": Task("Taxi-v4", 7.5, 60_000, options=TAXI),
    "driving": Task("Driving-v0", 60, 30_000, seeds=1, options=DRIVING),
    "breakout": Task("MinAtar/Breakout-v0", 15, 1_000_000, seeds=5, greedy=100),
    "spaceinvaders": Task("MinAtar/SpaceInvaders-v0", 50, 1_000_000),
    "freeway": Task("MinAtar/Freeway-v0", 50, 1_000_000, window=20),
    "pong": Task(
        "ALE/Pong-v5",
        15,
        10_000_000,
        seeds=1,
        window=20,
        stops_at_goal=True,
        options=("--preset=atari-cpu", "--set=atari.actions=minimal", "--time-limit=40m"),
    ),
    "doorkey": Task("MiniGrid-DoorKey-5x5-v0", 0.9, 100_000, seeds=5, first_seed=6, options=OURS, greedy=100),
    "empty": Task("MiniGrid-Empty-8x8-v0", 0.9, 100_000, first_seed=6, options=OURS, greedy=10),
    "panel": Task("Panel-v0", 18, 100_000, options=OURS, greedy=100),
    "dials": Task("Dials-v0", 18, 100_000, options=OURS, greedy=100),
    "signal": Task("Signal-v0", 18, 60_000, options=OURS, greedy=50),
    "gantry": Task("Gantry-v0", 1.35, 60_000, options=OURS, greedy=1000, exported=True),
    "cartpole-own": Task("CartPole-v1", 475, 100_000, seeds=10, window=20, greedy=30),
    "cartpole-large": Task("CartPoleInLargeUnits-v0", 475e3, 100_000, window=20, options=OURS, greedy=30),
    "cartpole-small": Task("CartPoleInSmallUnits-v0", 475e-3, 100_000, window=20, options=OURS, greedy=30),
    "pendulum": Task("Pendulum-v1", -170, 15_000, window=10, greedy=100),
    "pendulum-large": Task("PendulumInLargeUnits-v0", -170e3, 15_000, window=10, options=OURS, greedy=100),
    "pendulum-small": Task("PendulumInSmallUnits-v0", -170e-3, 15_000, window=10, options=OURS, greedy=100),
    "pendulum-noise": Task("PendulumWithNoise-v0", -200, 60_000, window=10, options=OURS, greedy=100),
    "pendulum-pixels": Task("PendulumPixels-v0", -250, 50_000, window=10, options=OURS, greedy=100),
    "pendulum-dpg": Task("Pendulum-v1", -170, 39_000, window=20, options=("--preset=dpg",), greedy=100, variant="DPG"),
    "hopper": Task("Hopper-v5", 2000, 200_000, seeds=5, first_seed=6, window=10, greedy=10),
    "walker": Task("Walker2d-v5", 2500, 200_000, seeds=5, first_seed=6, window=10, greedy=10),
    "ant": Task("Ant-v5", 1500, 100_000, first_seed=6, window=10, greedy=10),
    "halfcheetah": Task("HalfCheetah-v5", 6000, 100_000, first_seed=6, window=10, greedy=10),
    "motor": Task("Cont-CC-PMSM-v0", -18, 100_000, window=1, options=("--import=gym_electric_motor",), greedy=10),
    "mountaincar-continuous": Task("MountainCarContinuous-v0", 90, 50_000, seeds=1, window=10, greedy=10),
    # No default was chosen by the next four.
    "asterix": Task("MinAtar/Asterix-v0", 10, 1_000_000, seeds=1, greedy=100),
    "double-pendulum": Task("InvertedDoublePendulum-v5", 9100, 50_000, seeds=1, greedy=10),
    "lander-continuous": Task("LunarLanderContinuous-v3", 200, 100_000, seeds=1, window=20, greedy=50),
    "swimmer": Task("Swimmer-v5", 90, 100_000, seeds=1, window=10, greedy=10),
    "blind": Task("BlindCartPole-v0", 400, 200_000, window=50, options=MEMORY, greedy=100),
    "memoryless": Task(
        "BlindCartPole-v0",
        100,
        200_000,
        options=(*MEMORY, "--set=r2d2.core=none"),
        greedy=100,
        variant="without memory",
    ),
    "cue": Task("Cue-v0", 0.95, 60_000, options=MEMORY, greedy=200),
    "spread": Task("simple_spread_v4", -20, 150_000, options=("--import=mpe2", "--set=agent.gamma=0.9"), greedy=200),
    "fetch": Task("FetchReach-v4", 0.95, 20_000, window=20, options=FETCH, greedy=100, column=SUCCESS),
    "parking": Task("parking-v0", -8, 100_000, options=PARKING, greedy=50),
    "bits": Task("BitFlip-v0", 0.9, 100_000, options=SPARSE, greedy=200, column=SUCCESS),
    "lock": Task("Lock-v0", 0.95, 50_000, options=SMALL_REPLAY, greedy=1, recorded_by="scripts.sparse_tasks"),
    "lock-without": Task("Lock-v0", 0.95, 50_000, options=SMALL_REPLAY, greedy=1, variant="without demonstrations"),
    "helped": Task("Lock-v0", 0, 30_000, options=HELPED, column="intervention_share", variant="with a helper"),
    "helped-unimitated": Task(
        "Lock-v0",
        0,
        30_000,
        options=(*HELPED, "--set=agent.imitate=nothing"),
        column="intervention_share",
        variant="without imitation",
    ),
    "helped-without": Task("Lock-v0", 0, 30_000, options=UNREPORTED, column="info_helped", variant="unreported"),
}
TASKS |= {
    f"{name}-without": replace(
        TASKS[name], options=(*TASKS[name].options, "--set=replay.hindsight=false"), variant="without hindsight"
    )
    for name in ("fetch", "parking", "bits")
}
TASKS |= {
    f"{name}-uniform": replace(TASKS[name], seeds=3, options=("--set=replay.alpha=0",), variant="without priorities")
    for name in ("lunarlander", "halfcheetah", "breakout")
}


@dataclass(frozen=True)
class Result:
    seconds: float
    """Of the whole command, start-up included."""
    final: float
    best: float
    reached_at: int | None
    """The environment steps at which the mean first met the goal."""
    greedy: float | None = None


def running_mean(folder: Path, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Environment steps, and the mean score of the `window` episodes that had ended by then."""
    path, window = folder / "episodes.csv", task.window
    rows = list(csv.DictReader(path.read_text().split("\n")[:-1])) if path.exists() else []
    if len(rows) < window:
        return np.empty(0), np.empty(0)
    steps, returns = np.array([(int(row["env_steps"]), float(row[task.column] or 0)) for row in rows]).T
    return steps[window - 1 :], np.convolve(returns, np.ones(window), "valid") / window


def greedy_mean(task: Task, folder: Path) -> float | None:
    if not task.greedy:
        return None
    imports = [option for option in task.options if option.startswith("--import")]
    command = [sys.executable, "-m", "apex", "eval", str(folder), f"--episodes={task.greedy}", "--json", *imports]
    score = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return score["mean"] if task.column == "return" else score["extras"][task.column]


def exported_mean(task: Task, folder: Path) -> float:
    import onnxruntime

    path = folder / "policy.onnx"
    path.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", "apex", "policy", "export", folder, path], check=True, capture_output=True)
    session = onnxruntime.InferenceSession(path)
    parts = [output.name.removeprefix("action/") for output in session.get_outputs()]
    env = gymnasium.make(f"scripts.tasks:{task.env}")
    total = 0.0
    for seed in range(task.greedy):
        observation, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            outputs = session.run(None, {"observation": observation[None]})
            action = {part: batch[0] for part, batch in zip(parts, outputs, strict=True)}
            observation, reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            is_over = terminated or truncated
    return total / task.greedy


@contextmanager
def clients(task: Task, seed: int, folder: Path, log: TextIO) -> Iterator[list[str]]:
    """Yields the options of a run that they play in."""
    is_over = threading.Event()
    with LocalServer() as server, ExitStack() as stack:
        where = [f"--redis={server.url}", "--run=clients"]
        for number in range(2):
            command = ["rollout", f"--env={task.env}", "--envs=8", f"--seed={100 * seed + 10 * number}", *where]
            player = stack.enter_context(subprocess.Popen([sys.executable, "-m", "apex", *command], stderr=log))
            stack.callback(player.terminate)

        def kill_one() -> None:
            while not (is_over.wait(0.5) or running_mean(folder, task)[0].max(initial=0) > 20_000):
                pass
            player.kill()

        threading.Thread(target=kill_one).start()
        stack.callback(is_over.set)
        yield ["--env=remote", *where]


def train(task: Task, seed: int, folder: Path, extra: list[str]) -> Result:
    record = folder / "result.json"
    if record.exists():
        return Result(**json.loads(record.read_text()))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "apex", "train", f"--env={task.env}", f"--steps={task.steps}", f"--seed={seed}"]
    command += [f"--out={folder}", *task.options, *extra]
    if task.recorded_by:
        subprocess.run([sys.executable, "-m", task.recorded_by, folder / "recorded.npz"], check=True)
        command.append(f"--demos={folder / 'recorded.npz'}")
    started = time.monotonic()
    with (folder / "log.txt").open("w") as log, ExitStack() as stack:
        if task.by_clients:
            command += stack.enter_context(clients(task, seed, folder, log))
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        while task.stops_at_goal and process.poll() is None:
            if (running_mean(folder, task)[1] >= task.goal).any():
                process.send_signal(signal.SIGINT)
                break
            time.sleep(1)
    if process.returncode not in (0, 130):
        sys.exit(f"{task.env} with seed {seed} failed: see {folder / 'log.txt'}")
    seconds = time.monotonic() - started
    steps, means = running_mean(folder, task)
    reached = steps[(means >= task.goal if task.goal else means == 0) & (steps <= task.steps)]
    result = Result(
        seconds, means[-1], means.max(), int(reached[0]) if len(reached) else None, greedy_mean(task, folder)
    )
    record.write_text(json.dumps(asdict(result)))
    return result


def table_row(task: Task, results: list[Result]) -> str:
    def cell(values: list[float], style: str) -> str:
        texts = [
            "never" if value == math.inf else format(value, style) for value in (statistics.median(values), *values)
        ]
        return f"**{texts[0]}**" + (f" ({'; '.join(texts[1:])})" if len(values) > 1 else "")

    style = ".3f" if abs(task.goal) < 1 else ",.1f"
    greedy = [result.greedy for result in results if result.greedy is not None]
    cells = [
        cell([result.reached_at or math.inf for result in results], ",.0f"),
        cell([result.final for result in results], style),
        cell(greedy, style) if greedy else "",
        format(min(greedy), style) if greedy else "",
        cell([result.seconds for result in results], ",.0f"),
    ]
    return f"| {task.title} | {task.goal:g} | {' | '.join(cells)} |"


def draw(names: list[str], out: Path) -> None:
    rows = math.ceil(len(names) / 4)
    columns = math.ceil(len(names) / rows)
    figure = Figure(figsize=(3.4 * columns, 2.7 * rows), layout="constrained")
    for index, name in enumerate(names):
        task = TASKS[name]
        axes = figure.add_subplot(rows, columns, index + 1, title=task.title, xlabel="environment steps")
        axes.set_ylabel(f"mean of {task.window} episodes")
        for folder in sorted(out.glob(f"{name}-[0-9]*")):
            axes.plot(*running_mean(folder, task), linewidth=1)
        axes.axhline(task.goal, color="grey", linestyle="--", linewidth=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlim(left=0)
    figure.savefig(out / "curves.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, of the tasks that are not about time")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of each task's own")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to `apex train`")
    arguments = parser.parse_args()
    names = arguments.tasks or list(TASKS)
    if unknown := set(names) - set(TASKS):
        parser.error(f"unknown task {unknown.pop()!r}")
    extra = [f"--set={assignment}" for assignment in arguments.set]

    def run(job: tuple[str, int]) -> Result:
        name, seed = job
        return train(TASKS[name], seed, arguments.out / f"{name}-{seed}", extra)

    jobs = [(name, seed) for name in names for seed in arguments.seeds or TASKS[name].own_seeds]
    results = {job: run(job) for job in jobs if TASKS[job[0]].stops_at_goal}
    shared = [job for job in jobs if job not in results]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results |= zip(shared, pool.map(run, shared), strict=True)
    print("| Task | Goal | Steps to reach it | Final mean | Greedy mean | Worst seed | Seconds |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        print(table_row(TASKS[name], [results[job] for job in jobs if job[0] == name]))
    for name, seed in jobs:
        if TASKS[name].exported:
            print(f"{name}, seed {seed}, as ONNX: {exported_mean(TASKS[name], arguments.out / f'{name}-{seed}'):.3f}")
    draw(names, arguments.out)


if __name__ == "__main__":
    main()
