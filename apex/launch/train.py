"""A whole run on this machine: a server, a learner, actors and a view of their progress."""

import logging
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path

from apex.config.writing import to_toml
from apex.launch.children import Child, stop_children
from apex.launch.fleet import role_arguments, running_actors
from apex.launch.joining import Place
from apex.launch.machine import half_the_cores
from apex.launch.plan import Plan, Request, plan_in_folder
from apex.launch.resuming import plan_with_server
from apex.launch.signals import Stop
from apex.report.view import View, open_view
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.status import Status, read_status
from apex.store.address import connection_options
from apex.store.connection import Store
from apex.store.errors import NotFoundError, StoreError, UnreachableError, UsageError
from apex.store.keys import MAX_NAME_LENGTH, check_name
from apex.store.server import LocalServer, find_server, local_server, saving_config

log = logging.getLogger(__name__)

_SAVING_SECONDS = 60.0


def prepare(request: Request, url: str | None, name: str | None, out: Path | None) -> tuple[Plan, RunFolder]:
    """Check all that can be checked before anything starts, and take the folder."""
    if url:
        connection_options(url)
    else:
        find_server()
    if name is not None:
        check_name(name)
    plan = plan_in_folder(request, RunFolder(out) if out else None)
    folder = RunFolder(out or _new_folder(plan.settings.env.id))
    if not folder.try_lock("train"):
        raise UsageError(f"another `apex train` is running in {folder.path}: choose another --out")
    return plan, folder


def train(
    request: Request,
    plan: Plan,
    folder: RunFolder,
    stop: Stop,
    *,
    url: str | None,
    name: str | None,
    wait: float,
    actors: int | None,
    serial: bool,
    save_every: float | None = None,
) -> Status | None:
    """Returns the run's last status, if the server can still tell it."""
    label = folder.label()
    name = name or (label.name if label else _slug(folder.path.resolve().name)[:MAX_NAME_LENGTH])
    with ExitStack() as stack:
        server = None if url else stack.enter_context(_private_server(folder, save_every))
        place = Place(server.url if server else str(url), name, wait)
        store = stack.enter_context(closing(place.connect(stop)))
        plan = plan_with_server(request, plan, store, name, folder)
        show = stack.enter_context(open_view())
        if serial:
            from apex.launch.serial import run_serially  # A supervisor does without torch.

            run_serially(plan, store, name, folder, actors or 1, stop, show)
        else:
            with _crew(request, plan, place, folder, half_the_cores() if actors is None else actors) as (
                learner,
                helpers,
            ):
                _supervise(learner, helpers, place, server, stop, show)
            if learner.exit_code and not (stop.is_set() and learner.was_interrupted):
                raise learner.failure()
        with suppress(NotFoundError, UnreachableError):
            show(status := read_status(Run.open(store, name)))
            return status
    return None


@contextmanager
def _crew(
    request: Request, plan: Plan, place: Place, folder: RunFolder, actors: int
) -> Iterator[tuple[Child, list[Child]]]:
    """The learner and its helpers. Those are stopped first, so that the learner's files have their last episodes."""
    common = role_arguments(place, request.imports)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as config:
        config.write(to_toml(plan.settings))
        config.seek(0)
        arguments = ["learner", f"--config=/dev/fd/{config.fileno()}", f"--out={folder.path}", *common]
        arguments += [f"--allow-change={name}" for name in request.allowed_changes]
        learner = Child("learner", arguments, place.url, pass_fds=[config.fileno()])
    try:
        with running_actors(place.url, common, first_id=0, count=actors) as helpers:
            if plan.settings.eval.every:
                helpers.append(Child("evaluator", ["eval", "--follow", f"--id={actors}", *common], place.url))
            yield learner, helpers
    finally:
        stop_children([learner], patience=_SAVING_SECONDS)


def _supervise(
    learner: Child, helpers: list[Child], place: Place, server: LocalServer | None, stop: Stop, show: View
) -> None:
    with closing(Store(place.url)) as store:
        while learner.exit_code is None and not stop.wait(0.25):
            if server:
                server.check_alive()
            for helper in helpers:
                helper.keep_running()
            # The learner is the one to wait for a missing server, or to restore a missing run.
            with suppress(NotFoundError, UnreachableError):
                status = read_status(Run.open(store, place.name))
                if status["learner"] and (status["actors"] or not helpers):
                    show(status)


@contextmanager
def _private_server(folder: RunFolder, save_every: float | None) -> Iterator[LocalServer]:
    """It saves a snapshot at the end, from which the run can resume, and others only if asked to."""
    with ExitStack() as stack:
        try:
            server = stack.enter_context(local_server(saving_config(folder.snapshot, save_every)))
        except StoreError as error:
            if folder.snapshot.exists():
                raise StoreError(f"{error}. To resume with an empty replay, remove {folder.snapshot}") from None
            raise
        try:
            yield server
        finally:
            try:
                server.shut_down(save=folder.label() is not None)
            except StoreError as error:
                log.warning("the replay was not saved: %s", error)


def _new_folder(env_id: str) -> Path:
    stem = f"{_slug(env_id)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text) or "run"
