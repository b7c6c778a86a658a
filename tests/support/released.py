"""What the released commit stored and documented."""

import shlex
from pathlib import Path

import click

from apex.cli import options

DATA = Path(__file__).parents[1] / "data"
RELEASED = DATA / "e488aad"
STORED_ENVS = str(RELEASED / "stored_envs.py")
STORED_AGENT = str(RELEASED / "stored_agent.py")


def request_of(arguments):
    """What `apex config` would ask for, with this line of options."""
    requests = []

    @click.command()
    @options.settings_options
    def config(load_overrides):
        requests.append(load_overrides())

    config.main(shlex.split(arguments), standalone_mode=False)
    return requests[0]
