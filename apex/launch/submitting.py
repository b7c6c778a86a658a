"""Submits a run as a Slurm job, through submitit, and follows it as if it were here."""

import io
import logging
import os
import pickle
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing, redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from apex.config.resolving import RunSpec, probe_settings
from apex.config.sections import REMOTE
from apex.config.settings import check_shared_sections
from apex.core.files import absolute
from apex.core.lazy import import_extra
from apex.core.process import Parent, Subprocess
from apex.core.signals import Stop
from apex.envs.isolation import CodeBundle, import_user_code
from apex.envs.registry import find_spec
from apex.errors import ApexError, UsageError
from apex.launch.carrying import CarriedCode
from apex.launch.launchers import show_line
from apex.launch.options import TrainOptions, check_options, take_folder
from apex.launch.sbatch import sbatch_options
from apex.launch.slurm import slurm
from apex.launch.slurm_job import JobFolder, read_json, run_job
from apex.launch.versions import versions
from apex.report.view import OnProgress, open_view
from apex.run.folder import RunFolder
from apex.run.status import Status

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30.0
"""Between two questions to Slurm, whose controller all users share."""


def prepare(options: TrainOptions) -> tuple[RunSpec | None, RunFolder]:
    """Check what can be checked here, and choose the folder."""
    check_submission(options)
    return None, take_folder(options, probe_settings(options.overrides).env.id)


def check_submission(options: TrainOptions) -> None:
    """Check what a login node can. Only the job builds the environment, and sees the GPU."""
    check_options(options)
    sbatch_options(options.on_options)
    import_extra("submitit", "slurm")
    if not shutil.which("sbatch"):
        raise UsageError("found no `sbatch`: run apex on a login node of the Slurm cluster")
    import_user_code(options.overrides.imports)
    check_shared_sections(options.overrides.values)
    env_id = probe_settings(options.overrides).env.id
    if env_id != REMOTE:
        find_spec(env_id)
    earlier = JobFolder(RunFolder(options.out)).job_id if options.out else None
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
    files = JobFolder(folder)
    files.clear()
    job = pickle.dumps((replace(options, out=folder.path), CarriedCode.pack(code)))
    sbatch = sbatch_options(options.on_options) | {"chdir": str(absolute())}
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
    keeper: Subprocess, files: JobFolder, log_file: Path, stop: Stop, output: TextIO | None, on_progress: OnProgress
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
                if not (last_line.startswith("error: ") and read_json(files.outcome)):  # That one is raised here.
                    show_line(last_line)
            if has_news:
                if (state := next(states, None)) is None:
                    break
                log.info("the job is %s", state)
            if (status := read_json(files.status)) and status != shown:
                show(shown := status)
                if reason := on_progress(status):
                    files.stop_request.write_text(reason)
        if status := (read_json(files.outcome) or {}).get("status"):
            show(status)
    return last_line


def _result(files: JobFolder, job_id: str, last_line: str, stop: Stop) -> Status | None:
    outcome = read_json(files.outcome) or {}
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


def _keep_job(parent: Parent, files: JobFolder, job: bytes, sbatch: dict[str, object], detach: bool) -> None:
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
        while time.monotonic() < ask_at and not (parent.poll(0.5) or read_json(files.outcome)):
            pass


def _submit(files: JobFolder, job: bytes, sbatch: dict[str, object]) -> tuple[str, Path]:
    submitit = import_extra("submitit", "slurm")
    # Python takes the place of the batch script's shell, so that Slurm's signals reach it, and Slurm waits for it.
    executor = submitit.SlurmExecutor(files.path, python=f"exec {shlex.quote(sys.executable)} -P")
    executor.update_parameters(job_name=None, time=None, wckey=None, use_srun=False, additional_parameters=sbatch)
    try:
        with redirect_stderr(io.StringIO()):  # It prints what it also raises.
            submitted = executor.submit(run_job, str(files.path.parent), versions(), job)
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
