"""`apex replay export` and `import`: items out of a replay, and items or steps into a run."""

from dataclasses import asdict
from pathlib import Path

from apex.config.resolving import RunSpec
from apex.config.settings import Settings
from apex.core.spaces import EnvironmentSpec
from apex.demos.exported_items import ReturnSettings
from apex.demos.loading import add_demos
from apex.demos.recorded_items import Source
from apex.errors import UsageError
from apex.replay.export import export_replay
from apex.replay.inserter import Inserter
from apex.replay.storage import Storage
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.state import Run, read_manifest


def export_items(storage: Storage, path: Path, *, overwrite: bool = False) -> int:
    """Export a replay. If it is a run's, the file records how its returns were made. Returns the number of items."""
    manifest = read_manifest(storage.store, storage.name)
    returns = asdict(ReturnSettings.of(manifest.settings["agent"])) if manifest else None
    return export_replay(storage, path, returns=returns, overwrite=overwrite)


def import_into(run: Run, source: str, *, clip_actions: bool = False) -> int:
    """The source is read twice, so that nothing is stored unless all of it is sound. Returns the number of items."""
    spec, manifest = _spec(run.manifest), run.storage.manifest
    items = Source(source, spec.settings, spec.spaces, block_items=manifest.block_items, clip_actions=clip_actions)
    _check_room(source, items.fewest_items(), manifest.capacity)
    _check_room(source, sum(block.items for blocks, _ in items.pages() for block in blocks), manifest.capacity)
    inserter = Inserter(run.storage, imports=True)
    return sum(len(inserter.insert(*page)) for page in items.pages())


def import_demos(manifest: RunManifest, folder: RunFolder | None, source: str, *, clip_actions: bool) -> int:
    """They go into the learner's folder, where it finds them within a second, or when it next starts."""
    if not (folder and folder.config.exists()):  # Otherwise it is a monitor's.
        folder = RunFolder(Path(manifest.folder))
    if not ((label := folder.label()) and label.id == manifest.id):
        raise UsageError(
            f"demonstrations are kept in the run's folder, {manifest.folder}: add them on the learner's host"
        )
    return add_demos(folder, [source], _spec(manifest), clip_actions=clip_actions)


def _check_room(source: str, count: int, capacity: int) -> None:
    if count > capacity:
        raise UsageError(
            f"{source} makes {count:,} items or more, and this run has replay.capacity = {capacity:,}: "
            "import it into a new run with a larger one"
        )


def _spec(manifest: RunManifest) -> RunSpec:
    return RunSpec(
        Settings.from_sections(manifest.settings), EnvironmentSpec.from_dict(manifest.spaces), manifest.item_bytes
    )
