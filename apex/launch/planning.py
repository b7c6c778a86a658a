"""Finds out what `resolve` needs to know: what is stored, what the environment is like, and what the machine has.

A run is planned in two stages, so that a mistake shows before any server is started or waited for. `plan_offline`
needs no server, and usually settles the spec. `plan_on_server` confirms it, or settles one that needed the server.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec as find_module
from pathlib import Path
from typing import NamedTuple

from apex.agents.devices import check_device
from apex.config.memory import is_compressed
from apex.config.resolving import EnvInfo, RunSpec, probe_settings, resolve, resumed_settings
from apex.config.schema import Tag
from apex.config.sections import OBJECT_PREFIX, REMOTE
from apex.config.settings import Settings, check_changes, check_shared_sections, describe_changes, tags_of
from apex.config.sources import OPTION, Overrides, saved_settings
from apex.core.arrays import Array
from apex.core.lazy import import_extra, install_hint
from apex.core.spaces import EnvironmentSpec
from apex.envs.isolation import import_user_code
from apex.envs.make import probe
from apex.envs.registry import family, find_spec, fingerprint
from apex.errors import FormatError, NotFoundError, StoreError, UnknownEnvError, UsageError
from apex.remote.describing import wait_for_spaces
from apex.report.text import size_text
from apex.run.catalog import stored_names
from apex.run.checkpoints import load_checkpoint
from apex.run.connecting import RunAddress
from apex.run.demo_buffers import demo_files
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.state import Run, read_manifest
from apex.store.connection import Store

log = logging.getLogger(__name__)

_MARGIN = {"raw": 1.25, "compressed": 4.0}  # By what factor an estimate of memory may be too high.

_Ask = Callable[[Settings], tuple[EnvironmentSpec, Array]]
"""Waits for a client or an actor to describe the environment, and returns what `probe` does."""


class StoredRun(NamedTuple):
    settings: Settings
    manifest: RunManifest | None = None
    """Saves building an environment, whose simulator a live actor may be using."""


def plan(overrides: Overrides, folder: RunFolder | None = None, *, steps_here: bool = False) -> RunSpec:
    """Plan a run without a server. Its environment must be on this host."""
    spec = plan_offline(overrides, folder, steps_here=steps_here)
    if spec is None:
        raise UsageError("this needs the environment's spaces, which only a client or an actor knows: name an --env")
    return spec


def plan_offline(overrides: Overrides, folder: RunFolder | None, *, steps_here: bool = False) -> RunSpec | None:
    """Plan a new run, or the resume of the folder's. Returns None if only a client or an actor knows the spaces.

    It imports the user's code. `steps_here` says that this process will step environments, and so has a use for the
    one that is probed.
    """
    stored = _stored_in(folder) if folder else None
    spec = _plan(overrides, stored, steps_here=steps_here)
    if spec and stored and folder:
        _check_demos(stored.settings, spec.settings, folder)
    return spec


def plan_on_server(
    overrides: Overrides,
    spec: RunSpec | None,
    folder: RunFolder,
    store: Store,
    address: RunAddress,
    stop: threading.Event,
    *,
    steps_here: bool = False,
) -> RunSpec:
    """Check what `plan_offline` returned against the server: whose run it holds, and whether the replay will fit."""
    store.check_server()
    found = read_manifest(store, address.name)
    _check_owner(found, folder, store, address.name)
    stored = _stored_in(folder)
    if found and not stored:  # The run goes on from what the server holds.
        stored = StoredRun(Settings.from_sections(found.settings), found)
        spec = None
    if spec is None:
        spec = _plan(overrides, stored, steps_here=steps_here, ask=partial(wait_for_spaces, address, stop))
        assert spec
        if stored:
            _check_demos(stored.settings, spec.settings, folder)
    if found:
        check_changes(Settings.from_sections(found.settings), spec.settings, overrides.allowed_changes)
    check_memory(store, address.name, spec.spaces, item_bytes=spec.item_bytes, capacity=spec.settings.replay.capacity)
    return spec


def plan_learner(overrides: Overrides, folder: RunFolder, address: RunAddress, stop: threading.Event) -> RunSpec:
    """Do both stages for a learner that is started by itself."""
    try:
        spec = plan_offline(overrides, folder)
    except UnknownEnvError as error:
        raise UsageError(f"{error}. If only the actors' hosts have it, add --spaces-from-actor") from None
    with closing(address.connect(stop)) as store:
        return plan_on_server(overrides, spec, folder, store, address, stop)


def _plan(
    overrides: Overrides, stored: StoredRun | None, *, steps_here: bool, ask: _Ask | None = None
) -> RunSpec | None:
    """Gather the inputs and resolve them. Returns None if the spaces have to be asked for, and there is no `ask`."""
    overrides = _with_fingerprint(overrides)
    early = resumed_settings(overrides, stored.settings) if stored else probe_settings(overrides)
    source = None if stored else _start_from_manifest(overrides)
    if steps_here:
        import_user_code(overrides.imports, seed=0)

    manifest = stored.manifest if stored else None
    stored_spaces = EnvironmentSpec.from_dict(manifest.spaces) if manifest else None
    is_here = early.env.id != REMOTE and (steps_here or not early.env.spaces_from_actor)
    if manifest and stored_spaces and _same_spaces(Settings.from_sections(manifest.settings), early):
        env = EnvInfo(stored_spaces, item_bytes=manifest.item_bytes)
    elif is_here:
        imports = () if steps_here else overrides.imports
        env = _probed_env(*probe(early.env, early.atari, imports=imports, stored=stored_spaces))
    elif ask:
        env = _probed_env(*ask(early))
    else:
        check_shared_sections(overrides.values)  # Now, and not after a wait.
        return None
    if not steps_here:
        # Only after the probe's process has ended, since a module may start a simulator of which there can be just one.
        import_user_code(overrides.imports)
    if is_here:
        find_spec(early.env.id)  # A resume that probes nothing still needs the environment's code.

    env = replace(env, family=family(early.env.id))
    if env.family == "atari" and not stored and "run.preset" not in overrides.values:
        env = replace(env, device=check_device(early.learner.device))  # It costs an import of torch.
    start_from = Settings.from_sections(source.settings) if source else None
    if source and not env.spaces.has_shapes_of(source.spaces):  # Some of its layers are no policy to hold on to.
        overrides = replace(overrides, values={"run.warm_start_updates": 0} | overrides.values)
    spec = resolve(overrides, env, stored.settings if stored else None, start_from=start_from)
    if spec.settings.run.tensorboard:
        import_extra("tensorboard", "tensorboard")
    if (tracker := spec.settings.run.track) and not find_module(tracker):  # Importing either takes seconds.
        raise UsageError(f"{tracker} is not installed: {install_hint(tracker)}")
    if spec.settings.learner.device != "auto":
        check_device(spec.settings.learner.device)
    return spec


def _probed_env(spaces: EnvironmentSpec, observations: Array) -> EnvInfo:
    return EnvInfo(spaces.with_boxes_that_hold(observations), observations)


def _stored_in(folder: RunFolder) -> StoredRun | None:
    settings = saved_settings(folder)
    if settings is None:
        return None
    header = folder.checkpoints.header()
    return StoredRun(settings, header.manifest if header else None)


def _with_fingerprint(overrides: Overrides) -> Overrides:
    """Add the digest of the class or function that `apex.train` was given as its environment."""
    env_id = str(overrides.values.get("env.id"))
    if not env_id.startswith(OBJECT_PREFIX) or overrides.sources["env.id"] != OPTION:
        return overrides
    return replace(overrides, values=overrides.values | {"env.fingerprint": fingerprint(find_spec(env_id).entry_point)})


def _start_from_manifest(overrides: Overrides) -> RunManifest | None:
    path = overrides.values.get("run.start_from")
    return load_checkpoint(Path(path)).manifest if isinstance(path, str) else None


def _same_spaces(before: Settings, after: Settings) -> bool:
    """Whether the environment is sure to have the same spaces under both."""
    changed = describe_changes(before, after)
    if after.env.native and "actor.envs" in changed:  # The simulator may have a number of its own.
        return False
    return before.atari == after.atari and not any(Tag.SHAPES_SPACES in tags_of(name) for name in changed)


def _check_demos(before: Settings, after: Settings, folder: RunFolder) -> None:
    """Refuse a change, as of gamma, that is worked into the returns of the demonstrations that the run keeps."""
    stale = [name for name in describe_changes(before, after) if Tag.IN_RETURNS in tags_of(name)]
    if stale and demo_files(folder.demos):
        raise UsageError(
            f"the run's demonstrations were made with the old {stale[0]}, and would stay so: "
            f"remove {folder.demos}, and give --demos again"
        )


def _check_owner(found: RunManifest | None, folder: RunFolder, store: Store, name: str) -> None:
    """Refuse a folder and a server's run that do not belong together."""
    is_new_folder = folder.label() is None
    if found or is_new_folder:
        folder.check_owner(found.id if found else None, name)
    if found and is_new_folder and found.folder != str(folder.path.resolve()):
        raise UsageError(
            f"{store.address} already has a run named {name!r}, whose folder is {found.folder}: "
            "resume it with that as --out, or choose another --run"
        )


