"""Kills, freezes, disconnects and obstructs the roles of a real CartPole run at random, and audits the replay.

    python -m scripts.faults --faults 200 --seed 0
    python -m scripts.faults --faults 200 --clients     # CartPole is played by two clients, which are victims too

Everything stays on loopback, and every wait has a limit. It exits with 0 only if the audit passes.
"""

import argparse
import math
import random
import secrets
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil

from apex.run.folder import RunFolder
from apex.store.connection import Store
from scripts import ledger_env
from tests.support.processes import Commands, Process, read_csv, wait_for
from tests.support.servers import Proxy, free_port

N_STEP, GAMMA = 3, 0.99
ACTORS = ("actor 0", "actor 1")
CLIENTS = ("client 0", "client 1")
WRITER = "apex.actor.writer"


class Storm:
    """Roles reach the server through a proxy. Whichever has exited is started again, as a scheduler would."""

    def __init__(self, folder: Path, seed: int, *, has_clients: bool) -> None:
        self.clients = CLIENTS if has_clients else ()
        self.random = random.Random(seed)
        self.port = free_port()
        self.proxy = Proxy(self.port)
        password = secrets.token_hex(16)  # Behind the proxy, a role cannot tell that the server is its owner's.
        (folder / "password").write_text(password)
        self.apex = Commands(folder, f"redis://:{password}@127.0.0.1:{self.port}", "storm")
        role = [f"--redis={self.proxy.url.replace('//', f'//:{password}@')}", f"--import={ledger_env.__file__}"]
        settings = ["replay.capacity=5e6", "replay.shards=2", "checkpoint.last_every=3", "run.steps=5e6"]
        env = "--env=remote" if has_clients else "--env=Ledger-v0"
        self.commands = {
            "server": ["server", f"--port={self.port}", "--dir=server", "--password-file=password"],
            "learner": ["learner", *role, env, f"--seed={seed}", *(f"--set={s}" for s in settings)],
            **{name: ["actor", *role, f"--id={number}"] for number, name in enumerate(ACTORS)},
            **{name: ["rollout", *role, "--env=Ledger-v0", "--envs=8"] for name in self.clients},
        }
        self.processes: dict[str, Process] = {}
        self.inserted = 0

    def recover(self) -> None:
        """Wait until every role is back and the run moves, so that the next fault hits work in progress."""
        first: list[int] = []

        def moves() -> bool:
            for name, command in self.commands.items():
                if name not in self.processes or not self.processes[name].is_running:
                    self.processes[name] = self.apex.start(*command)
            status = self.apex.status()
            assert status["replay"]["inserted"] >= self.inserted, "inserts that were acknowledged are gone"
            self.inserted = status["replay"]["inserted"]
            members = [status["learner"] or {"process": ""}, *status["actors"]]
            holders = {member["process"].partition(" on ")[0] for member in members}
            if holders != {f"process {self.processes[name].popen.pid}" for name in ("learner", *ACTORS)}:
                return False
            if not all(self.processes[name].is_running and self.processes[name].descendant(WRITER) for name in ACTORS):
                return False
            playing = " ".join(client["name"] for client in status["clients"] if client["seconds_silent"] < 1)
            if not all(f"-{self.processes[name].popen.pid}-" in playing for name in self.clients):
                return False
            first.append(status["learner_steps"])
            return status["learner_steps"] > first[0] + 50

        wait_for(moves, "the run to recover")

    def strike(self) -> str:
        """Cause one fault, drawn by weight, and return its name."""
        actor = self.processes[self.random.choice(ACTORS)]
        victims = {
            "learner": psutil.Process(self.processes["learner"].popen.pid),
            "actor": psutil.Process(actor.popen.pid),
            "writer": actor.descendant(WRITER),
            "server": next(p for p in self.processes["server"].descendants() if "server" in p.name()),
        }
        simulator = self.processes[self.random.choice(self.clients)] if self.clients else actor
        if self.clients:
            victims["client"] = psutil.Process(simulator.popen.pid)
        faults: dict[str, tuple[float, Callable[[], object]]] = {
            "kill learner": (1, victims["learner"].kill),
            "kill actor": (3, victims["actor"].kill),
            "kill writer": (1, victims["writer"].kill),
            **{f"freeze {name}": (2, lambda victim=victim: self.freeze(victim)) for name, victim in victims.items()},
            "drop connections": (3, self.drop_connections),
            "lose replies": (3, self.lose_replies),
            "restart server": (1, lambda: self.stop("server")),
            "restart server at once": (1, self.restart_server_at_once),
            "fail over": (2, self.fail_over),
            "slow link": (1, self.slow_link),
            "replace frozen learner": (0.5, lambda: self.replace_learner(victims["learner"])),
            "block outputs": (1, self.block_outputs),
            "crash simulator": (2, lambda: self.crash_simulator(simulator)),
        }
        if self.clients:
            faults["kill client"] = (3, victims["client"].kill)
        (name,) = self.random.choices(list(faults), [weight for weight, _ in faults.values()])
        faults[name][1]()
        return name

    def freeze(self, victim: psutil.Process) -> None:
        victim.suspend()
        try:
            time.sleep(10 if self.random.random() < 0.05 else self.random.uniform(0.1, 1))  # 10 outlasts a lease.
        finally:
            with suppress(psutil.NoSuchProcess):
                victim.resume()

    def drop_connections(self) -> None:
        with closing(Store(self.apex.url)) as store:
            store.call("CLIENT", "KILL", "TYPE", "normal")

    def lose_replies(self) -> None:
        goal = self.proxy.lost + 20
        self.proxy.lose_every = 3
        wait_for(lambda: self.proxy.lost >= goal, "replies to be lost")
        self.proxy.lose_every = 0

    def restart_server_at_once(self) -> None:
        """The new server starts while the old one may still be saving."""
        old = self.processes["server"]
        old.signal(signal.SIGTERM)
        self.processes["server"] = self.apex.start(*self.commands["server"])
        old.ends(143)

    def fail_over(self) -> None:
        with closing(Store(self.apex.url)) as store, socket.create_server(("127.0.0.1", 0)) as silent_primary:
            store.call("REPLICAOF", *silent_primary.getsockname())
            time.sleep(self.random.uniform(0.5, 2))
            store.call("REPLICAOF", "NO", "ONE")
        assert all(process.is_running for process in self.processes.values()), "a failover ended a process"

    def slow_link(self) -> None:
        self.proxy.bytes_per_second = 100_000
        time.sleep(2)
        self.proxy.bytes_per_second = math.inf

    def replace_learner(self, frozen: psutil.Process) -> None:
        """The old one wakes up once its successor has saved, and must leave that checkpoint alone."""
        old = self.processes["learner"]
        checkpoints = RunFolder(self.apex.out).checkpoints
        frozen.suspend()
        steps = self.apex.status()["learner_steps"]
        self.processes["learner"] = self.apex.start(*self.commands["learner"])
        wait_for(lambda: (last := checkpoints.newest()) and last.counters.learner_steps > steps + 100, "a successor")
        frozen.resume()
        old.ends(1)
        assert checkpoints.load("last").counters.learner_steps > steps + 100, "a checkpoint went back"

    def block_outputs(self) -> None:
        """Folders stand where the learner wants to write its reports."""
        path = self.apex.out / self.random.choice(["episodes.csv", "metrics.csv"])
        aside = path.rename(path.with_suffix(".aside"))
        with suppress(FileExistsError):  # The learner was quicker, and has begun the file again.
            path.mkdir()
        self.apex.trains(300)
        if path.is_dir():
            path.rmdir()
        aside.replace(path)
        assert self.processes["learner"].is_running, "a report ended training"

    def crash_simulator(self, actor: Process) -> None:
        order = self.apex.folder / f"misbehave-{actor.popen.pid}"
        order.touch()
        wait_for(lambda: not order.exists(), "the simulator to crash")

    def stop(self, name: str) -> None:
        self.processes[name].signal(signal.SIGTERM)
        self.processes[name].ends(143)

    def finish(self, *, solve: bool) -> None:
        """End the run: once it is solved, or at once."""
        self.stop("learner")
        ending = ["--stop-at-return=475", "--time-limit=3m"] if solve else ["--steps=1"]
        self.apex.run(*self.commands["learner"], *ending)
        for name in ACTORS:
            self.processes[name].ends()
        for name in self.clients:
            self.processes[name].signal(signal.SIGTERM)
        reason = self.apex.status()["reason"]
        print(reason)
        assert not solve or "the score reached" in reason, "CartPole was not solved"


