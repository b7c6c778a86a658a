"""The commands for before and after a run."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apex.cli import options
from apex.core.files import absolute
from apex.errors import ApexError
from apex.launch.command import errors_as_exit_codes, importing_torch, own_output
from apex.report.text import facts_text

if TYPE_CHECKING:
    from apex.config.sources import Overrides
    from apex.tools.doctor.findings import Finding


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
            from apex.tools.doctor import checks, proof

            failed = _show(checks.check_machine(url, device))
        if prove and not failed:
            failed = _show(proof.prove(device))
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
@click.option("--out", type=options.FILE, default="plot.png", show_default=True, help="A .png, .pdf, .svg or .csv.")
@click.option(
    "--label", "labels", multiple=True, help="One per group, in order. [default: what their settings differ in]"
)
@click.option("--x", default="env_steps", show_default=True, help="Such as time or learner_steps.")
@click.option(
    "--y", default="return", show_default=True, help="A column of episodes.csv, metrics.csv or evaluations.csv."
)
@click.option("--smooth", type=options.count, help="Rows in a running mean. [default: 100 for episodes, else 1]")
@click.option("--by", multiple=True, metavar="SETTING", help="Also tell groups apart by this, such as learner.device.")
@click.option("--overwrite", is_flag=True, help="Replace --out even if it is not an earlier plot.")
def plot(
    folders: list[Path],
    out: Path,
    labels: list[str],
    x: str,
    y: str,
    smooth: int | None,
    by: list[str],
    overwrite: bool,
) -> None:
    """Compare runs. The seeds of one experiment form a group, drawn as its interquartile mean."""
    with errors_as_exit_codes("plot"):
        from apex.tools.compare_runs import compare

        for line in compare(folders, out, labels=labels, x=x, y=y, smooth=smooth, by=by, overwrite=overwrite):
            click.echo(line)
