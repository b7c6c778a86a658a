"""A whole run as a Slurm job. The command submits it through submitit and follows it, and the job does the training.

The job has the supervisor, the server and the learner on its first node, and actors on every node. The two sides talk
through the files of a `_JobFolder`, since a login node often cannot reach the others.
"""

import io
import json
import logging
import os
import pickle
import re
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from apex.config.resolving import RunSpec, probe_settings
from apex.config.sections import REMOTE
from apex.config.settings import check_shared_sections
from apex.core.files import absolute
from apex.core.lazy import import_extra
from apex.core.process import Parent, Subprocess
from apex.core.signals import Stop
from apex.envs.isolation import CodeBundle, close_idle_envs, import_user_code
from apex.envs.registry import find_spec
from apex.errors import ApexError, StoppedError, UsageError
from apex.launch import train
from apex.launch.carrying import CarriedCode
from apex.launch.command import own_output, until_signalled
from apex.launch.launchers import show_line
from apex.launch.options import TrainOptions, check_options, take_folder
from apex.launch.roles import install_code
from apex.launch.slurm import slurm
from apex.launch.versions import mismatch, versions
from apex.report.view import OnProgress, open_view
from apex.run.folder import RunFolder
from apex.run.status import Status

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 300
"""How long before its time limit a job stops. A short job keeps a quarter of its time instead."""
_LONGEST_PAUSE = 30.0
"""Between two questions to Slurm, whose controller all users share."""
_SIZES = {"cpus-per-task", "cpus-per-gpu", "mincpus", "exclusive", "oversubscribe"}
_MEMORY = {"mem", "mem-per-cpu", "mem-per-gpu"}
_OURS = {"array", "chdir", "clusters", "error", "ntasks", "ntasks-per-node", "open-mode", "output", "wait", "wrap"}


