"""Gets the machine code for a recorded graph: from the cache, or else from a child process."""

import logging
import os
import pickle
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from apex.agents.devices import matmul_precision
from apex.core.files import try_lock
from apex.core.host import free_memory, start_module
from apex.errors import ApexError
from apex.jit.cache import cache_fault, find_compiler, has_cuda_toolkit, package_path
from apex.jit.loading import Kernel, load_package
from apex.jit.recording import Graph

log = logging.getLogger(__name__)

_NICENESS = 10
"""On a busy core, this leaves nine tenths of the time to training."""
_MEMORY = 2 << 30
REPLAYED, NOT_REPLAYED, NOT_COMPILED = (
    "is replayed as a CUDA graph",
    "is not replayed as a CUDA graph",
    "is not compiled",
)
"""Words of the log, which the doctor looks for."""


class CompileError(ApexError):
    pass


class Job(NamedTuple):
    """What `compile_graph` takes."""

    graph: Graph
    threads: int
    matmul_precision: str
    deterministic: bool


class Compiler:
    """Compiles one graph at a time. `what` names the graphs in the log.

    With `wait`, a caller waits for its graph, and calls that again and again until it returns false. Without, the
    graph is compiled in the background.
    """

    def __init__(self, what: str, device: torch.device, *, wait: Callable[[], bool] | None = None) -> None:
        self.device = device
        self.wait = wait
        self._what = what
        self._executor = ThreadPoolExecutor(1)
        self._closed = threading.Event()
        self._said: set[str] = set()

    def find(self, graph: Graph) -> Kernel | None:
        """The code, if the cache has it."""
        return self._load(self._job(graph))

    def submit(self, graph: Graph) -> Future[Kernel]:
        return self._executor.submit(self._make, self._job(graph))

    def close(self) -> None:
        """Give up what is being compiled."""
        self._closed.set()
        self._executor.shutdown(cancel_futures=True)

    def say_why_not(self, reason: object) -> None:
        self._say_once(f"{self._what} {NOT_COMPILED}, which is slower: {reason}", is_warning=self.wait is not None)

    def say_replayed(self) -> None:
        self._say_once(f"{self._what} {REPLAYED}")

    def say_why_not_replayed(self, reason: str) -> None:
        self._say_once(f"{self._what} {NOT_REPLAYED}, which is much slower: {reason}", is_warning=True)

    def _job(self, graph: Graph) -> Job:
        deterministic = torch.are_deterministic_algorithms_enabled()
        return Job(graph, torch.get_num_threads(), matmul_precision(self.device), deterministic)

    def _path(self, job: Job) -> Path:
        """GPUs of one model share their code, so of several ranks only one compiles."""
        if self.device.type != "cuda":
            return package_path(job)
        model = torch.cuda.get_device_name(self.device)
        return package_path(tree_map_only(torch.device, lambda each: model if each == self.device else each, job))

    def _load(self, job: Job) -> Kernel | None:
        path = self._path(job)
        try:
            kernel = load_package(path, self.device, outputs=len(job.graph.outputs))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:
            self._say_once(f"{path} cannot be loaded ({error})")
            return None
        with suppress(OSError):
            os.utime(path)
        self._say_once(f"{self._what} runs as compiled code")
        return kernel

    def _make(self, job: Job) -> Kernel:
        if not find_compiler():
            raise CompileError("there is no C++ compiler. Install g++, or name one in CXX")
        if self.device.type == "cuda" and not has_cuda_toolkit():
            raise CompileError("the CUDA toolkit or Triton is missing. Install both, and set CUDA_HOME")
        if fault := cache_fault():
            raise CompileError(f"{fault}. Set XDG_CACHE_HOME to a folder that can be written")
        if free_memory() < _MEMORY:
            raise CompileError(f"compiling needs {_MEMORY >> 30} GiB of free memory")
        meanwhile = "training waits for it" if self.wait else "training goes on meanwhile"
        self._say_once(f"compiling {self._what}, which takes a minute or more and is then cached; {meanwhile}")
        lock_path = (path := self._path(job)).with_suffix(".lock")
        while not (lock := try_lock(lock_path)):  # Another rank or run is compiling the same.
            self._pause()
        with lock:
            try:
                if not (kernel := self._load(job)):
                    self._run_child(path, job._asdict())
            finally:
                lock_path.unlink(missing_ok=True)
        if not (kernel := kernel or self._load(job)):
            raise CompileError("the compiler has left no code that loads")
        return kernel

    def _run_child(self, path: Path, arguments: dict[str, Any]) -> None:
        message, niceness = pickle.dumps(arguments), 0 if self.wait else _NICENESS
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # In a session of its own, Linux would give it a full share of the processor, however nice it is.
        with (
            tempfile.TemporaryDirectory(prefix="apex-compile-", ignore_cleanup_errors=True) as scratch,
            start_module(f"{__package__}.child", path, scratch, niceness, process_group=0, **pipes) as child,
        ):
            assert child.stdin and child.stdout
            try:
                child.stdin.write(message)
                child.stdin.close()
                while child.poll() is None:
                    self._pause()
            finally:
                with suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)
            if child.returncode:
                cause = child.stdout.read().decode(errors="replace").strip() or f"exit code {child.returncode}"
                raise CompileError(f"the compiler failed ({cause})")

    def _pause(self) -> None:
        if self._closed.wait(0.1):
            raise CompileError("compiling was given up")

    def _say_once(self, message: str, *, is_warning: bool = False) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(logging.WARNING if is_warning else logging.INFO, "%s", message)
