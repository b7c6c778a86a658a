"""The errors that apex raises on purpose. Each message names the cause and what to try next."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_CLOSE = 0.65
_FEW = 16


class ApexError(Exception):
    """The base of every error below."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the finished message, since a subclass's constructor may take its parts instead."""
        return _unpickle, (type(self), self.args), self.__dict__


def _unpickle(kind: type[ApexError], arguments: tuple[object, ...]) -> ApexError:
    error = kind.__new__(kind)
    error.args = arguments
    return error


class UsageError(ApexError, ValueError):
    """A bad argument or setting. Nothing was changed."""


class UnknownEnvError(UsageError):
    """This process has no environment with that id."""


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
    """The clause that points from a mistyped name to a valid one that is close, or else to all, if they are few."""
    name = name[:200]
    choices = list(dict.fromkeys(known))
    likeness = {choice: (_likeness(_stem(name), _stem(choice)), _likeness(name, choice)) for choice in choices}
    if close := [choice for choice in choices if likeness[choice][0] >= _CLOSE]:
        return f"the nearest valid name is {max(close, key=likeness.__getitem__)!r}"
    if not 0 < len(choices) <= _FEW:
        return "no valid name is close to it"
    *others, last = map(repr, choices)
    return f"the valid names are {', '.join(others)} and {last}" if others else f"the only valid name is {last}"


def unknown(what: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that the user's code could have registered."""
    hint = "If your own code registers it, load that with --import MODULE, or in Python import it first"
    return UsageError(f"unknown {what} {name[:200]!r}: {suggest(name, known)}. {hint}")


def _stem(name: str) -> str:
    """Strip a section, a namespace or a version, which would make unrelated names look alike."""
    return re.sub(r"^.*[./](?=\D)|-v\d+$", "", name)


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first.lower(), second.lower()).ratio()