def audit(apex: Commands, *, has_clients: bool) -> str:
    """Every stored item is a step of the ledger, unaltered and once. Every reported episode is stored whole.

    A client's episode outlives an actor, so it may lack the steps that died with one. It then is not reported.
    """
    apex.run("replay", "export", "all.npz")
    stored = dict(np.load(apex.folder / "all.npz"))
    ledger = np.concatenate([np.fromfile(path, ledger_env.ENTRY) for path in apex.folder.glob("ledger-*.bin")])
    line_of = {obs.tobytes(): line for line, obs in enumerate(ledger["obs"])}
    assert len(line_of) == len(ledger), "two steps had the same observation, so the ledger cannot tell them apart"
    lines = np.array([line_of.get(obs.tobytes(), -1) for obs in stored["obs"]])
    assert (lines >= 0).all(), "an item is not in the ledger"
    assert len(set(lines.tolist())) == len(lines), "an item is stored twice"
    assert len(lines) == apex.status()["replay"]["inserted"], "an acknowledged item is missing"

    steps = np.round(np.log1p(-stored["n_step_return"] * (1 - GAMMA)) / np.log(GAMMA)).astype(int)  # Each pays 1.
    last = ledger[lines + steps - 1]
    assert ((steps >= 1) & (steps <= N_STEP) & (last["episode"] == ledger["episode"][lines])).all()
    assert (stored["action"] == ledger["action"][lines]).all(), "an action was altered"
    assert (stored["next_obs"] == last["next_obs"]).all(), "an observation was altered"
    assert np.allclose(stored["n_step_return"], (1 - GAMMA**steps) / (1 - GAMMA)), "a return was altered"
    assert np.allclose(stored["discount"], np.where(last["end"] == ledger_env.TERMINATED, 0, GAMMA**steps))

    is_stored = np.zeros(len(ledger), bool)
    is_stored[lines] = True
    follows = ledger["episode"][1:] == ledger["episode"][:-1]
    assert has_clients or not (follows & is_stored[1:] & ~is_stored[:-1]).any(), "an episode has a gap"
    is_whole = ~np.isin(ledger["episode"], ledger["episode"][~is_stored])
    lengths = Counter(ledger["episode"].tolist())
    whole = Counter(lengths[episode] for episode in ledger["episode"][is_whole & (ledger["end"] > 0)].tolist())
    reported = Counter(int(row["length"]) for row in read_csv(apex.out / "episodes.csv"))
    assert reported and reported <= whole, "an episode was reported, but is not stored whole"
    unstored = len(ledger) - len(lines)  # Lost in kills, or played only by a probe or the final evaluation.
    return f"{len(lines):,} items and {reported.total():,} episodes; {unstored:,} other steps were never acknowledged"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clients", action="store_true", help="play through clients, with --env remote")
    parser.add_argument("--no-solve", action="store_true", help="end after the faults, solved or not")
    parser.add_argument("--out", type=Path, default=Path(f"runs/faults-{time.strftime('%Y%m%d-%H%M%S')}"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    storm = Storm(arguments.out.resolve(), arguments.seed, has_clients=arguments.clients)
    tally = Counter[str]()
    try:
        storm.recover()
        for number in range(1, arguments.faults + 1):
            fault = storm.strike()
            tally[fault] += 1
            struck = time.monotonic()
            storm.recover()
            print(f"{number}: {fault}, moving again after {time.monotonic() - struck:.1f} s", flush=True)
        storm.finish(solve=not arguments.no_solve)
        print(", ".join(f"{count} {fault}" for fault, count in sorted(tally.items())))
        print(f"audit passed: {audit(storm.apex, has_clients=arguments.clients)}")
        storm.stop("server")
    finally:
        storm.apex.kill_all()
        storm.proxy.close()


if __name__ == "__main__":
    main()
