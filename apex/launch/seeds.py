"""Several seeds of one experiment. Each is a whole run, in a folder and a process of its own."""

import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from apex.config.resolving import RunSpec, probe_settings, resumed_settings
from apex.config.sections import REMOTE
from apex.config.settings import Settings, is_read
from apex.config.sources import OPTION, Overrides, saved_settings
from apex.core.host import cores, free_memory
from apex.core.process import Parent, Subprocess
from apex.core.signals import Stop
from apex.envs.arranging import is_numbered
from apex.envs.isolation import CodeBundle, close_idle_envs, import_user_code
from apex.errors import ApexError, UsageError
from apex.launch import submitting, train
from apex.launch.command import own_output, until_signalled
from apex.launch.launchers import Forwarder, show_line
from apex.launch.options import TrainOptions, check_options, default_name, take_folder
from apex.launch.planning import plan_offline
from apex.launch.roles import install_code
from apex.run.demo_buffers import demo_files
from apex.run.folder import RunFolder
from apex.run.status import Status
from apex.store.address import MAX_NAME_LENGTH

log = logging.getLogger(__name__)

MAX_SEEDS = 1000

_CORES_PER_RUN = 2
_BYTES_PER_RUN = 1_500_000_000
"""For its processes. The replay comes on top, once in the server and once in the learner."""


def runner_of(options: TrainOptions) -> ModuleType:
    """The module whose `prepare` and `run_training` make one run."""
    return submitting if options.on == "slurm" else train


def begun_in(path: Path | None) -> dict[int, RunFolder]:
    """The seeds that have a run in this folder, in order."""
    folders = RunFolder(path).path.glob("seed-*") if path else ()
    found = {
        int(number): RunFolder(each) for each in folders if (number := each.name.removeprefix("seed-")).isdecimal()
    }
    return {seed: found[seed] for seed in sorted(found) if found[seed].label()}


@dataclass
class Seed:
    number: int
    options: TrainOptions
    folder: Path
    status: Status | None = None
    """The newest that its run has sent."""
    failure: str = ""


@dataclass(frozen=True)
class Plan:
    folder: RunFolder
    seeds: list[Seed]
    at_once: int
    spec: RunSpec | None
    """Of the first seed, unless only a Slurm job can tell."""


def prepare(options: TrainOptions, count: int | None, at_once: int | None) -> Plan:
    """Check all that can be checked before anything starts, and take the folder. A resume needs no `count`."""
    check_options(options)
    if options.out and RunFolder(options.out).label():
        raise UsageError(f"{options.out} holds a single run: for several seeds, choose another --out")
    begun = begun_in(options.out)
    lowest = min(begun, default=None)
    first = Settings.from_values({"run.seed": options.overrides.values.get("run.seed", 0)}).run.seed
    has_seed = "run.seed" in options.overrides.values
    if lowest is not None and not has_seed:
        first = lowest
    numbers = list(range(first, first + (count or 1))) if count or has_seed else list(begun)
    for_new_seeds = options.overrides
    if lowest is not None and not set(numbers) <= set(begun):
        for_new_seeds = _like(begun[lowest], options)

    def overrides_of(seed: int) -> Overrides:
        base = options.overrides if seed in begun else for_new_seeds
        return replace(base, values=base.values | {"run.seed": seed}, sources=base.sources | {"run.seed": OPTION})

    spec = None
    env_id = probe_settings(for_new_seeds).env.id
    if env_id == REMOTE:
        raise UsageError("clients play in one run: train each seed by itself, with --seed")
    if options.on == "slurm":
        submitting.check_submission(replace(options, overrides=for_new_seeds, out=None))
    else:
        spec = plan_offline(overrides_of(numbers[0]), begun.get(numbers[0]), steps_here=options.steps_here)
        close_idle_envs()  # The one that was probed may hold a robot, a port or a licence.
    folder = take_folder(options, env_id)

    seeds = []
    for number in numbers:
        path = folder.path / f"seed-{number}"
        suffix = f"-{path.name}"
        stem = options.name or default_name(folder)
        name = None if number in begun else stem[: MAX_NAME_LENGTH - len(suffix)] + suffix
        own = replace(options, overrides=overrides_of(number), out=path, name=name, steps_here=options.serial)
        seeds.append(Seed(number, own, path))
    return Plan(folder, seeds, min(len(seeds), at_once or _usual_at_once(options, spec)), spec)


def _like(sibling: RunFolder, options: TrainOptions) -> Overrides:
    """A seed that begins later gets the settings of one that has begun, changed only as a resume could."""
    settings = saved_settings(sibling)
    if settings is None:
        return options.overrides
    if demo_files(sibling.demos) and not options.demos:
        raise UsageError(f"{sibling.path} has demonstrations: give the same --demos for the seeds that begin now")
    import_user_code(options.overrides.imports)
    unseeded = {name: value for name, value in options.overrides.values.items() if name != "run.seed"}
    settings = resumed_settings(replace(options.overrides, values=unseeded), settings)
    stored = {name: value for name, value in settings.values().items() if is_read(name, settings.agent.kind)}
    given = options.overrides
    sources = dict.fromkeys(stored, sibling.path.name) | given.sources
    return replace(given, values=stored | given.values, sources=sources)


