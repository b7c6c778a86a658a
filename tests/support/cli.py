"""Runs commands within the test's process, which saves starting an interpreter."""

import logging

import click
from click.testing import CliRunner

from apex.cli import main


def find_command(words):
    """The command that the first words name, and the words after its name."""
    command, rest = main, list(words)
    while isinstance(command, click.Group):
        command = command.commands[rest.pop(0)]
    return command, rest


def run_here(*words):
    """Runs a command that hosts none of the user's code, and returns what it printed."""
    command, arguments = find_command(map(str, words))
    logger = logging.getLogger("apex")
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    try:
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
    assert result.exit_code == 0, result.output
    return result.stdout
