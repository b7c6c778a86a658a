"""Measures apex and its peers in one run, prints medians, ranges and ratios, and writes them as JSON.

    python -m scripts.benchmark                  # all but gpu: over an hour on two cores
    python -m scripts.benchmark replay memory    # some parts
    python -m scripts.benchmark gpu              # needs no peer, and so no network

The first run installs the peers from PyPI, each into an environment of its own. Keep the machine quiet.
"""

import argparse
import json
import platform
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from apex.config.sources import library_versions
from apex.core.host import cores
from apex.store.connection import Store
from apex.store.server import LocalServer
from scripts.benchmark import clients, compilers, loops, race, replays, scaling, staleness, training
from scripts.benchmark.measure import Results

PARTS: dict[str, Callable[[Results], None]] = {
    "replay": replays.against_peers,
    "torchrl": replays.against_torchrl,
    "growth": replays.as_it_grows,
    "memory": loops.memory,
    "loops": loops.on_the_cpu,
    "learner": loops.compiled_learner,
    "staleness": staleness.against_single_updates,
    "native": loops.on_native_simulators,
    "compilers": compilers.against_torch_compile,
    "clients": clients.clients,
    "commit": training.against_commit,
    "evaluating": training.cost_of_evaluating,
    "updates": training.against_sbx,
    "race": partial(race.race, peer="SBX"),
    "race-sb3": partial(race.race, peer="SB3"),
    "scaling": scaling.curve,
    "plain": scaling.plain_command,
    "uneven": scaling.uneven,
    "gpu": loops.on_a_gpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of one turn")
    parser.add_argument("--against", metavar="COMMIT", help="what the part `commit` compares with")
    parser.add_argument("--json", type=Path, default=Path("runs/benchmark.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}")
    with LocalServer() as server:
        (info,) = Store(server.url).primaries().values()
    machine = {"server": info["redis_version"], "machine": f"{platform.machine()}, {cores()} cores"}
    results = Results(arguments.repeats, arguments.seconds, library_versions() | machine, arguments.against)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    print("| Measure | apex | Against | Ratio |\n|---|---|---|---|")
    for part in arguments.parts or [part for part in PARTS if part != "gpu"]:
        PARTS[part](results)
        arguments.json.write_text(json.dumps({"format": 1, **asdict(results)}, indent=1))
    print(", ".join(f"{name} {version}" for name, version in results.versions.items()))


if __name__ == "__main__":
    main()
