"""What a setting may be: its type, its tags and its size. A section is checked against its dataclass."""

import re
import reprlib
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import fields
from decimal import Decimal
from enum import Flag, auto
from functools import cache
from typing import Annotated, Any

from annotated_types import Interval, MaxLen
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from apex.errors import UsageError

UNSET = "none"
"""How a setting without a value is written, since TOML has no null."""
MAX_WIDTH = 65_536
MAX_LAYERS = 1_024
MAX_QUANTILES = 4_096
MAX_FLOAT = 1e30
"""Tensors are float32, which ends near 3e38."""

Whole = Annotated[int, Interval(ge=0, le=2**63 - 1)]
Count = Annotated[int, Interval(ge=1, le=2**63 - 1)]
Width = Annotated[int, Interval(ge=1, le=MAX_WIDTH)]
Widths = Annotated[list[Width], MaxLen(MAX_LAYERS)]
Quantiles = Annotated[int, Interval(ge=1, le=MAX_QUANTILES)]
Threads = Annotated[int, Interval(ge=1, le=1024)]
Real = Annotated[float, Interval(ge=-MAX_FLOAT, le=MAX_FLOAT)]
NonNegative = Annotated[float, Interval(ge=0, le=MAX_FLOAT)]
Positive = Annotated[float, Interval(gt=0, le=MAX_FLOAT)]
Share = Annotated[float, Interval(ge=0, le=1)]


class Tag(Flag):
    """What the rest of apex needs to know of a setting. Tags go in its annotation: `Annotated[int, Tag.OPERATING]`."""

    NONE = 0

    # On a resume. A setting with neither of the first two may change if --allow-change names it.
    OPERATING = auto()
    """It says how the run is operated, and not what the experiment is. It may change freely."""
    STRUCTURAL = auto()
    """It shapes the checkpoints or the replay, so it can never change."""
    IN_SEQUENCES = auto()
    """It is structural for an agent that learns from sequences."""
    IN_RETURNS = auto()
    """It is worked into stored returns, so a change outdates the run's demonstrations."""
    SCORING = auto()
    """The same policy may score differently once it changes, so a change wipes the best score."""

    # Groups that only some agents read. The others refuse any value but the default.
    Q_LEARNING = auto()
    VALUE_HEAD = auto()
    NOISY_LAYERS = auto()
    IMITATION = auto()

    INHERITED = auto()
    """`--start-from` takes it along with the weights."""
    SHAPES_NETWORK = STRUCTURAL | INHERITED
    SIZE = auto()
    """It is advised as one to lower when a built-in agent's network is too large."""
    REWARD_UNITS = auto()
    """It is in the rewards' own units, so giving it turns a preset's normalising of rewards off."""
    SECRET = auto()
    """It may hold a secret, so its value is never shown."""
    ADVANCED = auto()
    """Few runs need it, so the reference lists it apart."""

    # In the section `env`.
    SHAPES_SPACES = auto()
    """A resume that changes it probes the environment again."""
    NOT_FOR_ATARI = auto()
    NOT_FOR_CLIENTS = auto()
    """A run with clients refuses it, since they build their own environments."""
    FOR_ROLLOUT = auto()
    """`apex rollout` reads it."""


AGENT_GROUPS = Tag.Q_LEARNING | Tag.VALUE_HEAD | Tag.NOISY_LAYERS | Tag.IMITATION


@cache
def option_tags(section_class: type) -> dict[str, Tag]:
    """The tags of each option of a section."""
    tags = {}
    for field in fields(section_class):
        metadata = getattr(field.type, "__metadata__", ())
        tags[field.name] = next((each for each in metadata if isinstance(each, Tag)), Tag.NONE)
    return tags


def tagged(section_class: type, tag: Tag) -> list[str]:
    """The options of a section that have this tag."""
    return [option for option, tags in option_tags(section_class).items() if tag in tags]


# Checking a section

_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def validated(section: str, section_class: type, options: dict[str, Any]) -> Any:
    """Build a section from its options. Raises `UsageError` for the first one that is not valid."""
    options = dict(options)
    for option, value in options.items():
        types = _json_types(schemas(section_class)[option])
        if isinstance(value, str) and value.lower() == UNSET and "null" in types:
            options[option] = None
        if isinstance(value, bool) and types.isdisjoint(("boolean", None)):
            raise UsageError(f"{section}.{option} = {value!r} is not valid: it is not a switch")
    try:
        return _adapter(section_class).validate_python([options])[0]
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").replace("Input", "it")
        cause = cause.replace(f"{Decimal(str(MAX_FLOAT)):f}", f"{MAX_FLOAT:g}")
        what = f"{section}.{first['loc'][1]} = {brief(first['input'])}" if first["loc"][1:] else f"[{section}]"
        raise UsageError(f"{what} is not valid: {cause}") from None


def as_options(section: Any) -> dict[str, Any]:
    """A section's options, in the types that JSON and TOML have."""
    options: dict[str, Any] = _adapter(section.__class__).dump_python([section], mode="json", warnings=False)[0]
    return {field.name: options[field.name] for field in fields(section) if field.init}


@cache
def schemas(section_class: type) -> dict[str, dict[str, Any]]:
    """The JSON schema of each option."""
    try:
        schema = _adapter(section_class).json_schema()
    except PydanticUserError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(
            f"{section_class.__qualname__} may hold only numbers, text, switches, lists and tables: {cause}"
        ) from None
    definition = schema["items"]["$ref"].rpartition("/")[2]
    properties: dict[str, Any] = schema["$defs"][definition].get("properties", {})
    return {field.name: properties[field.name] for field in fields(section_class) if field.init}


def help_text(section_class: type, option: str) -> str:
    """The docstring under an option's field, and its choices if it has any."""
    schema = schemas(section_class)[option]
    choices = next((each["enum"] for each in (schema, *schema.get("anyOf", ())) if "enum" in each), None)
    one_of = f" One of: {', '.join(map(str, choices))}." if choices else ""
    return " ".join(f"{schema.get('description', '')}{one_of}".split())


def _json_types(schema: dict[str, Any]) -> set[str | None]:
    return {each.get("type") for each in schema.get("anyOf", [schema])}


@cache
def _adapter(section_class: Any) -> TypeAdapter[list[Any]]:
    """Validates a list of sections, since pydantic takes no configuration for a bare dataclass."""
    return TypeAdapter(list[section_class], config=_CONFIG)


# How large and how deeply nested settings may be, from whichever source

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
    """A value's repr, cut to fit a message."""
    return _BRIEF.repr(value)


def load_toml(text: str, what: str) -> dict[str, Any]:
    """Parse TOML. Raises `TOMLDecodeError` for text that is not TOML, and `UsageError` for TOML beyond a limit."""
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
    """Refuse values that are too large or too deep. It stops at the first excess, so a value may contain itself."""
    total = 0
    for name, value in values.items():
        for characters in _sizes(brief(name), {name: value}, depth=name.count(".") - 2):
            total += characters
            if total > MAX_CHARACTERS:
                raise UsageError(f"{brief(name)} takes the settings over {MAX_CHARACTERS:,} characters: {MOVE_DATA}")


def _sizes(what: str, value: Any, depth: int) -> Iterator[int]:
    """Yield about how many characters each part of a value takes when it is written."""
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
