"""The one timing loop, for apex and for its peers. It needs only the standard library."""

import time
from collections.abc import Callable


def rate(one_round: Callable[[], object], seconds: float) -> float:
    started, rounds = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        one_round()
        rounds += 1
    return rounds / elapsed
