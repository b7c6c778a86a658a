"""Whole runs of `apex train`, and the learner's updates against SBX's."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from apex.report.tables import read_table
from scripts.benchmark.measure import Results
from scripts.benchmark.peers import Worker
from scripts.benchmark.runs import bench

ROOT = Path(__file__).parents[2]
TASKS = {
    "control": ("LunarLander-v3", 30_000),
    "sac": ("Hopper-v5", 12_000),
    "minatar": ("MinAtar/Breakout-v0", 25_000),
}
"""The environment of each preset, and the steps of a run."""
_AS_SBX = (
    *("agent.head=scalar", "agent.double=false", "agent.dueling=false", "agent.noisy=false"),
    *("learner.batch_size=128", "learner.device=cpu", "learner.compile=true", "replay.samples_per_insert=0"),
)


def fill_cache(env: str) -> None:
    """After this, a run on `env` with its default preset starts with compiled code."""
    with tempfile.TemporaryDirectory() as folder:
        _train(ROOT, folder, f"--env={env}", "--set=run.updates=10", *_compile("true"))


def whole_runs(results: Results) -> None:
    with tempfile.TemporaryDirectory() as earlier:
        if results.against:
            archive = subprocess.run(["git", "archive", results.against], cwd=ROOT, capture_output=True, check=True)
            subprocess.run(["tar", "x", "-C", earlier], input=archive.stdout, check=True)
        for preset, (env, steps) in TASKS.items():
            fill_cache(env)
            run = partial(_steps_per_second, env, steps)
            others = {"not compiled": partial(run, ROOT, _compile("false"))}
            others |= {results.against: partial(run, Path(earlier), [])} if results.against else {}
            turns = results.take_turns({"ours": partial(run, ROOT, []), **others}, warms_up=False)
            for name in others:
                results.add(f"`apex train`, `{preset}`", "steps/s", turns["ours"], name, turns[name])


def cost_of_evaluating(results: Results) -> None:
    """Compare runs with and without evaluations, once where the learner sets the pace and once where the actor does."""
    fill_cache("CartPole-v1")
    for slower, steps, options in (("learner", 80_000, []), ("actor", 200_000, ["--set=replay.samples_per_insert=2"])):
        run = partial(_mean_steps_per_second, "CartPole-v1", steps, *options)
        turns = results.take_turns({"with": run, "without": partial(run, "--set=eval.share=0")}, warms_up=False)
        results.add(f"CartPole, bound by the {slower}", "steps/s", turns["with"], "not evaluated", turns["without"])


def against_sbx(results: Results) -> None:
    """With the width of the `control` preset, and with SBX's own."""
    for width in (128, 256):
        _against_sbx(results, width)


def _against_sbx(results: Results, width: int, env: str = "LunarLander-v3", items: int = 20_000) -> None:
    seconds = 2 * results.seconds
    with bench(env, f"network.width={width}", *_AS_SBX) as setup:
        setup.fill(items)
        ours = partial(setup.updates_per_second, seconds)
        with closing(Worker("sbx")) as sbx:
            results.versions["SBX"] = sbx.version
            theirs = {
                f"SBX, {n} per call": partial(sbx.ask, "updates", env, items, width, 128, n, seconds)
                for n in (1, 4, 128)
            }
            turns = results.take_turns({"ours": ours, **theirs})
    for name in theirs:
        results.add(f"Learner, width {width}", "updates/s", turns["ours"], name, turns[name])


def _steps_per_second(env: str, steps: int, tree: Path, options: Sequence[str]) -> float:
    """The median of the rows of metrics.csv, without the warm-up and the last row."""
    with tempfile.TemporaryDirectory() as folder:
        _train(tree, folder, f"--env={env}", f"--steps={steps}", "--set=learner.report_every=1", *options)
        rows = read_table(Path(folder, "metrics.csv"))
    is_training = rows["learner_steps"] > rows["learner_steps"][-1] / 3
    return statistics.median(rows["produced_per_second"][is_training][:-1].tolist())


def _mean_steps_per_second(env: str, steps: int, *options: str) -> float:
    """Return the rate from the first episode to the last. A median of rows could miss the evaluations altogether."""
    with tempfile.TemporaryDirectory() as folder:
        _train(ROOT, folder, f"--env={env}", f"--steps={steps}", *options)
        rows = read_table(Path(folder, "episodes.csv"))
    return float((rows["env_steps"][-1] - rows["env_steps"][0]) / (rows["time"][-1] - rows["time"][0]))


def _train(tree: Path, folder: str, *options: str) -> None:
    """With the code in `tree`, whose children find it through PYTHONPATH."""
    command = ["env", f"PYTHONPATH={tree}", sys.executable, "-m", "apex", "train", "--device=cpu", f"--out={folder}"]
    if (done := subprocess.run([*command, *options], cwd=tree, capture_output=True, text=True)).returncode:
        sys.exit(f"apex train failed:\n{done.stderr[-2000:]}")


def _compile(value: str) -> list[str]:
    return [f"--set={role}.compile={value}" for role in ("learner", "actor")]
