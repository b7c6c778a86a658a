"""Runs through 20 times the replay's capacity, and checks that the memory of Redis and of every process is flat.

    python -m scripts.soak [--env ALE/Pong-v5] [--capacity 10000]

It compares the second quarter of the run with the last, and exits with 1 if anything grew by more than 5%.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from apex.store.server import LocalServer
from tests.support.processes import Commands

TURNS = 20
ROLES = {"learner": "learner", "actor": "actor", "writer": "apex.actor.writer"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="ALE/SpaceInvaders-v5")
    parser.add_argument("--capacity", type=int, default=10_000)
    arguments = parser.parse_args()
    steps = TURNS * arguments.capacity
    settings = [f"replay.capacity={arguments.capacity}", "replay.min_size=1000", "replay.samples_per_insert=1"]
    quarters: dict[str, list[list[int]]] = defaultdict(lambda: [[], [], [], []])
    with LocalServer() as server, tempfile.TemporaryDirectory() as folder:
        apex = Commands(Path(folder), server.url, "soak")
        try:
            options = [f"--env={arguments.env}", f"--steps={steps}", "--time-limit=1h", "--actors=1"]
            train = apex.start("train", *options, *(f"--set={setting}" for setting in settings))
            monitor = apex.start("monitor", "--out=seen")
            while train.is_running and (status := apex.status())["env_steps"] < steps:
                processes = {name: train.descendant(word) for name, word in ROLES.items()}
                processes |= {
                    "supervisor": psutil.Process(train.popen.pid),
                    "monitor": psutil.Process(monitor.popen.pid),
                }
                quarter = 4 * status["env_steps"] // steps
                quarters["Redis"][quarter].append(status["server"]["used_memory"])
                for name, process in processes.items():
                    with suppress(psutil.Error):
                        if process:
                            quarters[name][quarter].append(process.memory_info().rss)
                time.sleep(0.5)
            train.ends()
        finally:
            apex.kill_all()
    print("| Process | Second quarter, MB | Last quarter, MB |\n|---|---|---|")
    grown = []
    for name, readings in quarters.items():
        early, late = statistics.median(readings[1]) / 1e6, statistics.median(readings[3]) / 1e6
        print(f"| {name} | {early:.1f} | {late:.1f} |")
        if late > 1.05 * early:
            grown.append(name)
    sys.exit(f"these grew: {', '.join(grown)}" if grown else 0)


if __name__ == "__main__":
    main()
