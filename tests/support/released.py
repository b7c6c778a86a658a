"""What the released commit stored and documented, and a way to run commands on it within the test's process."""

import logging
import shlex
from pathlib import Path

import click
from click.testing import CliRunner

from apex.cli import main, options

DATA = Path(__file__).parents[1] / "data"
RELEASED = DATA / "e488aad"
STORED_ENVS = str(RELEASED / "stored_envs.py")
STORED_AGENT = str(RELEASED / "stored_agent.py")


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


def request_of(arguments):
    """What `apex config` would ask for, with this line of options."""
    requests = []

    @click.command()
    @options.settings_options
    def config(load_request):
        requests.append(load_request())

    config.main(shlex.split(arguments), standalone_mode=False)
    return requests[0]
