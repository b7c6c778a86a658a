"""A whole run inside a Slurm job: the supervisor, the server and the learner on its first node, and actors on all.

It talks to the command that submitted it through files, since a login node often cannot reach the others.
"""

import json
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from apex.core.signals import Stop
from apex.envs.isolation import close_idle_envs
from apex.errors import ApexError, StoppedError, UsageError
from apex.launch import train
from apex.launch.carrying import CarriedCode
from apex.launch.command import own_output, until_signalled
from apex.launch.options import TrainOptions
from apex.launch.roles import install_code
from apex.launch.slurm import slurm
from apex.launch.versions import mismatch, versions
from apex.run.folder import RunFolder
from apex.run.status import Status

log = logging.getLogger(__name__)


class JobFolder:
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


def read_json(path: Path) -> Any:
    """Returns None if the file is empty, or is being written."""
    with suppress(ValueError):
        return json.loads(path.read_bytes())
    return None


def run_job(run_folder: str, wanted_versions: dict[str, str], job: bytes) -> None:
    """Train until the run ends or the job is cancelled. Near the time limit, save and requeue the job."""
    files = JobFolder(RunFolder(Path(run_folder)))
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
def _reporting_errors(files: JobFolder) -> Iterator[None]:
    try:
        yield
    except (ApexError, OSError) as error:
        files.outcome.write_text(json.dumps({"error": str(error), "is_usage": isinstance(error, UsageError)}))
        files.remove_pickles()
        raise


class _Progress:
    """Passes each status to the command, and the command's wish to stop back."""

    def __init__(self, files: JobFolder) -> None:
        self._files = files
        self._earlier = read_json(files.status)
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
