"""Where settings come from: presets, files and `--set`."""

import ast
import json
import math
import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from apex.config.limits import MAX_FILE_BYTES, MOVE_DATA, brief, check_sizes, load_toml
from apex.config.presets import FOLDER, preset_names
from apex.config.schema import UNSET
from apex.config.settings import SHARED_SECTIONS, Values, check_names, dotted
from apex.config.tables import TABLES
from apex.core.migrations import upgrade_config
from apex.errors import UsageError, suggest

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def read_preset(name: object) -> Values:
    if name not in preset_names():
        raise UsageError(f"unknown preset {brief(name)}: {suggest(str(name), preset_names())}")
    return _parse((FOLDER / f"{name}.toml").read_text(encoding="utf-8"), f"preset {name}") | {"run.preset": name}


def read_file(path: Path) -> Values:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over the {MAX_FILE_BYTES >> 20} MiB that a config may have: {MOVE_DATA}")
        return _parse(content.decode(json.detect_encoding(content)), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None


def read_assignments(assignments: list[str]) -> Values:
    """Each is `section.key=value`. A value that is not TOML is text, so words need no quotes."""
    values: Values = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UsageError(f"--set takes section.key=value, not {brief(assignment)}")
        try:
            values[name] = load_toml(f"value = {text}", brief(name))["value"]
        except tomllib.TOMLDecodeError:
            values[name] = _python_value(name, text) if name.startswith(TABLES) else text
    return normalised(values)


def _python_value(name: str, text: str) -> Any:
    """A switch, a number or a list as Python writes it, or else the text.

    No schema checks the arguments of the user's code, and it would take the text "False" for true.
    """
    if text == "None":
        raise UsageError(f"{brief(name)} cannot be None: leave it out, or put it in quotes if you mean the text")
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        value = ast.literal_eval(text)
        if isinstance(value, int | float) or text.startswith(("(", "[", "{")):
            return value
    return text


def parse_duration(text: str) -> float:
    """Seconds, from a plain number or from such as "90s", "10m", "1h30m" and "2d"."""
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    part = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"
    if not re.fullmatch(f"(?:{part})+", text):
        raise UsageError(f"{brief(text)} is not a duration: write it like 90s, 10m, 48h or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))


def _parse(text: str, what: str) -> Values:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        sections = load_toml(text, what)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{what} is not valid TOML: {error}{_line_of(error, text)}") from None
    sections.pop("versions", None)  # A saved config records them for people. They set nothing.
    try:
        return normalised(upgrade_config(dotted(sections), what))
    except UsageError as error:
        raise UsageError(f"{what}: {error}") from None


def _line_of(error: tomllib.TOMLDecodeError, text: str) -> str:
    """With escapes, which show what the eye misses, such as a no-break space."""
    place = re.search(r"at line (\d+),", str(error))
    return ": " + brief(text.split("\n")[int(place[1]) - 1]) if place else ""


def normalised(values: Values) -> Values:
    check_sizes(values)
    check_names(values)
    return {name: _value(name, value) for name, value in values.items()}


def _value(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str) and value.lower() == UNSET and name.rpartition(".")[0] in SHARED_SECTIONS:
        return None  # In an agent's own section, only its schema tells this from the word.
    return parse_duration(value) if name == "run.time_limit" and isinstance(value, str) else value
