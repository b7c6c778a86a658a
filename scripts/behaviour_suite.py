"""Trains on experiments of bsuite (Osband et al., 2020) with no settings, and scores them with bsuite's own analysis.

    pip install bsuite
    python -m scripts.behaviour_suite               # 163 runs: hours on two cores
    python -m scripts.behaviour_suite bandit catch  # some experiments

bsuite counts the regret of a run's first episodes, so the warm-up, exploration and evaluations all count here.
Finished runs in --out are not repeated.
"""

import argparse
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from bsuite import bsuite, sweep

EXPERIMENTS = (
    *(f"{task}{variant}" for task in ("bandit", "catch") for variant in ("", "_noise", "_scale")),
    "discounting_chain",
    "umbrella_distract",
)
_SPARE_EPISODES = 64
"""For those that are under way in the other environments when the last one that counts ends."""


class Bsuite(gymnasium.Env):
    """One of bsuite's environments. All the copies of a run append their episodes' totals to the same `ledger`."""

    def __init__(self, bsuite_id: str, ledger: str | None = None) -> None:
        self._env = bsuite.load(bsuite_id.partition("/")[0], sweep.SETTINGS[bsuite_id])
        self._ledger = ledger
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self._env.observation_spec().shape)
        self.action_space = gymnasium.spaces.Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._return = 0.0
        self._regret_before = self._regret()
        return np.float32(self._env.reset().observation), {}

    def step(self, action: int) -> tuple:
        step = self._env.step(int(action))
        self._return += step.reward
        if step.last() and self._ledger:
            with Path(self._ledger).open("a") as ledger:
                ledger.write(f"{self._return} {self._regret() - self._regret_before}\n")
        return np.float32(step.observation), step.reward, step.last(), False, {}

    def _regret(self) -> float:
        return self._env.bsuite_info().get("total_regret", 0.0)


gymnasium.register("Bsuite-v0", lambda **arguments: Bsuite(**arguments))


def episode_length(bsuite_id: str) -> int:
    """It is fixed in each of these experiments."""
    env = Bsuite(bsuite_id)
    env.reset()
    length = 1
    while not env.step(0)[2]:
        length += 1
    return length


def train(bsuite_id: str, seed: int, folder: Path) -> dict[str, Any]:
    """Returns the row that bsuite would log after the run's last episode."""
    record, ledger = folder / "result.json", folder.resolve() / "ledger.txt"
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        episodes = sweep.EPISODES[bsuite_id]
        steps = (episodes + _SPARE_EPISODES) * episode_length(bsuite_id)
        command = [sys.executable, "-m", "apex", "train", "--env=Bsuite-v0", f"--import={__file__}"]
        command += [f"--set=env.kwargs.bsuite_id={bsuite_id}", f"--set=env.kwargs.ledger={ledger}"]
        command += [f"--steps={steps}", f"--seed={seed}", f"--out={folder}"]
        with (folder / "log.txt").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, check=True)
        total_return, total_regret = np.loadtxt(ledger).cumsum(axis=0)[episodes - 1]
        record.write_text(json.dumps({"episode": episodes, "total_return": total_return, "total_regret": total_regret}))
    return {**sweep.SETTINGS[bsuite_id], **json.loads(record.read_text())}


def score(experiment: str, out: Path, every: int) -> float:
    import pandas  # Actors import this file, and need none of the analysis.

    numbered = list(enumerate(getattr(sweep, experiment.upper())))[::every]
    rows = [train(bsuite_id, seed, out / f"{experiment}-{seed}") for seed, bsuite_id in numbered]
    return importlib.import_module(f"bsuite.experiments.{experiment}.analysis").score(pandas.DataFrame(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help=", ".join(EXPERIMENTS))
    parser.add_argument("--out", type=Path, default=Path("runs/bsuite"))
    parser.add_argument("--every", type=int, default=1, help="take every Nth run. With 4, each level has one seed")
    arguments = parser.parse_args()
    if unknown := set(arguments.experiments) - set(EXPERIMENTS):
        parser.error(f"unknown experiment {unknown.pop()!r}")
    print("| Experiment | Score |\n|---|---|")
    scores = []
    for experiment in arguments.experiments or EXPERIMENTS:
        scores.append(score(experiment, arguments.out, arguments.every))
        print(f"| {experiment} | {scores[-1]:.2f} |", flush=True)
    print(f"| Mean | {fmean(scores):.2f} |")


if __name__ == "__main__":
    main()