def check_memory(store: Store, name: str, spaces: EnvironmentSpec, *, item_bytes: int, capacity: int) -> None:
    """Refuse a run that cannot fit under the server's `maxmemory`, and warn of one that may not fit."""
    memory = store.memory()
    max_memory = memory["maxmemory"]
    limit = max_memory or memory["total_system_memory"]
    used = memory["used_memory"]
    growth = {other: _growth(store, other) for other in stored_names(store)}
    needed = growth.pop(name, item_bytes * capacity)
    promised = sum(growth.values())
    if not limit or not needed or used + promised + needed <= 0.9 * limit:
        return
    others = f", and other runs will grow by {size_text(promised)}" if promised else ""
    message = (
        f"the replay will need about {size_text(needed)} more, but {store.address} has {size_text(limit)}, of which "
        f"{size_text(used)} are in use{others}: lower replay.capacity, give the server more, or `apex rm` a run"
    )
    margin = _MARGIN["compressed" if any(map(is_compressed, spaces.leaves)) else "raw"]
    if max_memory and used + (promised + needed) / margin > max_memory:
        raise StoreError(message)
    log.warning("%s", message)


def _growth(store: Store, name: str) -> int:
    """The bytes that a run will yet add. A finished one adds none, and of a bare replay nothing is known."""
    with suppress(NotFoundError, FormatError, StoreError):  # An ACL may hide the runs of others.
        run = Run.open(store, name)
        progress = run.progress()
        if not progress.finished:
            return run.manifest.item_bytes * (run.storage.manifest.capacity - progress.replay.size)
    return 0
