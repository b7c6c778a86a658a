"""A whole run: a server, a learner, actors and a view of their progress. It serves `apex train` and `apex.train`."""

import logging
import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TextIO

from apex.agents.devices import check_device
from apex.client import ending_note
from apex.config.resolving import RunSpec
from apex.config.sections import REMOTE, ActorSettings
from apex.config.sources import Overrides
from apex.core.files import absolute
from apex.core.host import half_the_cores
from apex.core.scheduler import INLINE, BackgroundTasks
from apex.core.signals import Stop
from apex.demos.loading import add_demos
from apex.envs.arranging import is_counted_by_timing
from apex.envs.isolation import CodeBundle, boundary
from apex.envs.registry import family
from apex.errors import ApexError, NotFoundError, StoreError, UnreachableError, UsageError, suggest
from apex.launch.carrying import CarriedCode
from apex.launch.cluster import Cluster, ClusterLauncher
from apex.launch.command import first_start
from apex.launch.fleet import Fleet
from apex.launch.launchers import Launcher, LocalLauncher
from apex.launch.planning import plan_offline, plan_on_server
from apex.launch.ray import check_ray, open_ray
from apex.launch.roles import RoleSpec
from apex.launch.slurm import SlurmAllocation
from apex.launch.supervisor import supervised
from apex.report.recorder import record_failure
from apex.report.view import OnProgress, View, open_view
from apex.run.catalog import bring_replay
from apex.run.connecting import RunAddress
from apex.run.ending import Ending
from apex.run.folder import RunFolder
from apex.run.state import LEARNER, Run
from apex.run.status import Status, read_status
from apex.run.steering import SteeringFile, refuse_unless_allowed
from apex.store.address import MAX_NAME_LENGTH, check_name, connection_options
from apex.store.connection import Store
from apex.store.installer import find_server
from apex.store.private_server import PrivateServer
from apex.store.server import is_private, network_url_file

log = logging.getLogger(__name__)

CLUSTERS = ("ray", "slurm")

