import threading

from apex.config.request import Request
from apex.config.resolving import resolve
from apex.replay.storage import Storage
from apex.run.lease import Lease
from apex.run.manifest import RunManifest
from apex.run.state import Run, server_time


def create_run(store, name, *assignments):
    """A CartPole run that no process has joined."""
    spec = resolve(Request.load(assignments=assignments))
    manifest = RunManifest(
        name, server_time(store, name), "", spec.settings.sections(), spec.spaces.to_dict(), spec.item_bytes
    )
    return Run.create(Storage.create(store, name, spec.replay_manifest(name)), manifest)


def claim(run, member):
    return Lease.claim(Run.open(run.store, run.name), member, threading.Event())


def report_episodes(lease, returns):
    lease.report({}, env_steps=10 * len(returns), events=[{"actor": 0, "return": r, "length": 10} for r in returns])
