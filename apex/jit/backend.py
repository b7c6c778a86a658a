"""Gets the machine code for a traced graph, from the cache or else from a child process, and loads it."""

import copy
import logging
import os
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

from apex.core.files import try_lock
from apex.core.host import free_memory
from apex.core.process import Subprocess
from apex.errors import ApexError
from apex.jit.cache import (
    NOT_COMPILED,
    NOT_REPLAYED,
    REPLAYED,
    CompileError,
    cache_fault,
    compile_into_cache,
    find_compiler,
    has_cuda_toolkit,
    package_path,
)
from apex.jit.loading import CompiledGraph, load_package
from apex.jit.tracing import Graph

log = logging.getLogger(__name__)

SECONDS_BEFORE_COMPILING = 20.0
"""Compiling costs about a minute of one core. Functions that have not yet used this much may never repay that."""
_NICENESS = 10
"""On a busy core, this leaves nine tenths of the time to training."""
_MEMORY = 2 << 30


class Job(NamedTuple):
    """What `compile_graph` takes."""

    graph: Graph
    threads: int
    matmul_precision: str
    deterministic: bool


class Backend:
    """Compiles one graph at a time, and says each thing about that once. It takes the arguments of `Compiler`."""

    def __init__(self, what: str, device: torch.device, *, wait: Callable[[], bool] | None = None) -> None:
        self.device = device
        self.wait = wait
        self.seconds_left = 0.0 if wait or device.type == "cuda" else SECONDS_BEFORE_COMPILING
        """For how long its functions are still to run eagerly, before any is compiled."""
        self._what = what
        self._executor = ThreadPoolExecutor(1)
        self._closed = threading.Event()
        self._said: set[str] = set()

    def following(self, what: str) -> "Backend":
        """One that shares this one's queue, says `what`, and compiles at once, since compiling has proved to pay."""
        follower = copy.copy(self)
        follower._what = what
        follower.seconds_left = 0.0
        return follower

    def find(self, graph: Graph) -> CompiledGraph | None:
        """The code, if the cache has it."""
        return self._load(self._job(graph))

    def submit(self, graph: Graph) -> Future[CompiledGraph]:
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
        """The job's file in the cache. GPUs of one model share it, so of several ranks only one compiles."""
        if self.device.type != "cuda":
            return package_path(job)
        model = torch.cuda.get_device_name(self.device)
        return package_path(tree_map_only(torch.device, lambda each: model if each == self.device else each, job))

    def _load(self, job: Job) -> CompiledGraph | None:
        path = self._path(job)
        try:
            code = load_package(path, self.device, outputs=len(job.graph.outputs))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:
            self._say_once(f"{path} cannot be loaded ({error})")
            return None
        with suppress(OSError):
            os.utime(path)
        self._say_once(f"{self._what} runs as compiled code")
        return code

    def _make(self, job: Job) -> CompiledGraph:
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
        path = self._path(job)
        lock_path = path.with_suffix(".lock")
        while not (lock := try_lock(lock_path)):  # Another rank or run is compiling the same.
            self._pause()
        with lock:
            try:
                if code := self._load(job):
                    return code
                self._run_child(path, job)
            finally:
                lock_path.unlink(missing_ok=True)
        if code := self._load(job):
            return code
        raise CompileError("the compiler has left no code that loads")

    def _run_child(self, path: Path, job: Job) -> None:
        niceness = 0 if self.wait else _NICENESS
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        # In a session of its own, Linux would give it a full share of the processor, however nice it is.
        with (
            tempfile.TemporaryDirectory(prefix="apex-compile-", ignore_cleanup_errors=True) as scratch,
            Subprocess(compile_into_cache, path, scratch, niceness, group="new", **silent) as child,
        ):
            child.send(job._asdict())
            while not child.poll():
                self._pause()
            try:
                child.result()
            except ApexError as error:
                raise CompileError(f"the compiler failed ({error})") from None

    def _pause(self) -> None:
        if self._closed.wait(0.1):
            raise CompileError("compiling was given up")

    def _say_once(self, message: str, *, is_warning: bool = False) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(logging.WARNING if is_warning else logging.INFO, "%s", message)


def matmul_precision(device: torch.device) -> str:
    """What `torch.get_float32_matmul_precision` would say. That one raises once `fp32_precision` has been set."""
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return {"tf32": "high", "bf16": "medium"}.get(library.matmul.fp32_precision, "highest")
