"""The `apex` command. Each command imports what it needs when it runs, so `--help` is quick and needs no torch."""

import atexit
import gc
import sys

import click

from apex.cli.doctor import doctor
from apex.cli.inspect import config, evaluate, monitor, status
from apex.cli.processes import actor, learner, rollout, server, train
from apex.cli.results import check, plot, policy
from apex.cli.stored import replay, rm, runs


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="apex-replay")
def main() -> None:
    """Ape-X: distributed prioritized replay on Redis. Start with `apex train`."""
    # With torch and matplotlib loaded, collecting garbage is slow, and at exit it is of no use.
    gc.set_threshold(50_000)
    atexit.register(_skip_the_last_collection)


def _skip_the_last_collection() -> None:
    """Unless torch has loaded Triton, which prints pages of leak warnings if its objects are not collected."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


for command in (
    train,
    server,
    learner,
    actor,
    rollout,
    monitor,
    status,
    evaluate,
    replay,
    runs,
    rm,
    config,
    check,
    doctor,
    policy,
    plot,
):
    main.add_command(command)
