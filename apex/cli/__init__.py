"""The `apex` command. Each command imports what it needs when it runs, so `--help` is quick and needs no torch."""

import click

from apex.cli.processes import actor, learner, rollout, server, train
from apex.cli.runs import monitor, replay, rm, runs, status
from apex.cli.tools import check, config, doctor, evaluate, plot, policy
from apex.launch.command import collect_less_garbage


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="apex-replay")
def main() -> None:
    """Ape-X: distributed prioritized replay on Redis. Start with `apex train`."""
    collect_less_garbage()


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
