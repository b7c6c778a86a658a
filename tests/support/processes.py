"""Starts apex commands as a user would, and waits for conditions."""

import csv
import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

import apex
from apex.errors import NotFoundError
from apex.run.state import Run
from apex.run.status import read_status, status_without_run
from apex.store.connection import Store
from tests.support.cli import run_here

TOY_ENVS = str(Path(__file__).with_name("toy_envs.py"))

QUICK = [
    "--set=network.width=16",
    "--set=network.layers=1",
    "--set=agent.quantiles=4",
    "--set=replay.min_size=200",
    "--set=learner.batch_size=32",
    "--set=replay.samples_per_insert=1",
    "--set=actor.envs=4",
]
"""Settings for tests of the plumbing, in which nothing has to be learned."""
QUICK_SETTINGS = dict(option.removeprefix("--set=").split("=") for option in QUICK)
"""The same, for `apex.train`."""
PACED = "--set=env.kwargs.pause=2e-3"
ENDLESS = ["--steps=1e9", "--set=replay.samples_per_insert=4"]
"""Follows QUICK, for a run that its test stops. Tests wait for updates, and this way each costs the actor few steps."""


def wait_for(condition, what, timeout=90):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return value


def read_csv(path):
    return list(csv.DictReader(path.read_text().split("\n")[:-1])) if path.exists() else []


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    def __init__(self, command, folder, environment, log):
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.signal = self.popen.send_signal

    @property
    def output(self):
        return self._log.read_text()

    @property
    def is_running(self):
        return self.popen.poll() is None

    def descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def descendant(self, word):
        """The running descendant with `word` among its arguments, if there is one."""
        with suppress(psutil.NoSuchProcess):
            for process in self.descendants():
                with suppress(psutil.Error):
                    if word in process.cmdline():
                        return process
        return None

    def command_lines(self):
        """Those of its descendants, less any that end meanwhile."""
        lines = []
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(process.cmdline()))
        return lines

    def says(self, text):
        wait_for(lambda: text in self.output or not self.is_running, repr(text))
        assert text in self.output

    def ends(self, code=0, timeout=200):
        wait_for(lambda: not self.is_running, f"{self.popen.args[3:5]} to end", timeout=timeout)
        assert self.popen.returncode == code, self.output
        return self.output


class Commands:
    def __init__(self, folder, url, name):
        self.folder = folder
        self.url = url
        self.name = name
        self.out = folder / "runs" / name
        self.started = []

    def start(self, *arguments, private=False, program=(sys.executable, "-m", "apex"), **variables):
        """With `private`, no server or run is named, so `apex train` starts its own."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith("APEX_")}
        if not private:
            environment |= {"APEX_REDIS_URL": self.url, "APEX_RUN": self.name}
        log = self.folder / f"{len(self.started)}-{Path(arguments[0]).name[:20]}.log"
        self.started.append(Process([*program, *arguments], self.folder, environment | variables, log))
        return self.started[-1]

    def run(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).ends(code)

    def learner(self, *arguments, env="Counting-v0"):
        """Without --steps its run is endless, and paced, so that the cores are free while a test waits."""
        if not any(word.startswith("--steps") for word in arguments):
            pace = [PACED] if env in ("Counting-v0", "Troubled-v0") else []
            arguments = (*ENDLESS, *pace, *arguments)
        return self.start("learner", f"--env={env}", f"--import={TOY_ENVS}", *QUICK, *arguments)

    def actor(self, actor_id=0, *arguments, **variables):
        return self.start("actor", f"--id={actor_id}", f"--import={TOY_ENVS}", *arguments, **variables)

    def train_here(self, env=None, settings=None, *, out="run", **options):
        """Trains serially in the test's process, on the shared server. It is for tests that are not about processes."""
        where = {"out": self.folder / out, "redis": self.url, "run": self.name}
        return apex.train(env, settings=settings, serial=True, imports=[TOY_ENVS], **where | options)

    def export(self, run_folder=None):
        """Exports the replay of the run on the server, or of the run in this folder. Returns the file's path."""
        source = [self.folder / run_folder] if run_folder else [f"--redis={self.url}", f"--run={self.name}"]
        run_here("replay", "export", self.folder / "all.npz", *source)
        return self.folder / "all.npz"

    def store(self):
        return Store(self.url, retry_timeout=30)

    def status(self):
        with closing(self.store()) as store:
            try:
                return read_status(Run.open(store, self.name))
            except NotFoundError:
                return status_without_run(store, self.name)

    def until(self, condition, what, timeout=90):
        """Returns the first status that meets the condition."""
        return wait_for(lambda: status if condition(status := self.status()) else None, what, timeout)

    def trains(self, updates=50):
        goal = self.status()["learner_steps"] + updates
        return self.until(lambda status: status["learner_steps"] >= goal, f"{updates} more updates")

    def kill_all(self):
        for process in self.started:
            if process.is_running:
                for member in [*process.descendants(), process.popen]:
                    with suppress(psutil.Error):
                        member.kill()
                process.popen.wait()
