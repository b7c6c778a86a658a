"""Finding a run, and waiting for it."""

import logging
import math
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from apex.config.settings import Settings
from apex.envs.registry import is_built_in, make_envs
from apex.envs.vector import Envs
from apex.experience.spaces import Spaces
from apex.roles.follower import SettingsChangedError
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.state import Run
from apex.store.address import DEFAULT_URL, connection_options
from apex.store.connection import Store
from apex.store.errors import ApexError, NotFoundError, UsageError
from apex.store.keys import check_name
from apex.store.server import PRIVATE_PREFIX, has_server, saving_into

log = logging.getLogger(__name__)

_SECONDS_TO_CORRECT = 3.0


@dataclass(frozen=True)
class Place:
    """Where a run is, and for how many seconds to wait for its server or learner."""

    url: str
    name: str
    wait: float = math.inf
    folder: RunFolder | None = None
    """Set if the run was named by its folder."""

    def __post_init__(self) -> None:
        connection_options(self.url)
        check_name(self.name)

    @classmethod
    def find(cls, url: str | None, name: str | None, run_dir: Path | None, wait: float = math.inf) -> "Place":
        """A folder's address has no password, so a `url` goes before it."""
        if run_dir is None:
            return cls(url or DEFAULT_URL, name or "default", wait)
        folder = RunFolder(run_dir)
        label = folder.require_label()
        return cls(url or label.redis, label.name, wait, folder)

    def connect(self, stop: threading.Event | None = None, *, is_gone: Callable[[], bool] | None = None) -> Store:
        is_gone = is_gone or self.has_ended
        return Store(self.url, patience=self.wait, give_up=lambda: bool(stop and stop.is_set()) or is_gone())

    def has_ended(self) -> bool:
        """Whether this is the folder of an `apex train`, or a copy of one, that no private server belongs to now."""
        if not (self.folder and (socket := connection_options(self.url).get("path"))):
            return False
        scratch, is_learners = Path(socket).parent, self.folder.config.exists()  # Else it is a monitor's.
        is_left = scratch.name.startswith(PRIVATE_PREFIX) and is_learners and not has_server(self.folder.path)
        return is_left or not scratch.exists()

    def open(self, store: Store) -> Run:
        run = Run.open(store, self.name)
        if self.folder and self.folder.require_label().id != run.manifest.id:
            raise UsageError(f"run {self.name!r} at {store.address} is no longer the one in {self.folder.path}")
        return run


@contextmanager
def writable(place: Place) -> Iterator[Place]:
    """Like `readable`, and the snapshot is saved again."""
    folder = place.folder
    if not (folder and place.has_ended()):
        _refuse_copy(place)
        yield place
        return
    _require_snapshot(folder)
    if not folder.try_lock("train"):
        raise UsageError(f"an `apex train` is starting in {folder.path}: try again once it runs")
    with saving_into(folder.path) as lock, folder.snapshot.serve(lock) as server:
        yield Place(server.url, place.name, place.wait)
        folder.snapshot.save(server, is_last=True)


@contextmanager
def readable(place: Place) -> Iterator[Place]:
    """For readers: if the place is the folder of an `apex train` that has ended, serve its snapshot."""
    folder = place.folder
    if not (folder and place.has_ended()):
        yield place
        return
    _require_snapshot(folder)
    with folder.snapshot.serve() as server:
        yield Place(server.url, place.name, place.wait)


def _require_snapshot(folder: RunFolder) -> None:
    if folder.snapshot.age() is None:
        manifest, words = folder.checkpoints.manifest(), ("train", "--out", str(folder.path))
        command = manifest.command(*words) if manifest else shlex.join(["apex", *words])
        raise ApexError(
            f"{folder.path} has no replay, since it was copied, or its server killed, before the first save: "
            f"resume the run with `{command}`"
        )


def _refuse_copy(place: Place) -> None:
    """A copy of a learner's folder names the original's server, and a write would change the original's replay."""
    if not (place.folder and place.folder.config.exists()):
        return
    with closing(place.connect()) as store:
        manifest = place.open(store).manifest
    original = RunFolder(Path(manifest.folder))
    if (label := original.label()) and label.id == manifest.id and not original.path.samefile(place.folder.path):
        raise UsageError(
            f"{place.folder.path} is a copy of {original.path}, and shares its replay at {store.address}: "
            "name the original, to change that replay"
        )


def follow(
    place: Place,
    stop: threading.Event,
    role: Callable[[Run], None],
    *,
    finished_too: bool = False,
    rejoin_after: tuple[type[ApexError], ...] = (),
) -> None:
    """Play `role` in the run once it exists, and again whenever the run is restored or its settings change."""
    joined = None
    with closing(place.connect(stop)) as store:
        while run := _wait_for_run(place, store, stop, finished_too=finished_too, joined=joined):
            joined = run.manifest.id
            try:
                return role(run)
            except ApexError as error:
                if not isinstance(error, (NotFoundError, SettingsChangedError, *rejoin_after)):
                    raise
                log.warning("%s; joining again", error)
    return None


def _wait_for_run(
    place: Place, store: Store, stop: threading.Event, *, finished_too: bool, joined: str | None
) -> Run | None:
    """Returns None on a stop, or if the run that was `joined` has ended meanwhile."""
    began, said = time.monotonic(), None
    while not stop.is_set():
        wanted = f"a learner to create run {place.name!r} at {store.address}"
        with suppress(NotFoundError):
            run = place.open(store)
            progress = run.progress()
            if progress.finished and not finished_too:
                # A server that restarted from an old snapshot may say so too, until the learner corrects it.
                if run.manifest.id == joined and time.monotonic() - began > _SECONDS_TO_CORRECT:
                    return None
                wanted = f"a new run, since {place.name!r} has finished"
            elif progress.revision == run.manifest.revision:
                return run
        if time.monotonic() - began >= place.wait:
            raise ApexError(f"gave up waiting for {wanted}")
        if wanted != said:
            log.info("waiting for %s", said := wanted)
        stop.wait(0.1)
    return None


def beside_an_actor(settings: Settings) -> Settings:
    """For a second role in the process of a serial run. With one environment per actor, two may not share a process."""
    is_alone = settings.actor.envs == 1 and not is_built_in(settings.env)
    return replace(settings, env=replace(settings.env, workers=1)) if is_alone else settings


def envs_of(
    manifest: RunManifest,
    settings: Settings,
    seeds: list[int],
    *,
    render: bool = False,
    actor: int = 0,
    first_env: int = 0,
) -> Envs:
    """Make the run's environments here, and check that they are what the run was made for."""
    envs = make_envs(
        settings.env,
        settings.atari,
        seeds=seeds,
        threads=settings.actor.threads,
        render=render,
        actor=actor,
        first_env=first_env,
        stored=Spaces.from_dict(manifest.spaces),
    )
    if differences := envs.spaces.differences(manifest.spaces):
        envs.close()
        raise UsageError(f"{settings.env.id} differs from the run's here: it has {differences}")
    return envs
