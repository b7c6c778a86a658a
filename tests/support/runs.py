import tempfile
import threading
from pathlib import Path

from apex.config.sources import Overrides, to_toml
from apex.launch.planning import plan
from apex.replay.storage import Storage
from apex.run.folder import Label, RunFolder
from apex.run.lease import Lease
from apex.run.manifest import RunManifest
from apex.run.state import Run, server_time


def create_run(store, name, *assignments):
    """A CartPole run that no process has joined."""
    spec = plan(Overrides.load(assignments=assignments))
    manifest = RunManifest(
        name, server_time(store, name), "", spec.settings.sections(), spec.spaces.to_dict(), spec.item_bytes
    )
    return Run.create(Storage.create(store, name, spec.replay_manifest(name)), manifest)


def resolved(overrides, stored=None):
    """The settings of a new run, or of resuming one from a folder that holds the `stored` settings."""
    if stored is None:
        return plan(overrides).settings
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(Path(path))
        folder.adopt(Label("id", 0.0, "run", ""))
        folder.config.write_text(to_toml(stored), encoding="utf-8")
        return plan(overrides, folder).settings


def claim(run, role):
    return Lease.claim(Run.open(run.store, run.name), role, threading.Event())


def report_episodes(lease, returns):
    lease.report({}, env_steps=10 * len(returns), events=[{"actor": 0, "return": r, "length": 10} for r in returns])
