"""`apex doctor`: quick checks of a machine, and a proof of its device with every built-in agent."""

import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from packaging.requirements import Requirement

from apex.agents.devices import check_device, choose_device
from apex.config.sources import Overrides, library_versions
from apex.core.host import cores, free_memory
from apex.core.process import Parent, ProcessDiedError, Subprocess
from apex.envs.isolation import CodeBundle
from apex.errors import ApexError
from apex.jit.cache import (
    NOT_COMPILED,
    NOT_REPLAYED,
    REPLAYED,
    cache_fault,
    find_compiler,
    has_cuda_toolkit,
    packages_folder,
)
from apex.launch.command import own_output, until_signalled
from apex.launch.options import TrainOptions
from apex.launch.train import prepare, run_training
from apex.report.tables import read_table
from apex.report.text import printable, size_text
from apex.run.checkpoints import load_checkpoint
from apex.store.connection import Store
from apex.store.server import LocalServer

_OLDEST_DRIVERS = {"12": 525, "13": 580}
"""By the major version of CUDA, from NVIDIA's table of minor version compatibility."""
_SECONDS_TO_PROVE = 450.0
"""With the quick checks and a last process's time to stop, that is under 8 minutes."""
_SECONDS_TO_STOP = 15.0
_TOLERANCE = 0.1
"""Rounding, as in a GPU's TF32, can turn a choice of action. A wrong update differs by about its own size."""


class Finding(NamedTuple):
    """A line of the doctor's report."""

    verdict: Literal["ok", "slow", "FAILED"]
    """With "slow", apex works, but not as fast as it could."""
    topic: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        line = printable(f"{self.verdict:<7}{self.topic:<14}{self.text}")
        return f"{line}\n{'':<21}-> {printable(self.remedy)}" if self.remedy else line


class Case(NamedTuple):
    """An agent and a task for the proof."""

    settings: tuple[str, ...]
    steps: int
    """Of the run, and again of its resumption. With 0, there is no run."""
    is_compared: bool = True
    """Whether its update is compared with the eager one on the CPU."""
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


def check_machine(url: str | None, device: str) -> Iterator[Finding]:
    yield Finding("ok", "system", f"{platform.platform()}, {cores()} cores, {size_text(free_memory())} free")
    yield _versions()
    yield _server(url)
    yield _compiler()
    yield _cache()
    gpus = _output("nvidia-smi", "--query-gpu=driver_version,name,memory.total", "--format=csv,noheader")
    yield _driver(gpus)
    # With a GPU in the machine, falling back to the CPU is a fault, and its cause is wanted.
    found = _device("cuda" if device == "auto" and gpus else device)
    yield found
    if found.verdict == "ok" and found.text.startswith("cuda"):
        yield _cuda_toolkit()


def _versions() -> Finding:
    text = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    wanted = []
    with suppress(metadata.PackageNotFoundError):
        wanted = [each for each in map(Requirement, metadata.requires("apex-replay") or ()) if not each.marker]
    if unmet := " ".join(f"'{each}'" for each in wanted if not _is_installed(each)):
        return Finding("FAILED", "versions", text, f"run: pip install {unmet}")
    return Finding("ok", "versions", text)


