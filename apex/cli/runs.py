"""The commands that look at runs, and work with what a server holds."""

import json
import math
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import click

from apex.cli import options
from apex.errors import ApexError, UsageError
from apex.launch.command import errors_as_exit_codes, until_signalled
from apex.report.text import runs_text, status_text
from apex.run import catalog
from apex.run.folder import RunFolder
from apex.store.address import DEFAULT_URL
from apex.store.connection import Store


@click.command()
@click.argument("folders", metavar="[RUN_DIR]...", nargs=-1, type=options.FOLDER)
@click.option("--out", type=options.FOLDER, help="For the CSV files and the plot. Without it, progress is only shown.")
@click.option("--once", is_flag=True, help="Catch up, and exit.")
@click.option("--serve", is_flag=True, help="Also show a live page, on this machine only.")
@click.option("--port", type=click.IntRange(0, 65535), default=8380, show_default=True, help="For --serve.")
@click.option("--tensorboard", is_flag=True, help="Also write TensorBoard events into --out.")
@options.redis_option()
@options.run_option()
@options.wait_option
def monitor(
    folders: list[Path],
    out: Path | None,
    once: bool,
    serve: bool,
    port: int,
    tensorboard: bool,
    url: str | None,
    name: str | None,
    wait: float,
) -> None:
    """Show a run's progress, and write its CSV files, plot and report. With --serve, it shows several too."""
    if serve and once:
        raise click.UsageError("--serve goes on until it is stopped: leave out --once")
    if tensorboard and not out:
        raise click.UsageError("--tensorboard needs --out, the folder to write to")
    with until_signalled("monitor") as stop:
        from apex.report.board import Board
        from apex.report.groups import runs_in
        from apex.report.monitor import run_monitor, serve_monitor, wait_for_folder
        from apex.run.connecting import RunAddress

        run_dir = folders[0] if folders else None
        seconds = 0 if once and wait == math.inf else wait
        folder = RunFolder(out) if out else None

        def follow() -> None:
            if run_dir and not wait_for_folder(run_dir, seconds, stop):
                return
            if len(folders) > 1 or (run_dir and runs_in(run_dir) not in ([], [run_dir])):
                if out or not serve:
                    raise UsageError("several runs are shown only on a page: add --serve, and leave out --out")
                stop.wait()
                return
            try:
                address = RunAddress.find(url, name, run_dir, seconds)
                run_monitor(address, folder, stop, once=once, tensorboard=tensorboard)
            except ApexError as error:
                if out or not serve or seconds < math.inf or stop.is_set():
                    raise
                click.echo(f"monitor: {error}", err=True)  # The page goes on.

        if run_dir is None:
            RunAddress.find(url, name, None)  # A bad URL or name is refused now.
        if serve:
            serve_monitor(Board(folders, url, name), port, stop, follow)
        else:
            follow()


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


@click.command()
@options.json_option
@options.redis_option()
def runs(as_json: bool, url: str | None) -> None:
    """List a server's runs."""
    with errors_as_exit_codes("runs"), closing(Store(url or DEFAULT_URL)) as store:
        lines = [catalog.describe(store, name) for name in catalog.stored_names(store)]
        click.echo(json.dumps(lines, indent=2) if as_json else runs_text(lines, store.address))


@click.command()
@click.argument("name", metavar="RUN")
@click.option("--replay-only", is_flag=True, help="Only empty its replay. A live run then fills it again.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@options.redis_option()
def rm(name: str, replay_only: bool, yes: bool, url: str | None) -> None:
    """Delete a run from a server. Its folder stays."""
    with errors_as_exit_codes("rm"), closing(Store(url or DEFAULT_URL)) as store:
        catalog.check_removable(store, name, replay_only=replay_only)
        what = f"{'the replay of ' if replay_only else ''}run {name!r} at {store.address}"
        if not yes:
            click.confirm(f"Delete {what}?", abort=True)
        catalog.remove(store, name, replay_only=replay_only)
        click.echo(f"deleted {what}")


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP end a command as Ctrl-C does, so that it removes its half-written files."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # Under nohup, SIGHUP stays ignored.
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


@click.group()
def replay() -> None:
    """Export or import a run's stored items, or repair a recording."""


@replay.command()
@click.argument("file", type=options.FILE)
@options.run_dir_argument
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is not an earlier export.")
@options.redis_option()
@options.run_option()
def export(file: Path, run_dir: Path | None, overwrite: bool, url: str | None, name: str | None) -> None:
    """Write the stored transitions or sequences to FILE, a NumPy .npz."""
    with errors_as_exit_codes("export"), _unwinding_on_signals():
        from apex.demos.loading import export_items
        from apex.replay.storage import Storage
        from apex.run.connecting import RunAddress, readable

        with readable(RunAddress.find(url, name, run_dir, wait=0)) as address, closing(address.connect()) as store:
            storage = address.open(store).storage if run_dir else Storage.open(store, address.name)
            store.retry_timeout = 30  # Only now, so that a wrong address fails at once.
            count = export_items(storage, file, overwrite=overwrite)
        click.echo(f"wrote {count:,} items to {file}")


@replay.command("import")
@click.argument("source")
@click.option("--as-demos", is_flag=True, help="Keep it as demonstrations, which are never evicted.")
@options.clip_actions_option
@options.run_dir_argument
@options.redis_option()
@options.run_option()
def import_(
    source: str, as_demos: bool, clip_actions: bool, run_dir: Path | None, url: str | None, name: str | None
) -> None:
    """Add SOURCE to a run's replay. It is a .npz of steps, an export, or the id of a Minari dataset."""
    with errors_as_exit_codes("import"), _unwinding_on_signals():
        from apex.demos.loading import import_demos, import_into
        from apex.run.connecting import RunAddress, readable, writable

        found = RunAddress.find(url, name, run_dir, wait=0)
        with (readable if as_demos else writable)(found) as address, closing(address.connect()) as store:
            run = address.open(store)
            store.retry_timeout = 30
            if as_demos:
                count = import_demos(run.manifest, found.folder, source, clip_actions=clip_actions)
            else:
                count = import_into(run, source, clip_actions=clip_actions)
        where = f"the demonstrations of run {run.name!r}" if as_demos else f"run {run.name!r}"
        click.echo(f"imported {count:,} items into {where}")


@replay.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def repair(file: Path) -> None:
    """Finish a recording that was cut off, so that NumPy can read it."""
    with errors_as_exit_codes("repair"):
        from apex.demos.recording import finish, is_journal

        if is_journal(file):
            click.echo(f"{file} has {finish(file):,} steps")
        else:
            click.echo(f"{file} is not an unfinished recording, so it is left as it is")
