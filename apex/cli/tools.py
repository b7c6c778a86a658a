"""The commands for before and after a run."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apex.cli import options
from apex.core.files import absolute
from apex.errors import ApexError
from apex.launch.command import errors_as_exit_codes, importing_torch, own_output, until_signalled
from apex.report.text import evaluation_line, evaluation_text, facts_text
from apex.run.folder import RunFolder

if TYPE_CHECKING:
    from apex.config.sources import Overrides
    from apex.tools.doctor import Finding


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


@click.command()
@options.settings_options
@click.option("--seconds", type=options.duration, default=3.0, help="How long to play. [default: 3]")
def check(load_overrides: Callable[[], "Overrides"], seconds: float) -> None:
    """Try an environment: its spaces, speed, preset and memory."""
    with errors_as_exit_codes("check", user_code=True):
        from apex.launch.planning import plan

        spec = plan(load_overrides(), steps_here=True)
        with importing_torch():
            from apex.tools import check_env

        facts, failures = check_env.check(spec, seconds)
        click.echo(facts_text(facts), own_output())
        if failures:
            raise ApexError(f"{len(failures):,} steps or resets failed, the first with {failures[0]}")


@click.command()
@click.option("--device", default="auto", help="The one to check. [default: CUDA if there is a GPU, else the CPU]")
@click.option("--prove", is_flag=True, help="Also compile, train and resume every agent there. At most 8 minutes.")
@options.redis_option("a private one")
def doctor(device: str, prove: bool, url: str | None) -> None:
    """Check this machine: server, versions, compiler, driver and device."""
    with errors_as_exit_codes("doctor"):
        with importing_torch():
            from apex.tools.doctor import check_machine
            from apex.tools.doctor import prove as prove_device

            failed = _show(check_machine(url, device))
        if prove and not failed:
            failed = _show(prove_device(device))
        if failed:
            raise ApexError(f"these checks failed: {', '.join(failed)}")


def _show(findings: Iterable["Finding"]) -> list[str]:
    """Print each finding as it comes, and return the topics that failed."""
    failed = []
    for finding in findings:
        click.echo(str(finding))
        if finding.verdict == "FAILED":
            failed.append(finding.topic)
    return failed


@click.command("eval")
@click.argument("folders", metavar="[RUN_DIR]...", nargs=-1, type=options.FOLDER)
@click.option("--episodes", type=options.count, help="[default: the run's eval.episodes; in a table, at least 30]")
@click.option("--checkpoint", metavar="last|best|STEP", help="[default: best, or last in a run without evaluations]")
@click.option("--seed", type=options.SEED, default=0, show_default=True, help="Seeds the episodes.")
@click.option("--max-episode-steps", type=options.count, help="Cut episodes here. [default: as in training]")
@click.option("--video", type=options.FILE, help="Record the first environment's episodes, as .mp4 or .gif.")
@click.option("--overwrite", is_flag=True, help="Replace the --video file even if it is not an earlier video of apex.")
@click.option("--record", type=options.FILE, help="Write the episodes to this .npz, as a source for --demos.")
@click.option("--env", metavar="ID", help="Play this one, which has the same spaces. [default: the run's]")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Play a variant: env.kwargs.wind=2")
@click.option("--by", multiple=True, metavar="SETTING", help="In a table, also tell groups apart by this.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a table as CSV.")
@click.option("--render", is_flag=True, help="Show them in a window.")
@click.option("--follow", is_flag=True, help="Score a live run's weights again and again, into its CSV files and plot.")
@click.option("--every", type=options.count, help="Steps between those scores. [default: eval.every, or 50000]")
@click.option("--device", default="cpu", show_default=True, help="For the policy.")
@click.option("--id", "actor", type=click.IntRange(0), help='What "$actor" stands for. [default: the first free id]')
@options.steer_option
@options.json_option
@options.import_option
@options.redis_option()
@options.run_option()
@options.wait_option
def evaluate(
    folders: list[Path],
    episodes: int | None,
    checkpoint: str | None,
    seed: int,
    max_episode_steps: int | None,
    video: Path | None,
    overwrite: bool,
    render: bool,
    record: Path | None,
    env: str | None,
    assignments: list[str],
    by: list[str],
    as_csv: bool,
    steer: list[str],
    follow: bool,
    every: int | None,
    device: str,
    actor: int | None,
    as_json: bool,
    imports: list[str],
    url: str | None,
    name: str | None,
    wait: float,
) -> None:
    """Score a checkpoint in RUN_DIR, compare several runs in a table, or follow a live run."""
    run_dir = folders[0] if folders else None
    holds_runs = run_dir is not None and not (run_dir / "checkpoints").exists() and any(run_dir.glob("*/"))
    is_table = bool(len(folders) > 1 or as_csv or by or (holds_runs and not follow))
    if is_table and (follow or video or render or record):
        raise click.UsageError("--follow, --video, --render and --record are for a single run, and not for a table")
    if as_csv and as_json:
        raise click.UsageError("choose one of --csv and --json")
    if follow and assignments:
        raise click.UsageError("--follow adds to the run's own scores, so it plays no variant: leave out --set")
    if follow and (video or render or record):
        raise click.UsageError("--video, --render and --record are for a checkpoint: leave out --follow")
    module, _, env_id = (env or "").rpartition(":")
    if not follow and (run_dir is None or every):
        raise click.UsageError("name a run's folder to score a checkpoint; --every is for --follow")
    with until_signalled("evaluator", deadline=5, user_code=True) as stop:
        with importing_torch():
            from apex.config.sources import read_assignments
            from apex.envs.isolation import import_user_code
            from apex.evaluator.comparing import compare_policies
            from apex.evaluator.evaluate import EvalOptions, evaluate_checkpoint, follow_weights
            from apex.report.scoreboard import scoreboard_csv, scoreboard_text
            from apex.run.connecting import RunAddress

        import_user_code([*imports, *filter(None, [module])], seed=None if follow else 0)
        given = EvalOptions(
            episodes=episodes,
            seed=seed,
            device=device,
            actor=actor,
            max_episode_steps=max_episode_steps,
            env=env_id,
            settings=read_assignments(assignments),
            steer=steer,
        )
        if is_table:
            rows = compare_policies(folders, checkpoint, given, stop, by)
            write = scoreboard_csv if as_csv else scoreboard_text
            click.echo(json.dumps(rows, indent=2) if as_json else write(rows), own_output())
            return
        if follow:
            show = json.dumps if as_json else evaluation_line
            follow_weights(
                RunAddress.find(url, name, run_dir, wait),
                given,
                stop,
                lambda row: click.echo(show(row), own_output()),
                every=every,
            )
            return
        assert run_dir
        folder = RunFolder(run_dir)
        result = evaluate_checkpoint(
            folder, checkpoint, given, stop, video=video, render=render, record=record, overwrite=overwrite
        )
        if result:
            click.echo(json.dumps(result, indent=2) if as_json else evaluation_text(result), own_output())


@click.group()
def policy() -> None:
    """Work with a trained policy."""


@policy.command()
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.argument("file", type=options.FILE)
@click.option("--checkpoint", metavar="last|best|STEP", help="[default: best, or last in a run without evaluations]")
@click.option("--as-trained", is_flag=True, help="Your program applies the run's wrappers or Atari settings itself.")
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is not an earlier export.")
@options.import_option
def export(
    run_dir: Path, file: Path, checkpoint: str | None, as_trained: bool, overwrite: bool, imports: list[str]
) -> None:
    """Write the greedy policy to FILE as ONNX, checked in onnxruntime."""
    with errors_as_exit_codes("export", user_code=True):
        with importing_torch():
            from apex.envs.isolation import import_user_code
            from apex.tools.export_onnx import export_policy

        import_user_code(imports)
        inputs = export_policy(
            absolute(run_dir), checkpoint, absolute(file), as_trained=as_trained, overwrite=overwrite
        )
        click.echo(f"wrote {file}, which takes {inputs}", own_output())


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out", type=options.FILE, default="plot.png", show_default=True, help="A .png, .pdf, .svg, .csv or .html."
)
@click.option(
    "--label", "labels", multiple=True, help="One per group, in order. [default: what their settings differ in]"
)
@click.option("--x", default="env_steps", show_default=True, help="Such as time or learner_steps.")
@click.option("--y", help="A column of any of a run's CSV files. [default: score if all have it, else return]")
@click.option("--smooth", type=options.count, help="Rows in a running mean. [default: 100 for episodes, else 1]")
@click.option("--by", multiple=True, metavar="SETTING", help="Also tell groups apart by this, such as learner.device.")
@click.option("--overwrite", is_flag=True, help="Replace --out even if it is not an earlier plot.")
def plot(
    folders: list[Path],
    out: Path,
    labels: list[str],
    x: str,
    y: str | None,
    smooth: int | None,
    by: list[str],
    overwrite: bool,
) -> None:
    """Compare runs. The seeds of one experiment form a group, drawn as its interquartile mean."""
    with errors_as_exit_codes("plot"):
        from apex.tools.compare_runs import compare

        for line in compare(folders, out, labels=labels, x=x, y=y, smooth=smooth, by=by, overwrite=overwrite):
            click.echo(line)
