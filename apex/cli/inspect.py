"""The commands that look at a run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from apex.cli import options
from apex.launch.command import errors_as_exit_codes, importing_torch, own_output, until_signalled
from apex.report.text import evaluation_line, evaluation_text, status_text
from apex.run.folder import RunFolder

if TYPE_CHECKING:
    from apex.config.sources import Overrides


@click.command()
@options.run_dir_argument
@click.option("--out", type=options.FOLDER, help="For the CSV files and the plot. Without it, progress is only shown.")
@click.option("--once", is_flag=True, help="Catch up, and exit.")
@click.option("--serve", is_flag=True, help="Also show a live page, on this machine only.")
@click.option("--port", type=click.IntRange(0, 65535), default=8380, show_default=True, help="For --serve.")
@click.option("--tensorboard", is_flag=True, help="Also write TensorBoard events into --out.")
@options.redis_option()
@options.run_option()
@options.wait_option
def monitor(
    run_dir: Path | None,
    out: Path | None,
    once: bool,
    serve: bool,
    port: int,
    tensorboard: bool,
    url: str | None,
    name: str | None,
    wait: float,
) -> None:
    """Show a run's progress, and write its CSV files, plot and report."""
    if serve and once:
        raise click.UsageError("--serve goes on until it is stopped: leave out --once")
    if tensorboard and not out:
        raise click.UsageError("--tensorboard needs --out, the folder to write to")
    with until_signalled("monitor") as stop:
        from apex.report.monitor import run_monitor, serve_monitor
        from apex.run.connecting import RunAddress

        address = RunAddress.find(url, name, run_dir, 0 if once and wait == float("inf") else wait)
        folder = RunFolder(out) if out else None
        if serve:
            serve_monitor(address, folder, stop, port=port, tensorboard=tensorboard)
        else:
            run_monitor(address, folder, stop, once=once, tensorboard=tensorboard)


@click.command()
@options.run_dir_argument
@options.json_option
@options.redis_option()
@options.run_option()
def status(run_dir: Path | None, as_json: bool, url: str | None, name: str | None) -> None:
    """Show who is alive, and who waits for whom."""
    with errors_as_exit_codes("status"):
        from apex.run.connecting import RunAddress
        from apex.run.status import look_up_status

        found = look_up_status(RunAddress.find(url, name, run_dir, wait=0))
        click.echo(json.dumps(found, indent=2) if as_json else status_text(found))


@click.command("eval")
@options.run_dir_argument
@click.option("--episodes", type=options.count, help="[default: the run's eval.episodes]")
@click.option("--checkpoint", metavar="last|best|STEP", help="[default: best, or last in a run without evaluations]")
@click.option("--seed", type=options.SEED, default=0, show_default=True, help="Seeds the episodes.")
@click.option("--max-episode-steps", type=options.count, help="Cut episodes here. [default: as in training]")
@click.option("--video", type=options.FILE, help="Record the first environment's episodes, as .mp4 or .gif.")
@click.option("--overwrite", is_flag=True, help="Replace the --video file even if it is not an earlier video of apex.")
@click.option("--record", type=options.FILE, help="Write the episodes to this .npz, as a source for --demos.")
@click.option("--env", metavar="ID", help="Play this one, which has the same spaces. [default: the run's]")
@click.option("--render", is_flag=True, help="Show them in a window.")
@click.option("--follow", is_flag=True, help="Score a live run's weights again and again, into its CSV files and plot.")
@click.option("--every", type=options.count, help="Steps between those scores. [default: eval.every, or 50000]")
@click.option("--device", default="cpu", show_default=True, help="For the policy.")
@click.option("--id", "actor", type=click.IntRange(0), help='What "$actor" stands for. [default: the first free id]')
@options.json_option
@options.import_option
@options.redis_option()
@options.run_option()
@options.wait_option
def evaluate(
    run_dir: Path | None,
    checkpoint: str | None,
    video: Path | None,
    overwrite: bool,
    render: bool,
    record: Path | None,
    env: str | None,
    follow: bool,
    every: int | None,
    as_json: bool,
    imports: list[str],
    url: str | None,
    name: str | None,
    wait: float,
    **how: Any,
) -> None:
    """Score a checkpoint in RUN_DIR, or follow a live run."""
    if follow and (video or render or record):
        raise click.UsageError("--video, --render and --record are for a checkpoint: leave out --follow")
    module, _, how["env"] = (env or "").rpartition(":")
    if not follow and (run_dir is None or every):
        raise click.UsageError("name a run's folder to score a checkpoint; --every is for --follow")
    with until_signalled("evaluator", deadline=5, user_code=True) as stop:
        with importing_torch():
            from apex.envs.isolation import import_user_code
            from apex.evaluator.evaluate import EvalOptions, evaluate_checkpoint, follow_weights
            from apex.run.connecting import RunAddress

        import_user_code([*imports, *filter(None, [module])], seed=None if follow else 0)
        if follow:
            show = json.dumps if as_json else evaluation_line
            follow_weights(
                RunAddress.find(url, name, run_dir, wait),
                EvalOptions(**how),
                stop,
                lambda row: click.echo(show(row), own_output()),
                every=every,
            )
            return
        assert run_dir
        folder = RunFolder(run_dir)
        result = evaluate_checkpoint(
            folder, checkpoint, EvalOptions(**how), stop, video=video, render=render, record=record, overwrite=overwrite
        )
        if result:
            click.echo(json.dumps(result, indent=2) if as_json else evaluation_text(result), own_output())


@click.command()
@options.settings_options
@options.allow_change_option
@click.option("--out", type=options.FOLDER, help="A run's folder, to show what resuming it would have.")
def config(load_overrides: Callable[[], "Overrides"], out: Path | None) -> None:
    """Print the settings that a run would have, with their help and their sources."""
    with errors_as_exit_codes("config", user_code=True):
        from apex.config.sources import to_toml
        from apex.launch.planning import plan

        spec = plan(load_overrides(), RunFolder(out) if out else None)
        click.echo(to_toml(spec.settings, sources=spec.sources), own_output(), nl=False)
