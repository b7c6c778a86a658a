"""The runs on a server: listing them, removing one, and bringing one there from the server that it had."""

import logging
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from apex.errors import ApexError, FormatError, NotFoundError, StoreError, UsageError, suggest
from apex.replay.storage import Storage
from apex.run.connecting import RunAddress
from apex.run.folder import Label, RunFolder
from apex.run.state import Run, read_manifest
from apex.run.status import read_status
from apex.store.address import REPLAY_PATTERN, connection_options, key, name_in, prefix, without_password
from apex.store.connection import Store
from apex.store.server import has_server, is_private
from apex.store.snapshot import copy_key

log = logging.getLogger(__name__)

_OR_ABANDON = "To go on without its replay, add --abandon-replay (abandon_replay=True in Python)"


def stored_names(store: Store) -> list[str]:
    """The names of all runs, and of the replays that belong to no run."""
    names = set(map(name_in, store.scan(REPLAY_PATTERN)))
    return sorted(filter(None, names))


def describe(store: Store, name: str) -> dict[str, Any]:
    """A line of `apex runs`. What cannot be read is listed too, so that it can be removed."""
    line = {"run": name, "state": "replay only", "env": None, "env_steps": None, "size": None, "actors": None}
    try:
        if read_manifest(store, name) is None:
            return line | {"size": Storage.open(store, name).stats().size}
        status = read_status(Run.open(store, name))
    except (FormatError, NotFoundError):
        return line | {"state": "unreadable"}
    shown = {column: status[column] for column in ("state", "env", "env_steps")}
    return line | shown | {"size": status["replay"]["size"], "actors": len(status["actors"])}


def check_removable(store: Store, name: str, *, replay_only: bool) -> None:
    if next(store.scan(f"{prefix(name)}*"), None) is None:
        known = stored_names(store)
        problem = f"there is no run named {name!r} at {store.address}"
        raise NotFoundError(f"{problem}: {suggest(name, known)}" if known else problem)
    if not replay_only and describe(store, name)["state"] in ("running", "waiting"):
        raise ApexError(f"run {name!r} has a live learner, which would restore it: stop the learner first")


def remove(store: Store, name: str, *, replay_only: bool) -> None:
    """Delete a run, or empty its replay. The server frees the memory in the background, and goes on serving."""
    if replay_only:
        for shard in Storage.open(store, name).shards:
            shard.clear()
        return
    store.call("UNLINK", key(name, "state"), key(name, "replay"))
    # A writer may make a key again until its shard's state is gone, so go on until there is none.
    while keys := list(store.scan(f"{prefix(name)}*")):
        store.pipeline([("UNLINK", found.decode()) for found in keys])


def bring_replay(folder: RunFolder, url: str | None, name: str, wait: float, stop: threading.Event) -> None:
    """See to it that the server at `url` has the replay of the folder's run, if any server does, or raise.

    A replay that lies in the folder is copied there. Without a `url`, the server is the folder's private one.
    """
    label = folder.label()
    if label is None:
        return
    was_private = is_private(label.redis) or _was_temporary(label.redis)
    is_same_server = without_password(url) == label.redis if url else was_private
    if is_same_server and name == label.name:
        return
    if url is None:
        _check_name(folder, label, name)
        _check_last_server(folder, label, None)
        return
    with closing(RunAddress(url, name, wait).connect(stop)) as target:
        if found := read_manifest(target, name):
            folder.check_owner(found.id, name)
        _check_name(folder, label, name)
        if was_private:
            _copy_from_folder(folder, label, target)
        else:
            _check_last_server(folder, label, target)


def _check_name(folder: RunFolder, label: Label, name: str) -> None:
    if name != label.name:
        raise UsageError(f"the run in {folder.path} is named {label.name!r}: add --run {label.name}. {_OR_ABANDON}")


def _was_temporary(url: str) -> bool:
    """Whether this was the socket of a server that apex started, and that has ended."""
    scratch = Path(connection_options(url).get("path", "")).parent
    return scratch.name.startswith("apex-") and not scratch.exists()


def _steps(store: Store, label: Label) -> int | None:
    """How far the server's copy of the run has come, or None if it has none."""
    try:
        run = Run.open(store, label.name)
        return run.progress().env_steps if run.manifest.id == label.id else None
    except NotFoundError:
        return None


def _check_last_server(folder: RunFolder, label: Label, target: Store | None) -> None:
    """Raise if the run's last server has more of the run than `target`, or may have. It is sent no password."""
    remedy = f"resume with that server as --redis or APEX_REDIS_URL. {_OR_ABANDON}"
    try:
        with closing(Store(label.redis)) as last:
            steps = _steps(last, label)
    except StoreError:
        if target and _steps(target, label) is not None:
            return  # The server has moved, with its data.
        raise UsageError(
            f"the replay of {folder.path} was last at {label.redis}, which is down or needs a password: {remedy}"
        ) from None
    # The target is asked second, since both addresses may lead to one server, on which the run goes on.
    steps_here = _steps(target, label) if target else None
    if steps is not None and (steps_here is None or steps_here < steps):
        raise UsageError(f"the replay of {folder.path} is at {label.redis}: {remedy}")


def _copy_from_folder(folder: RunFolder, label: Label, target: Store) -> None:
    if has_server(folder.path):
        raise UsageError(f"the private server of {folder.path} still runs: stop its `apex train`, and let it save")
    steps_there = _steps(target, label)
    with folder.snapshot.serve() as server, closing(Store(server.url)) as source:
        steps = _steps(source, label)
        if steps is None or (steps_there is not None and steps_there >= steps):
            return
        if steps_there is not None:
            raise UsageError(
                f"{target.address} has an older replay of this run than {folder.snapshot.path}: "
                f"delete that with `apex rm {label.name}`, and the newer one will be copied there"
            )
        log.info("copying the replay in %s to %s", folder.snapshot.path, target.address)
        _copy_run(source, target, label.name)


def _copy_run(source: Store, target: Store, name: str) -> None:
    """Copy all of a run's keys. Its state goes last, so that a copy which was cut short is no run."""
    target.check_server()
    replay = key(name, "replay")
    state = key(name, "state")
    is_taken = target.call("HGET", replay, "manifest") not in (None, source.call("HGET", replay, "manifest"))
    if is_taken or target.call("EXISTS", state):
        raise UsageError(f"{target.address} has another run or replay named {name!r}: choose another server")
    others = {found.decode() for found in source.scan(f"{prefix(name)}*")} - {replay, state}
    try:
        for each in (*others, replay, state):
            copy_key(source, target, each)
    except StoreError:
        with suppress(StoreError):
            remove(target, name, replay_only=False)
        raise
