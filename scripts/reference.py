"""Writes docs/reference.md from the commands' and the settings' own help. With --check, it only compares."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click

from apex.cli import main as apex
from apex.config.agents import BUILT_IN_AGENTS
from apex.config.schema import Tag, as_options, help_text
from apex.config.settings import SHARED_SECTIONS, is_read, is_structural, section_class, tags_of
from apex.config.sources import inline

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_HEAD = """# Reference

This page lists every [command](#commands) and every [setting](#settings). `python -m scripts.reference` writes it from
the code, so change the code to change it.

## Commands
"""
_SETTINGS = """## Settings

Give a setting as `--set section.key=value`, or under `[section]` in a `--config` file. The defaults here apply where
the run's [preset](algorithms.md#presets) says nothing, and `apex config` prints what a run would really get.
`"none"` means unset.

The last column says whether the setting may change when a run is resumed. Where it says "if allowed", name the
setting with `--allow-change`. Settings that few runs need are listed [at the end](#advanced-settings).
"""
_ADVANCED = """### Advanced settings

Few runs need these.
"""
_SETTINGS_COLUMNS = ("| Setting | Default | Meaning | May change |", "|---|---|---|---|")


def page() -> str:
    return "\n".join([_HEAD, *_commands(click.Context(apex, info_name="apex")), _SETTINGS, *_settings()])


def _commands(context: click.Context) -> Iterator[str]:
    command = context.command
    if isinstance(command, click.Group):
        for name, inner in command.commands.items():
            yield from _commands(click.Context(inner, context, name))
        return
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield from (f"### {context.command_path}", "", str(command.help), "", f"`{usage}`", "")
    yield from ("| Option | Meaning |", "|---|---|")
    for flags, text in filter(None, (option.get_help_record(context) for option in command.params)):
        yield _row(f"`{flags}`", " ".join(text.split()))
    yield ""


def _settings() -> Iterator[str]:
    """A table for each section, and then one of the advanced settings."""
    advanced = []
    for section in [*SHARED_SECTIONS, *BUILT_IN_AGENTS]:
        rows = []
        for option, default in as_options(section_class(section)()).items():
            name = f"{section}.{option}"
            cells = f"`{inline(default)}`", _meaning(section, option), _may_change(name)
            if Tag.ADVANCED in tags_of(name):
                advanced.append(_row(f"`{name}`", *cells))
            else:
                rows.append(_row(f"`{option}`", *cells))
        if rows:
            yield from (f"### [{section}]", "", *_SETTINGS_COLUMNS, *rows, "")
    yield from (_ADVANCED, *_SETTINGS_COLUMNS, *advanced, "")


def _meaning(section: str, option: str) -> str:
    text = help_text(section_class(section), option)
    others = [agent for agent in BUILT_IN_AGENTS if not is_read(f"{section}.{option}", agent)]
    if others and section in SHARED_SECTIONS:
        text += f" It does not apply to {' or '.join(others)}."
    return text


def _may_change(name: str) -> str:
    if Tag.STRUCTURAL in tags_of(name):
        return "no"
    text = "yes" if Tag.OPERATING in tags_of(name) else "if allowed"
    if fixed_for := [agent for agent, spec in BUILT_IN_AGENTS.items() if is_structural(name, spec)]:
        text += f", but not for {' or '.join(fixed_for)}"
    return text


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/reference.md is out of date: run `python -m scripts.reference`")
