"""State that a forked process must not inherit: locks that another thread may hold, and random generators."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

Descent = tuple[int, ...]
"""The way from one process down to another: (2, 1) is the first child of its second child."""

_forks = [0]  # How often each ancestor had forked when it made the next, and then how often this process has.


def _count_fork() -> None:
    _forks[-1] += 1


os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))


class PerProcess(Generic[T]):
    """A value that each process makes at its first use. `make` gets its descent from the process that made this."""

    def __init__(self, make: Callable[[Descent], T]) -> None:
        self._make = make
        self._depth = len(_forks) - 1
        self._values: dict[Descent, T] = {}

    def get(self) -> T:
        descent = tuple(_forks[self._depth : -1])
        if descent not in self._values:
            self._values.setdefault(descent, self._make(descent))  # Of threads that race, all use the first one's.
        return self._values[descent]
