"""Finding a run, and waiting for it."""

import logging
import math
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from apex.errors import ApexError, NotFoundError, UsageError
from apex.run.folder import RunFolder
from apex.run.state import Run, SettingsChangedError
from apex.store.address import DEFAULT_URL, check_name, connection_options
from apex.store.connection import Store
from apex.store.server import has_server, is_private, network_url, saving_into

log = logging.getLogger(__name__)

_SECONDS_TO_CORRECT = 3.0


@dataclass(frozen=True)
class RunAddress:
    """Where a run is, and for how many seconds to wait for its server or learner."""

    url: str
    name: str
    wait: float = math.inf
    folder: RunFolder | None = None
    """Set if the run was named by its folder."""
    is_on_cluster: bool = False
    """Whether the URL is that of the folder's private server, which may run on another host."""

    def __post_init__(self) -> None:
        connection_options(self.url)
        check_name(self.name)

    @classmethod
    def find(cls, url: str | None, name: str | None, run_dir: Path | None, wait: float = math.inf) -> "RunAddress":
        """Locate a run by name or by folder. A folder's address has no password, so a `url` goes before it."""
        if run_dir is None:
            return cls(url or DEFAULT_URL, name or "default", wait)
        folder = RunFolder(run_dir)
        label = folder.require_label()
        if not url and (noted := network_url(folder.path)):
            return cls(noted, label.name, wait, folder, is_on_cluster=True)
        return cls(url or label.redis, label.name, wait, folder)

    def connect(self, stop: threading.Event | None = None, *, is_gone: Callable[[], bool] | None = None) -> Store:
        is_gone = is_gone or self.has_ended
        return Store(self.url, retry_timeout=self.wait, give_up=lambda: bool(stop and stop.is_set()) or is_gone())

    def has_ended(self) -> bool:
        """Whether this is the folder of an `apex train`, or a copy of one, that no private server belongs to now."""
        if self.folder and self.is_on_cluster:
            return not has_server(self.folder.path)
        socket = connection_options(self.url).get("path")
        if not (self.folder and socket):
            return False
        is_learners = self.folder.config.exists()  # Else it is a monitor's.
        is_left = is_private(self.url) and is_learners and not has_server(self.folder.path)
        return is_left or not Path(socket).parent.exists()

    def open(self, store: Store) -> Run:
        run = Run.open(store, self.name)
        if self.folder and self.folder.require_label().id != run.manifest.id:
            raise UsageError(f"run {self.name!r} at {store.address} is no longer the one in {self.folder.path}")
        return run


@contextmanager
def writable(address: RunAddress) -> Iterator[RunAddress]:
    """Like `readable`, and the snapshot is saved again."""
    folder = address.folder
    if not (folder and address.has_ended()):
        _refuse_copy(address)
        yield address
        return
    _require_snapshot(folder)
    if not folder.try_lock("train"):
        raise UsageError(f"an `apex train` is starting in {folder.path}: try again once it runs")
    with saving_into(folder.path) as lock, folder.snapshot.serve(lock) as server:
        yield RunAddress(server.url, address.name, address.wait)
        folder.snapshot.save(server, is_last=True)


@contextmanager
def readable(address: RunAddress) -> Iterator[RunAddress]:
    """Yield an address at which the run can be read. If its `apex train` has ended, that serves its snapshot."""
    folder = address.folder
    if not (folder and address.has_ended()):
        yield address
        return
    _require_snapshot(folder)
    with folder.snapshot.serve() as server:
        yield RunAddress(server.url, address.name, address.wait)


def _require_snapshot(folder: RunFolder) -> None:
    if folder.snapshot.age() is None:
        saved = folder.checkpoints.header()
        words = ("train", "--out", str(folder.path))
        command = saved.manifest.command(*words) if saved else shlex.join(["apex", *words])
        raise ApexError(
            f"{folder.path} has no replay, since it was copied, or its server killed, before the first save: "
            f"resume the run with `{command}`"
        )


def _refuse_copy(address: RunAddress) -> None:
    """Refuse a copy of a learner's folder. It names the original's server, so a write would change that replay."""
    if not (address.folder and address.folder.config.exists()):
        return
    with closing(address.connect()) as store:
        manifest = address.open(store).manifest
    original = RunFolder(Path(manifest.folder))
    label = original.label()
    if label and label.id == manifest.id and not original.path.samefile(address.folder.path):
        raise UsageError(
            f"{address.folder.path} is a copy of {original.path}, and shares its replay at {store.address}: "
            "name the original, to change that replay"
        )


def join_run(
    address: RunAddress,
    stop: threading.Event,
    role: Callable[[Run], None],
    *,
    finished_too: bool = False,
    rejoin_after: tuple[type[ApexError], ...] = (),
    meanwhile: Callable[[Store], None] = lambda store: None,
) -> None:
    """Play `role` in the run once it exists, and again whenever the run is restored or its settings change."""
    joined = None
    with closing(address.connect(stop)) as store:
        while run := _wait_for_run(address, store, stop, meanwhile, finished_too=finished_too, joined=joined):
            joined = run.manifest.id
            try:
                return role(run)
            except ApexError as error:
                if not isinstance(error, (NotFoundError, SettingsChangedError, *rejoin_after)):
                    raise
                log.warning("%s; joining again", error)
    return None


def _wait_for_run(
    address: RunAddress,
    store: Store,
    stop: threading.Event,
    meanwhile: Callable[[Store], None],
    *,
    finished_too: bool,
    joined: str | None,
) -> Run | None:
    """Wait until the run can be joined. Returns None on a stop, or if the one that was `joined` has ended."""
    began = time.monotonic()
    said = None
    while not stop.is_set():
        wanted = f"a learner to create run {address.name!r} at {store.address}"
        with suppress(NotFoundError):
            run = address.open(store)
            progress = run.progress()
            if progress.finished and not finished_too:
                # A server that restarted from an old snapshot may say so too, until the learner corrects it.
                if run.manifest.id == joined and time.monotonic() - began > _SECONDS_TO_CORRECT:
                    return None
                wanted = f"a new run, since {address.name!r} has finished"
            elif progress.revision == run.manifest.revision:
                return run
        if time.monotonic() - began >= address.wait:
            raise ApexError(f"gave up waiting for {wanted}")
        if wanted != said:
            log.info("waiting for %s", wanted)
            said = wanted
        meanwhile(store)
        stop.wait(0.1)
    return None
