"""All the runs on a server, and the replays that belong to no run."""

from typing import Any

from apex.errors import ApexError, FormatError, NotFoundError, suggest
from apex.replay.storage import Storage
from apex.run.state import Run, read_manifest
from apex.run.status import read_status
from apex.store.connection import Store
from apex.store.keys import REPLAY_PATTERN, key, name_in, prefix


def stored_names(store: Store) -> list[str]:
    return sorted({name for found in store.scan(REPLAY_PATTERN) if (name := name_in(found))})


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
        raise NotFoundError(
            f"there is no run named {name!r} at {store.address}" + (f": {suggest(name, known)}" if known else "")
        )
    if not replay_only and describe(store, name)["state"] in ("running", "waiting"):
        raise ApexError(f"run {name!r} has a live learner, which would restore it: stop the learner first")


def remove(store: Store, name: str, *, replay_only: bool) -> None:
    """UNLINK frees memory in the background, so the server goes on serving other runs."""
    if replay_only:
        for shard in Storage.open(store, name).shards:
            shard.clear()
        return
    store.call("UNLINK", key(name, "state"), key(name, "replay"))
    # A writer may make a key again until its shard's state is gone, so go on until there is none.
    while keys := list(store.scan(f"{prefix(name)}*")):
        store.pipeline([("UNLINK", found.decode()) for found in keys])
