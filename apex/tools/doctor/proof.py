"""Proves a device with every built-in agent. Each step is a process, so a crash or a hang is only a finding."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from apex.agents.devices import check_device
from apex.errors import ApexError
from apex.jit.cache import NOT_COMPILED, NOT_REPLAYED, REPLAYED
from apex.report.tables import read_table
from apex.run.checkpoints import load_checkpoint
from apex.tools.doctor.findings import Finding

SECONDS = 450.0
"""With the quick checks and a last process's time to stop, that is under 8 minutes."""
_SECONDS_TO_STOP = 15.0
_TOLERANCE = 0.1
"""Rounding, as in a GPU's TF32, can turn a choice of action. A wrong update differs by about its own size."""


class Case(NamedTuple):
    settings: tuple[str, ...]
    steps: int
    """Of the run, and again of its resumption. With 0, there is no run."""
    is_compared: bool = True
    on_cpu: bool = True
    compiles_on_cuda: bool = True


_PONG = ("env.id=ALE/Pong-v5", "replay.min_size=500", "replay.capacity=10000")
_EXACT = ("run.preset=atari-gpu", "agent.noisy=false", "learner.precision=float32", "learner.batch_size=16")
_SHORT_SEQUENCES = ("run.preset=r2d2-small", "r2d2.length=4", "r2d2.period=2", "r2d2.burn_in=2")
CASES = {
    "dqn": Case(("env.id=CartPole-v1", "agent.noisy=false", "agent.epsilon=0.1", "agent.target_every=7"), 10_000),
    "dpg": Case(("env.id=Pendulum-v1", "run.preset=dpg", "replay.min_size=500"), 2_000),
    # Its update draws actions, which differ between devices.
    "sac": Case(("env.id=Pendulum-v1", "replay.min_size=500"), 1_000, is_compared=False),
    # cuDNN's recurrent layers cannot be compiled, so on CUDA a graph of the eager update is as fast as it gets.
    "r2d2": Case(_SHORT_SEQUENCES, 2_000, compiles_on_cuda=False),
    # The defaults, with noisy layers and bfloat16. On CUDA its update is a CUDA graph, since it waits for no compiler.
    "atari": Case(_PONG, 1_000, is_compared=False),
    "images": Case((*_PONG, *_EXACT), 0, on_cpu=False),  # A CPU does not compile these convolutions by default.
}


def prove(device: str, seconds: float = SECONDS) -> Iterator[Finding]:
    deadline = time.monotonic() + seconds
    kind = check_device(device)
    for name, case in CASES.items():
        if (kind == "cpu" and not case.on_cpu) or (
            _PONG[0] in case.settings and not importlib.util.find_spec("ale_py")
        ):
            continue
        for topic, step in [("update", _compare)] * case.is_compared + [("run", _run_and_resume)] * bool(case.steps):
            try:
                yield step(case, device, kind, deadline)._replace(topic=f"{name} {topic}")
            except ApexError as error:
                yield Finding("FAILED", f"{name} {topic}", str(error))


def _compare(case: Case, device: str, kind: str, deadline: float) -> Finding:
    output, log = _python(f"{__package__}.comparison", *case.settings, f"learner.device={device}", deadline=deadline)
    result = json.loads(output.splitlines()[-1])
    text = (
        f"differs from the eager update on the CPU by {result['difference']:.1e}; "
        f"{result['rate']:,.0f} updates/s, against its {result['reference_rate']:,.0f}"
    )
    if result["difference"] > _TOLERANCE:
        return Finding("FAILED", "", text, "set learner.compile = false, and report this")
    return _by_speed(case, kind, text, log, is_replayed=result["is_replayed"], is_compiled=result["is_compiled"])


def _run_and_resume(case: Case, device: str, kind: str, deadline: float) -> Finding:
    settings = [*case.settings, f"learner.device={device}", f"actor.device={device}", "learner.report_every=1"]
    settings += ["learner.compile=true"] * case.is_compared
    with tempfile.TemporaryDirectory() as folder:
        train = ["apex", "train", f"--out={folder}", "--actors=1", *(f"--set={each}" for each in settings)]
        _python(*train, f"--steps={case.steps}", deadline=deadline)
        first = load_checkpoint(Path(folder), "last").counters
        _, log = _python(*train, f"--steps={first.env_steps + case.steps}", deadline=deadline)
        last, rows = load_checkpoint(Path(folder), "last").counters, read_table(Path(folder, "metrics.csv"))
    if f"from its checkpoint at update {first.learner_steps:,}" not in log or last.learner_steps <= first.learner_steps:
        raise ApexError(f"it did not go on from update {first.learner_steps:,}")
    steps, updates = (np.nanmax(rows[f"{name}_per_second"]) for name in ("produced", "updates"))
    text = f"resumed, to {last.env_steps:,} steps and {last.learner_steps:,} updates"
    text += f"; up to {steps:,.0f} steps/s and {updates:,.0f} updates/s"
    is_replayed = REPLAYED in log and NOT_REPLAYED not in log
    return _by_speed(case, kind, text, log, is_replayed=is_replayed, is_compiled=NOT_COMPILED not in log)


def _by_speed(case: Case, kind: str, text: str, log: str, *, is_replayed: bool, is_compiled: bool) -> Finding:
    """The finding for an update that works, on this `kind` of device. If it is slow, the log has the reason."""
    if kind == "cuda" and not is_replayed:
        return Finding("slow", "", text, _line_with(NOT_REPLAYED, log))
    if not is_compiled and (kind != "cuda" or case.compiles_on_cuda):
        return Finding("slow", "", text, _line_with(NOT_COMPILED, log))
    return Finding("ok", "", text)


def _line_with(words: str, log: str) -> str:
    return next((line for line in log.splitlines() if words in line), f"the update {words}, and the log has no reason")


def _python(*arguments: str, deadline: float) -> tuple[str, str]:
    """A module's output and its log. The runs are on private servers, whatever the user's variables say."""
    if time.monotonic() >= deadline:
        raise ApexError("there was no time left. What was compiled is cached, so a second try gets further")
    variables = {name: value for name, value in os.environ.items() if name not in ("APEX_REDIS_URL", "APEX_RUN")}
    command, pipe = [sys.executable, "-P", "-m", *arguments], subprocess.PIPE
    with subprocess.Popen(command, env=variables, stdout=pipe, stderr=pipe, text=True, errors="replace") as process:
        try:
            output, log = process.communicate(timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise ApexError("it did not finish in time") from None
        finally:
            _end(process)
    if process.returncode:
        raise ApexError(f"exit code {process.returncode}: {_last_line(log)}")
    return output, log


def _end(process: "subprocess.Popen[str]") -> None:
    process.terminate()
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()


def _last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][:500]
