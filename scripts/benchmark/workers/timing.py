"""The timing that apex and its peers share. It needs only the standard library."""

import time
from collections.abc import Callable


def rate(one_round: Callable[[], object], seconds: float) -> float:
    started, rounds = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        one_round()
        rounds += 1
    return rounds / elapsed


def seconds_to_next_score(elapsed: float) -> float:
    """How long each side of a race trains before its policy is scored again."""
    return max(1.0, 0.07 * elapsed)
