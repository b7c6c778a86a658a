"""Settings as a TOML file that `--config` reads back."""

import platform
import textwrap
from contextlib import suppress
from importlib import metadata

import tomli_w

from apex.config.settings import Settings, help_text
from apex.config.sources import FORMAT, UNSET

_LIBRARIES = ("apex-replay", "torch", "numpy", "gymnasium", "ale-py", "minatar", "redis", "lz4", "safetensors")


def to_toml(settings: Settings, versions: dict[str, str] | None = None) -> str:
    lines = [f"format = {FORMAT}"]
    for section, options in settings.sections().items():
        lines += ["", f"[{section}]"]
        for option, value in options.items():
            lines += textwrap.wrap(help_text(f"{section}.{option}"), 100, initial_indent="# ", subsequent_indent="# ")
            lines.append(f"{option} = {_inline(UNSET if value is None else value)}")
    if versions:
        lines += ["", tomli_w.dumps({"versions": versions}).rstrip()]
    return "\n".join(lines) + "\n"


def _inline(value: object) -> str:
    """On one line, since a table with a heading of its own would take in the settings after it."""
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(tomli_w.dumps({key: 0}).removesuffix("0\n") + _inline(inner) for key, inner in value.items())
            + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip()


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
