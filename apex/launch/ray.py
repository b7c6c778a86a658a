"""A Ray cluster that is running already, as the hosts of a run's actors. One Ray actor on each node holds a `Pipe`."""

import logging
import math
import random
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import pydantic

from apex.core.lazy import import_extra
from apex.errors import ApexError, UsageError, suggest
from apex.launch import pipe
from apex.launch.cluster import Connection

_SECONDS_TO_CLOSE = 20.0
_SHELL = ("/bin/sh", "-c", '"$@"; exit', "apex")
"""When a driver dies, Ray kills its actors' children. That is then this shell, and the program under it tidies up."""


class RayOptions(pydantic.BaseModel):
    nodes: Annotated[int, pydantic.Field(ge=1)] | None = None
    """At most this many nodes. By default, all."""
    cpus: Annotated[int, pydantic.Field(ge=1)] | None = None
    """Reserved on each node. By default, all of its own."""
    gpus: Annotated[float, pydantic.Field(ge=0)] = 0
    """Reserved on each node."""


def check_ray(options: Mapping[str, object]) -> RayOptions:
    """Read the options. Raises `UsageError` if one is wrong, or if Ray is not installed."""
    for name in options.keys() - RayOptions.model_fields.keys():
        raise UsageError(f"--on ray has no option {name!r}: {suggest(name, RayOptions.model_fields)}")
    try:
        checked = RayOptions.model_validate(options)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{problem['loc'][0]}={problem['input']} is wrong for --on ray: {problem['msg']}") from None
    import_extra("ray", "ray")
    return checked


@contextmanager
def open_ray(options: Mapping[str, object]) -> Iterator["RayCluster"]:
    """Join the cluster that RAY_ADDRESS names, or else this node's. A program that has joined one stays in it."""
    checked = check_ray(options)
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        yield RayCluster(ray, checked)
        return
    try:
        with _keeping_handlers():
            ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(f"cannot join a Ray cluster ({cause}): run apex on a node where `ray start` has run") from None
    try:
        yield RayCluster(ray, checked)
    finally:
        with _keeping_handlers():
            ray.shutdown()


@contextmanager
def _keeping_handlers() -> Iterator[None]:
    """Put back the handlers that Ray replaces. With its own, SIGTERM would exit without saving."""
    hook = sys.excepthook
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        sys.excepthook = hook
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


class RayCluster:
    shares_files = False

    def __init__(self, ray: Any, options: RayOptions) -> None:
        self._ray = ray
        self._options = options
        self._nodes: dict[str, dict[str, Any]] = {}
        ray.cloudpickle.register_pickle_by_value(pipe)
        self._remote_pipe = ray.remote(pipe.Pipe)
        if not self.hosts():
            raise UsageError(f"no node of the Ray cluster has {options.cpus or 1} CPUs and {options.gpus:g} GPUs")

    def address(self) -> str:
        return str(self._ray.util.get_node_ip_address())

    def hosts(self) -> list[str]:
        """Keep the nodes that were chosen while they live. Others are drawn at random, so that runs spread out."""
        fitting = {_name(node): node for node in self._ray.nodes() if self._fits(node)}
        kept = [name for name in self._nodes if name in fitting]
        others = sorted(fitting.keys() - kept)
        random.SystemRandom().shuffle(others)
        self._nodes = {name: fitting[name] for name in [*kept, *others][: self._options.nodes]}
        return list(self._nodes)

    def connect(self, host: str) -> Connection:
        node = self._nodes[host]
        cpus = self._options.cpus or math.floor(node["Resources"]["CPU"])
        on_node = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        # It reads, writes and closes at the same time.
        remote = self._remote_pipe.options(
            num_cpus=cpus, num_gpus=self._options.gpus, scheduling_strategy=on_node, max_concurrency=3
        )
        return _RayConnection(self._ray, remote.remote(_SHELL, {"PYTHON_CPU_COUNT": str(cpus)}))

    def _fits(self, node: dict[str, Any]) -> bool:
        resources = node["Resources"]
        has_cpus = resources.get("CPU", 0) >= (self._options.cpus or 1)
        return bool(node["Alive"] and has_cpus and resources.get("GPU", 0) >= self._options.gpus)


def _name(node: dict[str, Any]) -> str:
    """A node that is started again has the same address, and another id."""
    return f"{node['NodeManagerAddress']}/{node['NodeID'][:6]}"


class _RayConnection:
    def __init__(self, ray: Any, remote_pipe: Any) -> None:
        self._ray = ray
        self._pipe = remote_pipe
        self._has_answered = False

    def read(self) -> bytes:
        try:
            output: bytes = self._ray.get(self._pipe.read.remote())
        except self._ray.exceptions.RayError as error:
            raise ApexError(str(error).strip().splitlines()[-1].strip()) from None
        self._has_answered = True
        return output

    def write(self, data: bytes) -> None:
        with suppress(self._ray.exceptions.RayError):
            self._ray.get(self._pipe.write.remote(data))

    def close(self) -> None:
        if self._has_answered:  # Otherwise it is still waiting for its CPUs.
            self._ray.wait([self._pipe.close.remote()], timeout=_SECONDS_TO_CLOSE)
        self._ray.kill(self._pipe)
