"""Timing in turns, and the results."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psutil

_Name = TypeVar("_Name")


@dataclass
class Results:
    repeats: int
    seconds: float
    versions: dict[str, str] = field(default_factory=dict)
    against: str | None = None
    """A commit, to compare whole runs with."""
    rows: list[dict[str, Any]] = field(default_factory=list)

    def take_turns(
        self, contestants: Mapping[_Name, Callable[[], Any]], *, warms_up: bool = True
    ) -> dict[_Name, list[Any]]:
        """A change in the machine's speed hits all of them. The first turn warms up, and does not count."""
        turns = [{name: measure() for name, measure in contestants.items()} for _ in range(self.repeats + warms_up)]
        return {name: [turn[name] for turn in turns[warms_up:]] for name in contestants}

    def add(
        self,
        measure: str,
        unit: str,
        ours: list[float],
        peer: str = "",
        theirs: list[float] | None = None,
        *,
        is_time: bool = False,
    ) -> None:
        """Ratios are taken turn by turn. One of times is turned over, so that higher is better there too."""
        ratios = (
            [their / our if is_time else our / their for our, their in zip(ours, theirs, strict=True)] if theirs else []
        )
        self.rows.append(
            {"measure": measure, "unit": unit, "ours": ours, "peer": peer, "theirs": theirs, "ratios": ratios}
        )
        against = f"{_number(statistics.median(theirs))} ({peer})" if theirs else ""
        print(f"| {measure} | {_spread(ours)} {unit} | {against} | {_spread(ratios)} |", flush=True)


@contextmanager
def paused(pid: int) -> Iterator[None]:
    """Suspend a process and all that it has started, so that work beside it takes none of its time."""
    with ExitStack() as stack:
        process = psutil.Process(pid)
        for each in (process, *process.children(recursive=True)):
            stack.callback(_unless_gone, each.resume)
            _unless_gone(each.suspend)
        yield


def _unless_gone(signal: Callable[[], None]) -> None:
    with suppress(psutil.NoSuchProcess):
        signal()


def _spread(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(_number, values))
    return f"{_number(statistics.median(values))} ({_number(min(values))} to {_number(max(values))})"


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
