"""A whole run on this machine: a server, a learner, actors and a view of their progress."""

import logging
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TextIO

from apex.agents.devices import check_device
from apex.client import ending_note
from apex.config.request import Request
from apex.config.resolving import NoSpacesYetError, RunSpec, resolve_in_folder, resolve_with_server
from apex.config.sections import ActorSettings
from apex.config.writing import to_toml
from apex.core.files import absolute
from apex.core.host import half_the_cores
from apex.core.signals import STARTED, Stop
from apex.demos.loading import add_demos
from apex.envs.settings import REMOTE
from apex.errors import NotFoundError, StoreError, UnreachableError, UsageError
from apex.launch.children import Child, stop_children
from apex.launch.fleet import role_arguments, running_actors
from apex.remote.describing import wait_for_spaces
from apex.report.view import OnProgress, View, open_view
from apex.run.catalog import bring_replay
from apex.run.connecting import RunAddress
from apex.run.folder import RunFolder
from apex.run.state import LEARNER, Run
from apex.run.status import Status, read_status
from apex.store.address import MAX_NAME_LENGTH, check_name, connection_options
from apex.store.connection import Store
from apex.store.private_server import PrivateServer
from apex.store.programs import find_server
from apex.store.server import is_private

log = logging.getLogger(__name__)

_SAVING_SECONDS = 60.0


def prepare(request: Request, url: str | None, name: str | None, out: Path | None) -> tuple[RunSpec | None, RunFolder]:
    """Check all that can be checked before anything starts, and take the folder. Clients have yet to tell a spec."""
    if url:
        connection_options(url)
    else:
        find_server()
    if name is not None:
        check_name(name)
    spec = None
    try:
        spec = resolve_in_folder(request, RunFolder(out) if out else None)
    except NoSpacesYetError:
        if request.values.get("env.spaces_from_actor"):
            raise UsageError("env.spaces_from_actor is for `apex learner`: `apex train` has its actors here") from None
    if (
        spec and spec.settings.actor.device != "auto"
    ):  # A learner alone does not check it, since its actors may be elsewhere.
        check_device(spec.settings.actor.device)
    folder = RunFolder(out or _new_folder(spec.settings.env.id if spec else REMOTE))
    if folder.label() is None:
        folder.check_owner(None, name or "")  # Before a private server could take its files for its own.
    if not folder.try_lock("train"):
        raise UsageError(f"another `apex train` is running in {folder.path}: choose another --out")
    return spec, folder


def train(
    request: Request,
    spec: RunSpec | None,
    folder: RunFolder,
    stop: Stop,
    *,
    url: str | None,
    name: str | None,
    wait: float,
    actors: int | None,
    serial: bool,
    save_every: float | None = None,
    abandon_replay: bool = False,
    output: TextIO | None = None,
    registered: int | None = None,
    on_progress: OnProgress = lambda status: None,
) -> Status | None:
    """Returns the run's last status, if the server can still tell it. `on_progress` is called on this thread."""
    label, is_remote = folder.label(), spec is None or spec.settings.env.id == REMOTE
    if serial and is_remote:
        raise UsageError("a serial run takes its turns in a fixed order, and clients do not: leave out --serial")
    name = name or (label.name if label else _slug(folder.path.resolve().name)[:MAX_NAME_LENGTH])
    if not abandon_replay:
        bring_replay(folder, url, name, wait, stop)
    with ExitStack() as stack:
        server = None if url else stack.enter_context(_private_server(folder, save_every))
        address = RunAddress(server.wait_for_url(stop) if server else str(url), name, wait)
        store = stack.enter_context(closing(address.connect(stop, is_gone=lambda: bool(server and server.is_gone))))
        if is_remote:
            level = logging.WARNING if server else logging.INFO  # Nothing else tells a private server's address.
            log.log(level, "clients connect with Client(%r, run=%r, ...)", store.address, name)
        request = replace(request, ask_for_spaces=partial(wait_for_spaces, address, stop))
        spec = resolve_with_server(request, spec or resolve_in_folder(request, folder), store, name, folder)
        add_demos(folder, request.demos, spec, clip_actions=request.clip_actions, stop=stop)
        show = stack.enter_context(open_view(output))
        if serial:
            from apex.launch.serial import run_serially  # A supervisor does without torch.

            run_serially(spec, store, name, folder, actors or 1, stop, show, on_progress)
        else:
            actors = (1 if is_remote else _default_actors(spec.settings.actor)) if actors is None else actors
            with _children(request, spec, address, folder, actors, registered) as (learner, helpers):
                _supervise(learner, helpers, address, server, stop, show, on_progress)
            if learner.exit_code and not (learner.was_interrupted and (stop.is_set() or (server and server.is_gone))):
                raise learner.failure()
        with suppress(NotFoundError, UnreachableError):
            show(status := read_status(Run.open(store, name)))
            if server and is_remote and status["state"] == "finished":
                with suppress(OSError):  # The server ends with this run, so only this note can tell a later client.
                    ending_note(connection_options(address.url)["path"]).write_text(status["reason"], encoding="utf-8")
            return status
    return None


