"""The errors that apex raises on purpose. Each message names the cause and what to try next."""

import difflib
from collections.abc import Iterable


class ApexError(Exception):
    """The base of every error below."""


class UsageError(ApexError, ValueError):
    """A bad argument or setting. Nothing was changed."""


class FormatError(ApexError):
    """Stored data is damaged, or was written by a newer version."""


class NewerFormatError(FormatError):
    """Stored data is whole, but was written by a newer version."""


class StoreError(ApexError):
    """The server refused a command."""


class UnreachableError(StoreError, ConnectionError):
    """The server did not answer for as long as the caller was willing to wait."""


class NotFoundError(ApexError, LookupError):
    """The server does not hold the replay or run, or no longer does."""


class ReplacedError(ApexError):
    """Another process has taken over this one's role, so this one may not write."""


class StoppedError(ApexError):
    """A wait was cut short, because the process was asked to stop."""


def check_format(what: str, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise FormatError(f"{what} is damaged: it has no valid format number")
    if found > supported:
        raise NewerFormatError(f"{what} has format {found}, and this apex reads up to {supported}: upgrade apex")


def suggest(name: str, known: Iterable[str]) -> str:
    """The clause that points from a mistyped name to the nearest valid one."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0)
    return f"the nearest valid name is {by_lower[nearest[0]]!r}"
