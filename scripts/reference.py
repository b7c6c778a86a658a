"""Writes docs/reference.md from the commands' and the settings' own help. With --check, it only compares."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click

from apex.agents.registry import built_in_traits
from apex.cli import main as apex
from apex.config.changes import OPERATING, STRUCTURAL
from apex.config.schema import as_options, help_text
from apex.config.settings import SHARED_SECTIONS, is_read, matches, section_class
from apex.config.writing import inline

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
setting with `--allow-change`.
"""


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
    agents = built_in_traits()
    for section in [*SHARED_SECTIONS, *agents]:
        if defaults := as_options((kind := section_class(section))()):
            yield from (f"### [{section}]", "", "| Setting | Default | Meaning | May change |", "|---|---|---|---|")
            for option, default in defaults.items():
                name, text = f"{section}.{option}", help_text(kind, option)
                if section not in agents and (others := [agent for agent in agents if not is_read(name, agent)]):
                    text += f" It does not apply to {' or '.join(others)}."
                fixed_for = [agent for agent, traits in agents.items() if matches(name, traits.structural_settings)]
                change = "yes" if matches(name, OPERATING) else "if allowed"
                if matches(name, STRUCTURAL) or section in fixed_for:
                    change = "no"
                elif fixed_for:
                    change += f", but not for {' or '.join(fixed_for)}"
                yield _row(f"`{option}`", f"`{inline(default)}`", text, change)
            yield ""


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/reference.md is out of date: run `python -m scripts.reference`")