_MAX_ACTORS_ON_A_GPU = 2


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of `apex train`, as the command line and the Python call fill them in."""

    overrides: Overrides
    """The settings that are given, and the modules to import."""
    out: Path | None = None
    demos: tuple[str, ...] = ()
    clip_actions: bool = False
    steer: tuple[str, ...] = ()
    """The attributes and methods of the environments that the run may use."""
    actors: int | None = None
    serial: bool = False
    steps_here: bool = False
    """Whether this process may come to step the environments itself, as in a serial run."""
    url: str | None = None
    """Without one, the run gets a private server."""
    name: str | None = None
    wait: float = math.inf
    save_every: float | None = None
    abandon_replay: bool = False
    on: str | None = None
    """One of `CLUSTERS`, on whose hosts the actors run."""
    on_options: Mapping[str, object] = field(default_factory=dict)
    detach: bool = False
    """Whether to leave a Slurm job to itself once it is submitted."""
    seconds_used: float | None = None
    """For a job that was requeued: how much of the time limit has passed."""


def prepare(options: TrainOptions) -> tuple[RunSpec | None, RunFolder]:
    """Check all that can be checked before anything starts, and take the folder.

    The spec is None if clients have yet to describe their environment.
    """
    check_options(options)
    named_folder = RunFolder(options.out) if options.out else None
    spec = plan_offline(options.overrides, named_folder, steps_here=options.steps_here)
    if spec is None and options.overrides.values.get("env.spaces_from_actor"):
        raise UsageError("env.spaces_from_actor is for `apex learner`: `apex train` has its actors here")
    if spec and spec.settings.actor.device != "auto":
        check_device(spec.settings.actor.device)  # A learner does not check it, since its actors may be elsewhere.
    if options.steer and (spec is None or spec.settings.env.id == REMOTE or family(spec.settings.env.id) == "atari"):
        raise UsageError("Atari games and clients cannot be steered: leave out --steer, or `steer`")
    for command in SteeringFile(named_folder.steering).read() if named_folder else ():
        refuse_unless_allowed(command.name, options.steer)
    return spec, take_folder(options, spec.settings.env.id if spec else REMOTE)


def check_options(options: TrainOptions) -> None:
    """Raise `UsageError` for options that are wrong, or that contradict each other."""
    if options.on not in (None, *CLUSTERS):
        raise UsageError(f"cannot train on {options.on!r}: {suggest(str(options.on), CLUSTERS)}")
    if options.on_options and not options.on:
        raise UsageError("--on-option is for a cluster: add --on ray or --on slurm")
    if options.detach and options.on != "slurm":
        raise UsageError("--detach is for --on slurm")
    if options.on and options.serial:
        raise UsageError(f"a serial run is one process, and cannot be spread with --on {options.on}: leave one out")
    if options.url:
        server = connection_options(options.url)
        if options.on and not (server.get("password") or server.get("ssl_certfile")):
            raise UsageError(
                "a server that a cluster's hosts reach must have a password: put it in APEX_REDIS_URL, "
                "or name no server, and apex starts one"
            )
    else:
        find_server()
    if options.name is not None:
        check_name(options.name)
    if options.on == "ray":
        check_ray(options.on_options)


def take_folder(options: TrainOptions, env_id: str) -> RunFolder:
    """Lock the folder that the options name, or else a new one."""
    folder = RunFolder(options.out or _new_folder(env_id))
    if folder.label() is None:
        folder.check_owner(None, options.name or "")  # Before a private server could take its files for its own.
    if not folder.try_lock("train"):
        raise UsageError(f"another `apex train` is running in {folder.path}: choose another --out")
    return folder


def run_training(
    options: TrainOptions,
    spec: RunSpec | None,
    folder: RunFolder,
    code: CodeBundle,
    stop: Stop,
    *,
    output: TextIO | None = None,
    on_progress: OnProgress = lambda status: None,
    carried: CarriedCode | None = None,
) -> Status | None:
    """Run what `prepare` has returned, and return the last status, if the server can still tell it.

    `on_progress` is called on this thread, and ends the run by returning a reason. A cluster's hosts are sent the
    files that were `carried` here, or else those of the `code`.
    """
    is_remote = spec is None or spec.settings.env.id == REMOTE
    if options.serial and is_remote:
        raise UsageError("a serial run takes its turns in a fixed order, and clients do not: leave out --serial")
    name = options.name or default_name(folder)
    if not options.abandon_replay:
        bring_replay(folder, options.url, name, options.wait, stop)
    with ExitStack() as stack:
        cluster = _open_cluster(options, stack)
        server = None
        if not options.url:
            bind = cluster.address() if cluster else None
            server = stack.enter_context(_private_server(folder, options.save_every, bind))
        address = RunAddress(server.wait_for_url(stop) if server else str(options.url), name, options.wait)

        def is_server_gone() -> bool:
            return server is not None and server.is_gone

        store = stack.enter_context(closing(address.connect(stop, is_gone=is_server_gone)))
        if is_remote and server and cluster:
            log.warning("clients connect to run %r with the URL in %s", name, network_url_file(folder.path))
        elif is_remote:
            level = logging.WARNING if server else logging.INFO  # Nothing else tells a private server's address.
            log.log(level, "clients connect with Client(%r, run=%r, ...)", store.address, name)
        spec = plan_on_server(options.overrides, spec, folder, store, address, stop, steps_here=options.steps_here)
        add_demos(folder, options.demos, spec, clip_actions=options.clip_actions, stop=stop)
        show = stack.enter_context(open_view(output))
        if options.serial:
            _run_serially(spec, store, name, folder, options, stop, show, on_progress)
        else:

            def should_stop() -> bool:
                return stop.is_set() or is_server_gone()

            actors = _number_of_actors(options, spec)
            learner, actor = _roles(options, spec, address, folder, actors)
            here = stack.enter_context(closing(LocalLauncher()))
            hosts = None
            if cluster:
                url = server.network_url if server else address.url
                room = partial(_room_for_actors, spec.settings.actor)
                hosts = ClusterLauncher(cluster, url, carried or CarriedCode.pack(code), actors=actors, room=room)
                stack.enter_context(closing(hosts)).wait_for_hosts(should_stop)
                actors = hosts.actors_due
            fleet = Fleet(hosts or here, actor, code, first=actors or 0, is_chosen=options.actors is None)
            if not (hosts or options.actors is not None) and is_counted_by_timing(spec.settings):
                fleet = replace(fleet, first=1, most=actors or 1)
            with _failure_recorded(folder, address):
                _supervise(here, learner, fleet, should_stop, show, on_progress)
        with suppress(NotFoundError, UnreachableError):
            status = read_status(Run.open(store, name))
            show(status)
            if server and is_remote and status["state"] == "finished":
                with suppress(OSError):  # The server ends with this run, so only this note can tell a later client.
                    ending_note(connection_options(address.url)["path"]).write_text(status["reason"], encoding="utf-8")
            return status
    return None


def _open_cluster(options: TrainOptions, stack: ExitStack) -> Cluster | None:
    if options.on == "ray":
        return stack.enter_context(open_ray(options.on_options))
    return SlurmAllocation() if options.on == "slurm" else None


def _number_of_actors(options: TrainOptions, spec: RunSpec) -> int | None:
    """Returns None if that is left to the cluster's launcher."""
    settings = spec.settings
    if options.actors is not None:
        return options.actors
    if settings.env.id == REMOTE or settings.actor.envs == 1:  # There may be only one robot.
        return 1
    if options.on:
        return None
    return 1 if settings.env.native else _default_actors(settings.actor)


