"""Reads settings from presets, files and `--set`, and writes them as a file that `--config` reads back."""

import ast
import json
import math
import os
import platform
import re
import textwrap
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from apex.config import PRESETS, preset_names
from apex.config.schema import MAX_FILE_BYTES, MOVE_DATA, UNSET, brief, check_sizes, help_text, load_toml
from apex.config.settings import (
    SHARED_SECTIONS,
    TABLES,
    Settings,
    Values,
    check_names,
    dotted,
    is_read,
    matches,
    section_class,
)
from apex.core.migrations import FORMAT, complete_settings, upgrade_config
from apex.errors import UsageError, suggest
from apex.run.folder import RunFolder

OPTION = "option"
"""The source of a value that has an option of its own, such as `--steps`, or that was passed to `apex.train`."""

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LIBRARIES = ("apex-replay", "torch", "numpy", "gymnasium", "ale-py", "minatar", "redis", "lz4", "safetensors")


@dataclass(frozen=True)
class Overrides:
    """The settings that a command names itself. They go on top of the defaults, or of a stored run's settings."""

    values: Values
    sources: dict[str, str]
    """Where each of the values came from."""
    imports: tuple[str, ...] = ()
    """The modules with the user's code."""
    allowed_changes: tuple[str, ...] = ()
    """The settings that a resume may change, though they are part of the experiment."""

    @classmethod
    def load(
        cls,
        *,
        config: Path | None = None,
        assignments: Sequence[str] = (),
        flags: Values | None = None,
        imports: Sequence[str] = (),
        allowed_changes: Sequence[str] = (),
    ) -> "Overrides":
        """Read a command's settings. Its `flags` beat `--set`, which beats the `config` file."""
        layers = {
            f"file {config}": read_file(config) if config else {},
            "--set": read_assignments(assignments),
            OPTION: flags or {},
        }
        values = {name: value for layer in layers.values() for name, value in layer.items()}
        sources = {name: source for source, layer in layers.items() for name in layer}
        env_id = values.get("env.id")
        if isinstance(env_id, str) and ":" in env_id:
            module, _, values["env.id"] = env_id.rpartition(":")
            imports = [*imports, module]
        start_from = values.get("run.start_from")
        if isinstance(start_from, str):
            values["run.start_from"] = str(Path(start_from).expanduser().resolve())
        if matches("env.id", allowed_changes):
            allowed_changes = [*allowed_changes, "env.fingerprint"]
        return cls(values, sources, tuple(imports), tuple(allowed_changes))


def read_preset(name: object) -> Values:
    if name not in preset_names():
        raise UsageError(f"unknown preset {brief(name)}: {suggest(str(name), preset_names())}")
    text = (PRESETS / f"{name}.toml").read_text(encoding="utf-8")
    return _parse(text, f"preset {name}") | {"run.preset": name}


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


def saved_settings(folder: RunFolder) -> Settings | None:
    """The settings of the run in a folder, if it has one."""
    if not (folder.label() and folder.config.exists()):
        return None
    saved = read_file(folder.config)
    complete = complete_settings(saved)
    kind = str(complete["agent.kind"])
    # The file leaves out what its agent does not read, and that must keep today's default.
    return Settings.from_values({name: value for name, value in complete.items() if is_read(name, kind)} | saved)


def read_assignments(assignments: Sequence[str]) -> Values:
    """Read `--set section.key=value`. A value that is not TOML is text, so words need no quotes."""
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
    """Read a switch, a number or a list as Python writes it, or else keep the text.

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
    """Read seconds from a plain number, or from such as "90s", "10m", "1h30m" and "2d"."""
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
    """Quote the line with the error. Its escapes show what the eye misses, such as a no-break space."""
    place = re.search(r"at line (\d+),", str(error))
    return ": " + brief(text.split("\n")[int(place[1]) - 1]) if place else ""


def normalised(values: Values) -> Values:
    """Check sizes and names, and convert paths, NumPy scalars, durations and "none" to plain values."""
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


# Writing


def to_toml(
    settings: Settings, versions: dict[str, str] | None = None, sources: Mapping[str, str] | None = None
) -> str:
    """Write the settings that the agent reads, each under its help. With `sources`, a comment says where it is from."""
    lines = [f"format = {FORMAT}"]
    for section, options in settings.sections().items():
        lines += ["", f"[{section}]"]
        for option, value in options.items():
            name = f"{section}.{option}"
            if is_read(name, settings.agent.kind):
                text = help_text(section_class(section), option)
                lines += textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")
                comment = "" if sources is None else f"  # {_source_of(name, sources)}"
                lines.append(_entry(option, value) + comment)
    if versions:
        lines += ["", tomli_w.dumps({"versions": versions}).rstrip()]
    return "\n".join(lines) + "\n"


def inline(value: object) -> str:
    """Write a value as TOML on one line, since a table with a heading would take in the settings after it."""
    if isinstance(value, dict):
        return f"{{{', '.join(_entry(*entry) for entry in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    return tomli_w.dumps({"value": UNSET if value is None else value}).removeprefix("value = ").rstrip()


def _entry(key: str, value: object) -> str:
    return tomli_w.dumps({key: 0}).removesuffix("0\n") + inline(value)


def _source_of(name: str, sources: Mapping[str, str]) -> str:
    """Say where a setting is from, in what a TOML comment can hold. A table's entries may be from several places."""
    found = dict.fromkeys(source for each, source in sources.items() if f"{each}.".startswith(f"{name}."))
    text = ", ".join(found) or "default"
    return text if text.isprintable() else ascii(text)


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