def _usual_at_once(options: TrainOptions, spec: RunSpec | None) -> int:
    """Slurm queues jobs itself. Runs take turns on a Ray cluster, or if each needs the very same simulators."""
    if spec is None:
        return MAX_SEEDS
    settings = spec.settings
    if options.on or settings.actor.envs == 1 or is_numbered(settings.env) or is_numbered(settings.env, by="$actor"):
        return 1
    items = min(settings.replay.capacity, settings.run.steps or settings.replay.capacity)
    fitting = free_memory() // (_BYTES_PER_RUN + 2 * items * spec.item_bytes)
    return max(1, min(cores() // (1 if options.serial else _CORES_PER_RUN), fitting))


def run_seeds(
    plan: Plan, code: CodeBundle, stop: Stop, on_progress: Callable[[Seed], str | None] = lambda seed: None
) -> None:
    """Train each seed, and note its last status or its failure. `on_progress` ends one by returning a reason."""
    log.info("training %d seeds, %d at a time, into %s", len(plan.seeds), plan.at_once, plan.folder.path)
    waiting = list(plan.seeds)
    running: list[_SeedProcess] = []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="apex-seeds-")))
        stack.callback(_stop_all, running)
        while (waiting or running) and not stop.is_set():
            while waiting and len(running) < plan.at_once:
                running.append(_SeedProcess(waiting.pop(0), code, scratch, max(1, cores() // plan.at_once)))
            for process in list(running):
                for seed in process.news():
                    if reason := on_progress(seed):
                        process.request_stop(reason)
                if process.is_over:
                    running.remove(process)
            time.sleep(0.1)


def raise_failures(plan: Plan) -> None:
    if failed := [seed for seed in plan.seeds if seed.failure]:
        causes = "; ".join(f"seed {seed.number}: {seed.failure}" for seed in failed)
        raise ApexError(f"{len(failed)} of the {len(plan.seeds)} seeds in {plan.folder.path} failed. {causes}")


def _stop_all(running: list["_SeedProcess"]) -> None:
    for process in running:
        process.stop()
    for process in running:
        while not process.is_over:
            list(process.news())
            time.sleep(0.1)


class _SeedProcess:
    """One seed's `apex train`. Any message would stop it at once, so a reason to end in good order goes by a file."""

    def __init__(self, seed: Seed, code: CodeBundle, scratch: Path, own_cores: int) -> None:
        self.is_over = False
        self._seed = seed
        self._stop_request = scratch / str(seed.number)
        self._is_stopping = False
        variables = {} if seed.options.on else {"PYTHON_CPU_COUNT": str(own_cores)}
        self._child = Subprocess(
            _train_seed,
            seed.options,
            code,
            self._stop_request,
            title=["apex", "train", f"--seed={seed.number}"],
            grace=None,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables | {"PYTHONUNBUFFERED": "1"},
        )
        self._output = Forwarder(self._child, lambda line: show_line(f"seed {seed.number} | {line}"))

    def news(self) -> Iterator[Seed]:
        """Take its messages, which are statuses and at last perhaps a cause. Yields the seed if it has advanced."""
        before = self._seed.status
        while not self.is_over and self._child.poll():
            try:
                message = self._child.recv()
            except ApexError as death:
                self._end(death)
            else:
                if isinstance(message, str):
                    self._seed.failure = message
                else:
                    self._seed.status = message
        if self._seed.status is not before and not self.is_over:
            yield self._seed

    def request_stop(self, reason: str) -> None:
        if not self._stop_request.exists():
            self._stop_request.write_text(reason)

    def stop(self) -> None:
        self._is_stopping = True
        self._child.stop()

    def _end(self, death: ApexError) -> None:
        seed = self._seed
        code = self._child.wait()
        last_line = self._output.finish()
        self._child.close()
        self.is_over = True
        if code and not self._is_stopping:
            seed.failure = seed.failure or (last_line if code == 1 else str(death))
        if seed.failure:
            log.warning("seed %d has failed, and the others go on: %s", seed.number, seed.failure)


def _train_seed(parent: Parent, options: TrainOptions, code: CodeBundle, stop_request: Path) -> None:
    def on_progress(status: Status) -> str | None:
        parent.send(status)
        with suppress(FileNotFoundError):
            return stop_request.read_text()
        return None

    with until_signalled("train", user_code=True, supervisor=parent) as stop:
        if code.pickled:
            install_code(code)
        runner = runner_of(options)
        spec, folder = runner.prepare(options)
        if not options.serial:
            close_idle_envs()
        if status := runner.run_training(
            options, spec, folder, code, stop, output=own_output(), on_progress=on_progress
        ):
            parent.send(status)
