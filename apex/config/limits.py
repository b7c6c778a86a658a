"""How large and how deeply nested settings may be, from whichever source."""

import re
import reprlib
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from apex.errors import UsageError

MAX_FILE_BYTES = 1 << 20
MAX_CHARACTERS = 500_000
"""Of all settings together. It leaves room for a run to read the file that it writes."""
MAX_DEPTH = 32
MAX_DIGITS = 300

MOVE_DATA = "keep large data in a file of its own, and pass its path"
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep: flatten it"
_TOO_LONG = f"has a number of more than {MAX_DIGITS} digits: shorten it"
_TOO_HIGH = 10**MAX_DIGITS

_STRINGS_AND_COMMENTS = re.compile(
    r'"""(?:[^"\\]+|\\.|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.)*"?'
    r"|'''(?:[^']+|'(?!''))*'{0,5}|'[^'\n]*'?"
    r"|#[^\n]*",
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"(?:^|[{{,\[])[\w \t-]+(?:\.[\w \t-]+){{{MAX_DEPTH + 2}}}", re.MULTILINE)

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 100
_BRIEF.maxlevel = 2


def brief(value: object) -> str:
    """Its repr, cut to fit a message."""
    return _BRIEF.repr(value)


def load_toml(text: str, what: str) -> dict[str, Any]:
    """Raises `TOMLDecodeError` for text that is not TOML, and `UsageError` for TOML that is beyond a limit."""
    # The parser's memory grows with the square of a key's depth, so that is checked before it runs.
    if _DEEP_KEY.search(_STRINGS_AND_COMMENTS.sub("text", text)):
        raise UsageError(f"{what} {_TOO_DEEP}")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise UsageError(f"{what} {_TOO_DEEP}") from None
    except ValueError:  # Python's own limit on an integer's digits.
        raise UsageError(f"{what} {_TOO_LONG}") from None


def check_sizes(values: Mapping[str, Any]) -> None:
    """It stops at the first excess, so a value may be of any size, and may contain itself."""
    total = 0
    for name, value in values.items():
        for characters in _sizes(brief(name), {name: value}, depth=name.count(".") - 2):
            total += characters
            if total > MAX_CHARACTERS:
                raise UsageError(f"{brief(name)} takes the settings over {MAX_CHARACTERS:,} characters: {MOVE_DATA}")


def _sizes(what: str, value: Any, depth: int) -> Iterator[int]:
    """About what each part takes when it is written."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{what} {_TOO_DEEP}")
    if isinstance(value, int) and abs(value) >= _TOO_HIGH:
        raise UsageError(f"{what} {_TOO_LONG}")
    yield len(", ")
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _sizes(what, key, depth)
            yield from _sizes(what, inner, depth + 1)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _sizes(what, inner, depth + 1)
    elif isinstance(value, str | int | float):
        yield len(ascii(value[:MAX_CHARACTERS] if isinstance(value, str) else value))
