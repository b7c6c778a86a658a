"""Reads the arguments that the calls have in common."""

import os
from collections.abc import Sequence
from numbers import Integral

from apex.errors import UsageError

File = str | os.PathLike[str]


def check_counts(**counts: tuple[object, int]) -> None:
    """Each is given with the least that it may be."""
    for name, (count, least) in counts.items():
        if not (count is None or (isinstance(count, Integral) and int(count) >= least)):
            raise UsageError(f"{name} must be a whole number of at least {least}, not {count!r}")


def as_texts(given: File | Sequence[File]) -> tuple[str, ...]:
    """Read an argument that takes one text or path, or several."""
    return tuple(map(str, [given] if isinstance(given, str | os.PathLike) else given))
