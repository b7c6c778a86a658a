"""Writes settings out: as a TOML file that `--config` reads back, and without their secrets for a checkpoint."""

import platform
import textwrap
from contextlib import suppress
from importlib import metadata

import tomli_w

from apex.config.schema import UNSET, help_text
from apex.config.settings import Settings, is_read, section_class
from apex.core.files import replace_file
from apex.core.migrations import FORMAT
from apex.envs.wrappers import is_built_in_wrapper
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.withheld import withhold

_LIBRARIES = ("apex-replay", "torch", "numpy", "gymnasium", "ale-py", "minatar", "redis", "lz4", "safetensors")


def save_config(folder: RunFolder, settings: Settings) -> None:
    """Write the run's config.toml. If it may hold a secret, only its owner can read it."""
    content = to_toml(settings, library_versions()).encode()
    if settings.env.kwargs or not all(map(is_built_in_wrapper, settings.env.wrappers)):
        folder.replace_privately(folder.config, content)
    else:
        replace_file(folder.config, content)


def shareable(manifest: RunManifest) -> RunManifest:
    """The manifest for a checkpoint, which people pass on. Reading it inside the run's folder makes it whole again."""
    return withhold(manifest, is_built_in_wrapper)


def to_toml(settings: Settings, versions: dict[str, str] | None = None) -> str:
    lines = [f"format = {FORMAT}"]
    for section, options in settings.sections().items():
        lines += ["", f"[{section}]"]
        for option, value in options.items():
            if is_read(f"{section}.{option}", settings.agent.kind):
                text = help_text(section_class(section), option)
                lines += textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")
                lines.append(_entry(option, value))
    if versions:
        lines += ["", tomli_w.dumps({"versions": versions}).rstrip()]
    return "\n".join(lines) + "\n"


def inline(value: object) -> str:
    """As TOML on one line, since a table with a heading of its own would take in the settings after it."""
    if isinstance(value, dict):
        return f"{{{', '.join(_entry(*entry) for entry in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    return tomli_w.dumps({"value": UNSET if value is None else value}).removeprefix("value = ").rstrip()


def _entry(key: str, value: object) -> str:
    return tomli_w.dumps({key: 0}).removesuffix("0\n") + inline(value)


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