class _JobFolder:
    """`slurm/` in the run's folder, which only its owner can open.

    Its files are written in place, since over NFS a new name may take a minute to appear on another host.
    """

    def __init__(self, run: RunFolder) -> None:
        self.path = run.path / "slurm"
        self.job_id = self.path / "job-id"
        self.status = self.path / "status.json"
        """The latest status of a run that is training."""
        self.outcome = self.path / "outcome.json"
        """The last status, or the error, with which the job has ended."""
        self.stop_request = self.path / "stop-request"

    def clear(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        self.path.chmod(0o700)
        self.remove_pickles()
        for file in (self.status, self.outcome, self.stop_request):
            file.write_text("")

    def remove_pickles(self) -> None:
        for file in self.path.glob("*.pkl"):
            file.unlink(missing_ok=True)


def _read_json(path: Path) -> Any:
    """Returns None if the file is empty, or is being written."""
    with suppress(ValueError):
        return json.loads(path.read_bytes())
    return None


# The side that submits.


def prepare(options: TrainOptions) -> tuple[RunSpec | None, RunFolder]:
    """Check what can be checked here, and choose the folder."""
    check_submission(options)
    return None, take_folder(options, probe_settings(options.overrides).env.id)


def check_submission(options: TrainOptions) -> None:
    """Check what a login node can. Only the job builds the environment, and sees the GPU."""
    check_options(options)
    _sbatch_options(options.on_options)
    import_extra("submitit", "slurm")
    if not shutil.which("sbatch"):
        raise UsageError("found no `sbatch`: run apex on a login node of the Slurm cluster")
    import_user_code(options.overrides.imports)
    check_shared_sections(options.overrides.values)
    env_id = probe_settings(options.overrides).env.id
    if env_id != REMOTE:
        find_spec(env_id)
    earlier = _JobFolder(RunFolder(options.out)).job_id if options.out else None
    if earlier and earlier.exists() and _state(earlier.read_text()):
        raise UsageError(f"Slurm job {earlier.read_text()} has the run in {options.out}: cancel it, or let it end")


def run_training(
    options: TrainOptions,
    spec: RunSpec | None,
    folder: RunFolder,
    code: CodeBundle,
    stop: Stop,
    *,
    output: TextIO | None = None,
    on_progress: OnProgress = lambda status: None,
) -> Status | None:
    """Submit the job, and follow it as if the run were here. With `options.detach`, return once it is submitted."""
    files = _JobFolder(folder)
    files.clear()
    job = pickle.dumps((replace(options, out=folder.path), CarriedCode.pack(code)))
    sbatch = _sbatch_options(options.on_options) | {"chdir": str(absolute())}
    # What describes a job that this command is itself a part of would leak into the new one.
    variables = {name: value for name, value in os.environ.items() if not re.match("SLURMD?_(?!CONF)", name)}
    keeper = Subprocess(_keep_job, files, job, sbatch, options.detach, grace=None, ignores_signals=True, env=variables)
    with closing(keeper):
        try:
            folder.unlock("train")  # The job takes it.
            job_id, log_file = keeper.recv()
            log.info("submitted Slurm job %s, which logs to %s", job_id, log_file)
            if options.detach:
                log.info("watch it with `apex monitor %s`, and stop it with `scancel %s`", folder.path, job_id)
                return None
            last_line = _follow(keeper, files, log_file, stop, output, on_progress)
        finally:
            keeper.stop()
            keeper.wait()
    return _result(files, job_id, last_line, stop)


def _follow(
    keeper: Subprocess, files: _JobFolder, log_file: Path, stop: Stop, output: TextIO | None, on_progress: OnProgress
) -> str:
    """Show the job's state, log and progress until it has left the queue. Returns the last line of its log."""
    job_log = _Tail(log_file)
    states = iter(keeper)
    shown = None
    last_line = ""
    with open_view(output) as show:
        while True:
            if stop.is_set():
                keeper.stop()
            has_news = keeper.poll(0.5)
            for last_line in job_log.new_lines():
                if not (last_line.startswith("error: ") and _read_json(files.outcome)):  # That one is raised here.
                    show_line(last_line)
            if has_news:
                if (state := next(states, None)) is None:
                    break
                log.info("the job is %s", state)
            if (status := _read_json(files.status)) and status != shown:
                show(shown := status)
                if reason := on_progress(status):
                    files.stop_request.write_text(reason)
        if status := (_read_json(files.outcome) or {}).get("status"):
            show(status)
    return last_line


def _result(files: _JobFolder, job_id: str, last_line: str, stop: Stop) -> Status | None:
    outcome = _read_json(files.outcome) or {}
    if "error" in outcome:
        raise (UsageError if outcome["is_usage"] else ApexError)(outcome["error"])
    status: Status | None = outcome.get("status")
    if stop.is_set() or (status and status["state"] == "finished"):
        return status
    if outcome:
        raise ApexError(
            f"Slurm job {job_id} was cancelled. Its run is saved in {files.path.parent}, and can be resumed"
        )
    cause = f"its last words were: {last_line}" if last_line else "it was cancelled, or its node lacks that folder"
    raise ApexError(f"Slurm job {job_id} has ended, and left no result in {files.path.parent}: {cause}")


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def new_lines(self) -> Iterator[str]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if line.endswith(b"\n"):
                    self._position += len(line)
                    yield line.decode(errors="replace").rstrip()


def _sbatch_options(given: Mapping[str, object]) -> dict[str, object]:
    """Complete the user's options of sbatch. A job that names no size takes whole nodes."""
    options = {name.replace("_", "-").lstrip("-"): value for name, value in given.items()}
    for name, value in options.items():
        if name in _OURS:
            raise UsageError(f"apex sets sbatch's --{name} itself: leave it out")
        if not re.fullmatch(r"[a-z][a-z-]+", name) or "\n" in str(value):
            raise UsageError(f"{name!r} is not a long option of sbatch with one value, such as nodes=2")
    margin = min(_SECONDS_TO_SAVE, _seconds_of(str(options["time"])) // 4) if "time" in options else _SECONDS_TO_SAVE
    defaults: dict[str, object] = {"job-name": "apex", "export": "ALL", "signal": f"B:USR2@{margin}"}
    defaults |= {"ntasks-per-node": 1, "requeue": True, "no-kill": True}
    if not _SIZES & options.keys():
        defaults["exclusive"] = True
    if (defaults | options).get("exclusive") and not _MEMORY & options.keys():
        defaults["mem"] = 0
    return {name: value for name, value in (defaults | options).items() if value is not False}


def _seconds_of(limit: str) -> int:
    """Read a time as sbatch does: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        raise UsageError(f"time={limit} is not one of Slurm's times: write it like 90 (minutes), 4:00:00 or 2-12")
    days, _, clock = limit.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def _keep_job(parent: Parent, files: _JobFolder, job: bytes, sbatch: dict[str, object], detach: bool) -> None:
    """Submit the job, and send each change of its state. If the command stops or dies, end the job."""
    job_id, log_file = _submit(files, job, sbatch)
    files.job_id.write_text(job_id)
    parent.send((job_id, log_file))
    if detach:
        return None
    submitted_at = time.monotonic()
    said = None
    while True:
        with suppress(ApexError):  # The job outlasts a controller that is down.
            state = _state(job_id)
            if state is None:
                return files.remove_pickles()
            if state != said:
                parent.send(said := state)
            if parent.poll():
                # Unlike a cancellation, a signal leaves the job all the time that it needs to save.
                slurm("scancel", *(["--batch", "--signal=TERM"] if state == "running" else []), job_id)
        time.sleep(1)
        ask_at = time.monotonic() + min(_LONGEST_PAUSE, (time.monotonic() - submitted_at) / 20)
        while time.monotonic() < ask_at and not (parent.poll(0.5) or _read_json(files.outcome)):
            pass


def _submit(files: _JobFolder, job: bytes, sbatch: dict[str, object]) -> tuple[str, Path]:
    submitit = import_extra("submitit", "slurm")
    # Python takes the place of the batch script's shell, so that Slurm's signals reach it, and Slurm waits for it.
    executor = submitit.SlurmExecutor(files.path, python=f"exec {shlex.quote(sys.executable)} -P")
    executor.update_parameters(job_name=None, time=None, wckey=None, use_srun=False, additional_parameters=sbatch)
    try:
        with redirect_stderr(io.StringIO()):  # It prints what it also raises.
            submitted = executor.submit(_run_job, str(files.path.parent), versions(), job)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        files.remove_pickles()
        raise UsageError(f"Slurm refused the job: {error}") from None
    return submitted.job_id, submitted.paths.stderr


def _state(job_id: str) -> str | None:
    """Return a job's state, with the reason if it waits, or None once it has left the queue."""
    for line in slurm("squeue", "--me", "--all", "--noheader", "--format=%i %T %r").splitlines():
        number, state, reason = line.split(maxsplit=2)
        if number == job_id:
            return f"pending ({reason})" if state == "PENDING" and reason != "None" else state.lower()
    return None


# The side of the job.


def _run_job(run_folder: str, wanted_versions: dict[str, str], job: bytes) -> None:
    """Train until the run ends or the job is cancelled. Near the time limit, save and requeue the job."""
    files = _JobFolder(RunFolder(Path(run_folder)))
    with until_signalled("train", user_code=True) as stop, _reporting_errors(files):
        files.outcome.write_text("")
        # Only this signal stops the run without an exit code. submitit's own handler would requeue before saving.
        signal.signal(signal.SIGUSR2, lambda *_: threading.Thread(target=stop.set).start())
        signal.signal(signal.SIGCONT, signal.SIG_DFL)
        if difference := mismatch(versions(), wanted_versions):
            raise ApexError(f"cannot start on {os.environ['SLURMD_NODENAME']}: {difference}")
        progress = _Progress(files)
        options, carried = pickle.loads(job)
        status = None
        with suppress(StoppedError):
            status = _train(options, carried, stop, progress)
        is_finished = status is not None and status["state"] == "finished"
        if stop.is_set() and not (stop.exit_code or is_finished):
            _requeue(progress)
        else:
            files.outcome.write_text(json.dumps({"status": status}))
        if is_finished:
            files.remove_pickles()
    sys.exit(0)  # If this returned, submitit would leave a pickle of the result.


@contextmanager
def _reporting_errors(files: _JobFolder) -> Iterator[None]:
    try:
        yield
    except (ApexError, OSError) as error:
        files.outcome.write_text(json.dumps({"error": str(error), "is_usage": isinstance(error, UsageError)}))
        files.remove_pickles()
        raise


class _Progress:
    """Passes each status to the command, and the command's wish to stop back."""

    def __init__(self, files: _JobFolder) -> None:
        self._files = files
        self._earlier = _read_json(files.status)
        self._first_steps: tuple[int, int] | None = None
        self._written_at = 0.0
        self.has_advanced = False

    @property
    def seconds_left(self) -> float | None:
        """What the job had left of the run's time limit before it was requeued."""
        learner = (self._earlier or {}).get("learner") or {}
        return learner.get("seconds_left")

    def __call__(self, status: Status) -> str | None:
        steps = status["env_steps"], status["learner_steps"]
        self._first_steps = self._first_steps or steps
        self.has_advanced = steps != self._first_steps
        if time.monotonic() - self._written_at < 1:
            return None
        self._written_at = time.monotonic()
        with suppress(OSError):  # Training never dies of reporting.
            self._files.status.write_text(json.dumps(status))
            return self._files.stop_request.read_text() or None
        return None


def _train(options: TrainOptions, carried: CarriedCode, stop: Stop, progress: _Progress) -> Status | None:
    with tempfile.TemporaryDirectory(prefix="apex-code-") as scratch:
        code = carried.unpack(Path(scratch).resolve())
        sys.path[:] = code.path
        if code.pickled:
            install_code(code)
        options = replace(options, overrides=replace(options.overrides, imports=code.imports))
        spec, folder = train.prepare(options)
        close_idle_envs()  # The one that was probed may hold a robot, a port or a licence.
        if spec:
            spec = replace(spec, imports=carried.code.imports)  # The commands that the run suggests name the originals.
            if spec.settings.run.time_limit and progress.seconds_left is not None:
                options = replace(options, seconds_used=spec.settings.run.time_limit - progress.seconds_left)
        return train.run_training(
            options, spec, folder, code, stop, output=own_output(), on_progress=progress, carried=carried
        )


def _requeue(progress: _Progress) -> None:
    if not progress.has_advanced:
        raise ApexError("the job's time was up before the run had taken a step: give it more, as in time=1:00:00")
    log.info("the job's time is nearly up: the run is saved, and goes back into the queue")
    slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"], ends_this_job=True)
