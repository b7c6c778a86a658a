"""Several actors on this machine, under one supervisor."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from apex.launch.children import Child, stop_children
from apex.run.connecting import RunAddress
from apex.run.weights import SHARED_WEIGHTS


def role_arguments(address: RunAddress, imports: Sequence[str]) -> list[str]:
    """How a child finds the run. The URL may hold a password, so it goes by a variable."""
    waits = [f"--wait={address.wait}"] if address.wait < float("inf") else []
    return [f"--run={address.name}", *(f"--import={module}" for module in imports), *waits]


@contextmanager
def running_actors(
    url: str, arguments: Sequence[str], *, first_id: int | None, count: int, registered: int | None = None
) -> Iterator[list[Child]]:
    """Without a `first_id`, each takes a free one. Whatever the caller adds to the list is stopped with them."""
    actors: list[Child] = []
    with tempfile.TemporaryFile() as shared:
        variables = {SHARED_WEIGHTS: str(shared.fileno())} if count > 1 else {}
        try:
            for index in range(count):
                ids = [] if first_id is None else [f"--id={first_id + index}"]
                name = "an actor" if first_id is None else f"actor {first_id + index}"
                command, files = ["actor", *ids, *arguments], [shared.fileno()]
                actors.append(Child(name, command, url, pass_fds=files, variables=variables, registered=registered))
            yield actors
        finally:
            stop_children(actors, patience=10)


def run_fleet(url: str, arguments: Sequence[str], stop: threading.Event, *, first_id: int | None, count: int) -> None:
    """Once one actor has seen the run end, all are stopped: one that was still starting would wait for the next."""
    with running_actors(url, arguments, first_id=first_id, count=count) as actors:
        while all(actor.exit_code != 0 for actor in actors) and not stop.wait(0.25):
            for actor in actors:
                actor.keep_running()
