"""Whole runs of `apex train`, and the learner's updates against SBX's."""

import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from apex.report.tables import read_table
from apex.store.installer import find_server
from scripts.benchmark.measure import Results
from scripts.benchmark.peers import Worker
from scripts.benchmark.runs import bench

ROOT = Path(__file__).parents[2]
COMPARED: list[tuple[str, int, list[str]]] = [
    ("CartPole-v1", 60_000, []),
    ("LunarLander-v3", 50_000, []),
    ("LunarLander-v3", 8_000, ["--set=replay.samples_per_insert=128"]),
    ("Hopper-v5", 9_000, []),
    ("ALE/Pong-v5", 12_000, []),
]
"""The environment, the steps and any options of each run that is compared with a commit."""
_COMPILED = "--set=learner.compile=true", "--set=actor.compile=true"
_AS_SBX = (
    *("agent.head=scalar", "agent.double=false", "agent.dueling=false", "agent.noisy=false"),
    *("learner.batch_size=128", "learner.device=cpu", "learner.compile=true", "replay.samples_per_insert=0"),
)


class TrainingError(Exception):
    """`apex train` has failed."""


def fill_cache(env: str, *options: str, tree: Path = ROOT) -> None:
    """After this, such a run starts with compiled code."""
    with tempfile.TemporaryDirectory() as folder:
        _train(tree, folder, f"--env={env}", "--set=run.updates=100", *options, *_COMPILED)


def against_commit(results: Results) -> None:
    """Both sides run with the config.toml that the earlier commit writes for its own defaults."""
    if not results.against:
        return
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder)
        archive = subprocess.run(["git", "archive", results.against], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "x", "-C", earlier], input=archive.stdout, check=True)
        for case in COMPARED:
            _against_tree(results, earlier, *case)


def _against_tree(results: Results, earlier: Path, env: str, steps: int, given: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            _train(earlier, folder, f"--env={env}", "--set=run.updates=1")
        except TrainingError as error:
            print(f"| {results.against} does not train {env}: {str(error).strip().splitlines()[-1]} | | | |")
            return
        config = Path(folder, "config.toml")
        trees = {"ours": ROOT, "theirs": earlier}
        if not env.startswith("ALE/"):  # A CPU does not compile its network.
            fill_cache(env, f"--config={config}")
            if "compile" in tomllib.loads(config.read_text())["actor"]:  # Before that, no CPU compiled by default.
                fill_cache(env, tree=earlier)
        options = [f"--config={config}", "--set=run.updates=1000000", *given]
        runs = {name: partial(_updates_per_second, env, steps, tree, options) for name, tree in trees.items()}
        turns = results.take_turns(runs, warms_up=False)
    title = " ".join(["`apex train`,", env, *given])
    results.add(title, "updates/s", turns["ours"], str(results.against), turns["theirs"])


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


def _updates_per_second(env: str, steps: int, tree: Path, options: Sequence[str]) -> float:
    """By metrics.csv, from a quarter of the run's updates until just before the last."""
    with tempfile.TemporaryDirectory() as folder:
        _train(tree, folder, f"--env={env}", f"--steps={steps}", "--set=learner.report_every=0.5", *options)
        rows = read_table(Path(folder, "metrics.csv"))
    updates = rows["learner_steps"]
    is_training = (updates > updates[-1] / 4) & (updates < updates[-1])
    counts, times = updates[is_training], rows["time"][is_training]
    return float((counts[-1] - counts[0]) / (times[-1] - times[0]))


def _mean_steps_per_second(env: str, steps: int, *options: str) -> float:
    """Return the rate from the first episode to the last, so that no evaluation between them is missed."""
    with tempfile.TemporaryDirectory() as folder:
        _train(ROOT, folder, f"--env={env}", f"--steps={steps}", *options)
        rows = read_table(Path(folder, "episodes.csv"))
    return float((rows["env_steps"][-1] - rows["env_steps"][0]) / (rows["time"][-1] - rows["time"][0]))


def _train(tree: Path, folder: str, *options: str) -> None:
    """With the code in `tree`, whose children find it through PYTHONPATH. Every tree gets the same Redis."""
    variables = [f"PYTHONPATH={tree}", f"PATH={Path(find_server()).parent}:{os.environ['PATH']}"]
    command = ["env", *variables, sys.executable, "-m", "apex", "train", "--device=cpu", f"--out={folder}"]
    if (done := subprocess.run([*command, *options], cwd=tree, capture_output=True, text=True)).returncode:
        raise TrainingError(f"apex train failed:\n{done.stderr[-2000:]}")