def _roles(
    options: TrainOptions, spec: RunSpec, address: RunAddress, folder: RunFolder, actors: int | None
) -> tuple[RoleSpec, RoleSpec]:
    """Return the learner's spec, and that of the actors, without an id."""
    settings = spec.settings
    learner = replace(
        RoleSpec.at(address, "learner"),
        run=spec.to_dict(),
        folder=str(folder.path),
        seconds_used=options.seconds_used,
        # A private server without actors is there to import items into.
        expects_steps=actors != 0 or not is_private(address.url),
    )
    device = settings.learner.device if settings.actor.device == "auto" else None
    if options.on and device != "cpu":
        device = None  # Another host need not have the learner's GPU.
    actor = replace(RoleSpec.at(address, "actor"), device=device, actors_on_host=actors or 1, steer=options.steer)
    return learner, actor


def _default_actors(settings: ActorSettings) -> int:
    """Fill half of the cores. Actors on a GPU each hold some of its memory, so a few with several threads do better."""
    return max(1, half_the_cores() // (1 if settings.device == "cpu" else settings.threads))


def _room_for_actors(settings: ActorSettings, cores: int, is_here: bool) -> int:
    """Return how many actors a cluster's host may have, if they want neighbours. One and its writer take two cores."""
    room = cores // max(2, settings.threads)
    if is_here:
        return min(room, _default_actors(settings))
    return room if settings.device == "cpu" else min(room, _MAX_ACTORS_ON_A_GPU)


def _supervise(
    here: Launcher,
    learner_spec: RoleSpec,
    fleet: Fleet,
    should_stop: Callable[[], bool],
    show: View,
    on_progress: OnProgress,
) -> None:
    """Keep the roles running until the learner ends, and raise its failure.

    The actors are stopped first, so that the learner's files have their last episodes.
    """
    address = learner_spec.address
    with (
        supervised(here, [learner_spec], fleet.code) as (learner,),
        fleet.started() as actors,
        closing(Store(address.url)) as store,
    ):
        while not should_stop():
            live_roles = None
            # The learner is the one to wait for a missing server, or to restore a missing run.
            with suppress(NotFoundError, UnreachableError):
                run = Run.open(store, address.name)
                live_roles = run.live_roles()
                if LEARNER in live_roles and (len(live_roles) > 1 or not actors):
                    status = read_status(run)
                    show(status)
                    if reason := on_progress(status):
                        run.request_stop(reason)
            if learner.is_done or learner.has_given_up:  # After divergence or on a full disk, it would only fail again.
                break
            learner.keep_running(has_lease=None if live_roles is None else LEARNER in live_roles)
            fleet.keep_running(live_roles)
            time.sleep(0.25)
    if not (learner.is_done or (learner.was_interrupted and should_stop())):
        raise learner.failure()


@contextmanager
def _failure_recorded(folder: RunFolder, address: RunAddress) -> Iterator[None]:
    """Record a failure that the learner could not know of, such as its own death or that of the actors."""
    earlier = Ending.read(folder.ending)
    try:
        yield
    except ApexError as error:
        ending = Ending.read(folder.ending)
        has_begun = folder.label() and (ending is None or ending != earlier)
        if has_begun and not (ending and ending.state == "failed"):
            ending = record_failure(folder, str(error))
            with suppress(ApexError), closing(Store(address.url)) as store:
                Run.open(store, address.name).note_ending(ending)
        raise


def _run_serially(
    spec: RunSpec,
    store: Store,
    name: str,
    folder: RunFolder,
    options: TrainOptions,
    stop: Stop,
    show: View,
    on_progress: OnProgress,
) -> None:
    """Run the learner and the actors by turns in this process, so that a debugger works and a seed fixes the result."""
    from apex.actor.build import open_actor  # A supervisor does without torch.
    from apex.learner.build import open_learner

    with ExitStack() as stack:
        learner = stack.enter_context(
            open_learner(spec, store, name, folder, stop, scheduler=INLINE, started=first_start())
        )
        stack.enter_context(stop.rescuing(learner.save))
        steps = [learner.step]
        for actor_id in range(options.actors or 1):
            # Each role has a `Run` of its own, as it would in a process of its own, since that carries its fence.
            opened = open_actor(Run.open(store, name), actor_id, stop, scheduler=INLINE, steer=options.steer)
            steps.append(stack.enter_context(opened).step)
        run = Run.open(store, name)
        unseen: deque[Status] = deque(maxlen=1)

        def show_status() -> None:
            status = read_status(run)
            unseen.append(status)
            show(status)

        stack.enter_context(closing(BackgroundTasks())).add(show_status, every=0.25)
        while not (stop.is_set() or learner.is_finished):
            for step in steps:
                step()
            if unseen:
                with boundary.in_callback():
                    reason = on_progress(unseen.pop())
                if reason:
                    run.request_stop(reason)


@contextmanager
def _private_server(folder: RunFolder, save_every: float | None, bind: str | None) -> Iterator[PrivateServer]:
    """Serve the folder's replay. Its loss is raised in place of any other failure, which it has most likely caused."""
    server = PrivateServer(folder.path, save_every, bind)
    failure = None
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


def default_name(folder: RunFolder) -> str:
    label = folder.label()
    return label.name if label else _slug(folder.path.resolve().name)[:MAX_NAME_LENGTH]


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
