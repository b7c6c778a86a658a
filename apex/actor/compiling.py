"""Decides whether a process compiles its network's work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Protocol

import torch

from apex.agents.registry import find_agent
from apex.config.settings import Settings
from apex.jit import Compiler

_HEAVY_ENCODERS = ("nature", "impala")
"""A CPU spends its time on their convolutions, which compiling does not change."""


class Compilable(Protocol):
    def compile(self, compiler: Compiler) -> None: ...


@contextmanager
def compiling(
    what: str,
    parts: Sequence[Compilable],
    settings: Settings,
    device: torch.device,
    *,
    asked: bool | None,
    wait: Callable[[], bool],
    serial: bool = False,
) -> Iterator[None]:
    """`asked` is the process's `compile` setting. `what` and `wait` are as for `Compiler`.

    Compiled code rounds differently. A `serial` run must repeat, so it never switches at a moment that chance decides.
    """
    with closing(Compiler(what, device, wait=wait if asked else None)) as compiler:
        if asked or (asked is None and not serial and _pays(settings, device)):
            for part in parts:
                part.compile(compiler)
        yield


def _pays(settings: Settings, device: torch.device) -> bool:
    suits_cpu = device.type == "cpu" and settings.network.encoder not in _HEAVY_ENCODERS
    return find_agent(settings.agent.kind).compiles and (suits_cpu or device.type == "cuda")
