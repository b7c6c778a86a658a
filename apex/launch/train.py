"""A whole run: a server, a learner, actors and a view of their progress. It serves `apex train` and `apex.train`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TextIO

from apex.agents.devices import check_device
from apex.client import ending_note
from apex.config.resolving import RunSpec
from apex.config.sections import REMOTE, ActorSettings
from apex.core.host import half_the_cores
from apex.core.signals import Stop
from apex.demos.loading import add_demos
from apex.envs.arranging import is_counted_by_timing
from apex.envs.isolation import CodeBundle
from apex.envs.registry import family
from apex.errors import ApexError, NotFoundError, StoreError, UnreachableError, UsageError
from apex.launch.carrying import CarriedCode
from apex.launch.cluster import Cluster, ClusterLauncher
from apex.launch.fleet import Fleet
from apex.launch.launchers import Launcher, LocalLauncher
from apex.launch.options import TrainOptions, check_options, default_name, take_folder
from apex.launch.planning import plan_offline, plan_on_server
from apex.launch.ray import open_ray
from apex.launch.roles import RoleSpec
from apex.launch.serial import run_serially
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
from apex.store.address import connection_options
from apex.store.connection import Store
from apex.store.private_server import PrivateServer
from apex.store.server import is_private, network_url_file

log = logging.getLogger(__name__)

_MAX_ACTORS_ON_A_GPU = 2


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
            run_serially(spec, store, name, folder, options, stop, show, on_progress)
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