def _is_installed(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def _server(url: str | None) -> Finding:
    try:
        with ExitStack() as stack:
            server_url = url or stack.enter_context(LocalServer()).url
            store = stack.enter_context(closing(Store(server_url)))
            store.check_server()
            info = next(iter(store.primaries().values()))
    except (ApexError, OSError) as error:
        return Finding("FAILED", "server", str(error))
    kind = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {info['redis_version']}"
    return Finding("ok", "server", f"{kind} answers at {store.address}" if url else f"{kind} starts and answers")


def _compiler() -> Finding:
    remedy = "install g++ 10 or later, or name a C++ compiler in CXX. Until then, apex runs without compiling"
    compiler = find_compiler()
    if not compiler:
        return Finding("slow", "compiler", "none was found", remedy)
    version = _output(compiler, "--version").partition("\n")[0] or compiler
    flags = ["-std=c++20", "-xc++", "-E", "-dM", "-include", "omp.h" if sys.platform == "linux" else "version"]
    if not _output(compiler, *flags, os.devnull):
        return Finding("slow", "compiler", f"{version} lacks C++20 or OpenMP", remedy)
    return Finding("ok", "compiler", version)


def _cache() -> Finding:
    if fault := cache_fault():
        return Finding("slow", "cache", fault, "set XDG_CACHE_HOME to a folder that can be written")
    folder = packages_folder()
    return Finding("ok", "cache", f"{len(list(folder.glob('*.pt2')))} compiled graphs in {folder}")


def _driver(gpus: str) -> Finding:
    import torch

    if not gpus:
        return Finding("ok", "driver", "nvidia-smi finds no GPU")
    version = gpus.partition(",")[0]
    cuda = torch.version.cuda
    cards = "; ".join(line.partition(", ")[2] for line in gpus.splitlines())
    text = f"NVIDIA {version} for {cards}. torch is built {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
    oldest = _OLDEST_DRIVERS.get(str(cuda).partition(".")[0], 0)
    major = version.partition(".")[0]
    if major.isdecimal() and int(major) < oldest:
        remedy = f"update the driver to {oldest} or later, or install a torch for an older CUDA from pytorch.org"
        return Finding("FAILED", "driver", text, remedy)
    return Finding("ok", "driver", text)


def _device(name: str) -> Finding:
    import torch

    try:
        device = choose_device(name)
    except ApexError as error:
        return Finding("FAILED", "device", str(error))
    if device.type == "cuda":
        return Finding("ok", "device", f"{device}, {torch.cuda.get_device_name(device)}")
    model = torch.cpu.get_capabilities().get("cpu_name") if device.type == "cpu" else None
    return Finding("ok", "device", f"{device}, {model}" if model else str(device))


def _cuda_toolkit() -> Finding:
    if has_cuda_toolkit():
        return Finding("ok", "CUDA toolkit", "it is there, with Triton")
    remedy = "install both, and set CUDA_HOME. Until then, the update is replayed as a CUDA graph without compiling"
    return Finding("slow", "CUDA toolkit", "it or Triton is missing", remedy)


def _output(*command: str) -> str:
    """Run another program, and return what it prints, or nothing if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    return ""


def prove(device: str, seconds: float = _SECONDS_TO_PROVE) -> Iterator[Finding]:
    """Compare, train and resume each case on the device. Each step is a process, so a crash or a hang is a finding."""
    deadline = time.monotonic() + seconds
    kind = check_device(device)
    for name, case in CASES.items():
        lacks_atari = _PONG[0] in case.settings and not importlib.util.find_spec("ale_py")
        if lacks_atari or (kind == "cpu" and not case.on_cpu):
            continue
        for topic, step, applies in (("update", _compare, case.is_compared), ("run", _run_and_resume, case.steps > 0)):
            try:
                if applies:
                    yield step(case, device, kind, deadline)._replace(topic=f"{name} {topic}")
            except ApexError as error:
                yield Finding("FAILED", f"{name} {topic}", str(error))


def _compare(case: Case, device: str, kind: str, deadline: float) -> Finding:
    from apex.tools.compare_update import compare_in_child  # The children that only supervise do without torch.

    result, log = _in_child(compare_in_child, [*case.settings, f"learner.device={device}"], deadline=deadline)
    text = (
        f"differs from the eager update on the CPU by {result.difference:.1e}; "
        f"{result.rate:,.0f} updates/s, against its {result.reference_rate:,.0f}"
    )
    if result.difference > _TOLERANCE:
        return Finding("FAILED", "", text, "set learner.compile = false, and report this")
    return _by_speed(case, kind, text, log, is_replayed=result.is_replayed, is_compiled=result.is_compiled)


def _run_and_resume(case: Case, device: str, kind: str, deadline: float) -> Finding:
    settings = [*case.settings, f"learner.device={device}", f"actor.device={device}", "learner.report_every=1"]
    if case.is_compared:
        settings.append("learner.compile=true")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _in_child(_train, [*settings, f"run.steps={case.steps}"], folder, deadline=deadline)
        first = load_checkpoint(folder, "last").counters
        _, log = _in_child(_train, [*settings, f"run.steps={first.env_steps + case.steps}"], folder, deadline=deadline)
        last = load_checkpoint(folder, "last").counters
        rows = read_table(folder / "metrics.csv")
    if f"from its checkpoint at update {first.learner_steps:,}" not in log or last.learner_steps <= first.learner_steps:
        raise ApexError(f"it did not go on from update {first.learner_steps:,}")
    steps, updates = (np.nanmax(rows[f"{name}_per_second"]) for name in ("produced", "updates"))
    text = f"resumed, to {last.env_steps:,} steps and {last.learner_steps:,} updates"
    text += f"; up to {steps:,.0f} steps/s and {updates:,.0f} updates/s"
    is_replayed = REPLAYED in log and NOT_REPLAYED not in log
    return _by_speed(case, kind, text, log, is_replayed=is_replayed, is_compiled=NOT_COMPILED not in log)


def _train(_: Parent, settings: Sequence[str], folder: Path) -> None:
    """Do what `apex train` does, on a private server."""
    with until_signalled("train", user_code=True) as stop:
        options = TrainOptions(overrides=Overrides.load(assignments=settings), out=folder, actors=1)
        run_training(options, *prepare(options), CodeBundle(), stop, output=own_output())


def _by_speed(case: Case, kind: str, text: str, log: str, *, is_replayed: bool, is_compiled: bool) -> Finding:
    """Return the finding for an update that works, on this `kind` of device. If it is slow, the log has the reason."""
    if kind == "cuda" and not is_replayed:
        return Finding("slow", "", text, _line_with(NOT_REPLAYED, log))
    if not is_compiled and (kind != "cuda" or case.compiles_on_cuda):
        return Finding("slow", "", text, _line_with(NOT_COMPILED, log))
    return Finding("ok", "", text)


def _line_with(words: str, log: str) -> str:
    return next((line for line in log.splitlines() if words in line), f"the update {words}, and the log has no reason")


def _in_child(function: Callable[..., object], *arguments: object, deadline: float) -> tuple[Any, str]:
    """Call a function in a `Subprocess`, and return its result and its log."""
    if time.monotonic() >= deadline:
        raise ApexError("there was no time left. What was compiled is cached, so a second try gets further")
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        Subprocess(function, *arguments, stdout=subprocess.DEVNULL, stderr=output.fileno()) as child,
    ):
        try:
            if child.wait(deadline - time.monotonic()) is None:
                raise ApexError("it did not finish in time")
        finally:
            child.send_signal(signal.SIGTERM)
            child.wait(_SECONDS_TO_STOP)
        output.seek(0)
        log = output.read()
        try:
            return child.result(), log
        except ProcessDiedError:
            last_line = log.strip().rpartition("\n")[2]
            raise ApexError(f"exit code {child.exit_code}: {last_line[:500]}") from None