def _default_actors(settings: ActorSettings) -> int:
    """Actors on a GPU take turns on it, and each holds some of its memory. A few with several threads do better."""
    return max(1, half_the_cores() // (1 if settings.device == "cpu" else settings.threads))


@contextmanager
def _children(
    request: Request, spec: RunSpec, address: RunAddress, folder: RunFolder, actors: int, registered: int | None
) -> Iterator[tuple[Child, list[Child]]]:
    """The learner and its helpers. Those are stopped first, so that the learner's files have their last episodes."""
    common = role_arguments(address, request.imports)
    device = [f"--device={spec.settings.learner.device}"] * (spec.settings.actor.device == "auto")
    with _as_file(to_toml(spec.settings)) as config, _as_file(spec.probed()) as probed:
        arguments = ["learner", f"--config=/dev/fd/{config}", f"--probed=/dev/fd/{probed}", f"--out={folder.path}"]
        arguments += [*common, *(f"--allow-change={name}" for name in request.allowed_changes)]
        if not actors and is_private(address.url):  # Such a run is there to import items into.
            arguments.append("--expect-no-steps")
        learner = Child(LEARNER, arguments, address.url, pass_fds=[config, probed], registered=registered)
        try:
            with running_actors(
                address.url, [*common, *device], first_id=0, count=actors, registered=registered
            ) as helpers:
                yield learner, helpers
        finally:
            stop_children([learner], patience=_SAVING_SECONDS)


@contextmanager
def _as_file(text: str) -> Iterator[int]:
    """The descriptor of a file without a name, which no kill can leave behind."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(text.encode())
        yield file.fileno()


def _supervise(
    learner: Child,
    helpers: list[Child],
    address: RunAddress,
    server: PrivateServer | None,
    stop: Stop,
    show: View,
    on_progress: OnProgress,
) -> None:
    """A learner that has given a cause, such as divergence or a full disk, would only fail again."""
    with closing(Store(address.url)) as store:
        while not (stop.wait(0.25) or (server and server.is_gone)):
            members = None
            # The learner is the one to wait for a missing server, or to restore a missing run.
            with suppress(NotFoundError, UnreachableError):
                members = (run := Run.open(store, address.name)).members()
                if LEARNER in members:
                    learner.variables.setdefault(STARTED, str(time.monotonic()))
                    if len(members) > 1 or not helpers:
                        show(status := read_status(run))
                        if reason := on_progress(status):
                            run.request_stop(reason)
            if learner.has_ended_itself:
                return
            for child in (learner, *helpers):
                child.keep_running(has_lease=None if members is None else child.name in members)


@contextmanager
def _private_server(folder: RunFolder, save_every: float | None) -> Iterator[PrivateServer]:
    """The loss of the replay is raised in place of any other failure, which it has most likely caused."""
    server, failure = PrivateServer(folder.path, save_every), None
    try:
        yield server
    except Exception as error:
        failure = error
        raise
    finally:
        try:
            server.close(save=folder.label() is not None)
        except StoreError:
            if failure and not isinstance(failure, UnreachableError):
                log.warning("%s", failure)
            raise


def _new_folder(env_id: str) -> Path:
    stem = f"{_slug(env_id)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            absolute(path).mkdir(parents=True)
            break
    return path


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text) or "run"
