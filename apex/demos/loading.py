"""Takes recorded play into a run, as demonstrations in its folder or as items in its replay, and exports items."""

import logging
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from apex.config.resolving import RunSpec
from apex.core.files import writing
from apex.demos.exported_items import ReturnSettings
from apex.demos.sources import Source
from apex.errors import StoppedError, UsageError
from apex.replay.blocks import Block, Layout
from apex.replay.inserter import Inserter
from apex.replay.npz import export_replay
from apex.replay.storage import Storage
from apex.run.demo_buffers import MAX_DEMOS, DemoFile, demo_files, write_blocks
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.state import Run, read_manifest

log = logging.getLogger(__name__)


def add_demos(
    folder: RunFolder,
    names: Sequence[str],
    spec: RunSpec,
    *,
    clip_actions: bool = False,
    stop: threading.Event | None = None,
) -> int:
    """Add all these sources, or none if one is unsound. Returns the number of items that are new to the folder."""
    layout = Layout(spec.settings.item_fields(spec.spaces))
    known = demo_files(folder.demos)
    sources = {
        name: Source(name, spec.settings, spec.spaces, block_items=layout.ideal_items, clip_actions=clip_actions)
        for name in names
    }
    counts = [source.fewest_items() for source in sources.values()]
    _check_limit(known, sum(count for count in counts if not _may_be_known(count, known, spec)))
    new = {}
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, folder)
        for name, source in sources.items():
            with writing(folder.demos):
                folder.demos.mkdir(parents=True, exist_ok=True)
            staged = folder.demos / f".{secrets.token_hex(8)}.partial"
            stack.callback(staged.unlink, missing_ok=True)
            file = write_blocks(staged, layout, _blocks(source, stop))
            if not file.items:
                raise UsageError(f"{name} holds no step")
            if file in known or file in new:
                log.info("the run has the demonstrations in %s already", name)
            else:
                new[file] = staged
        added = sum(file.items for file in new)
        _check_limit(known, added)
        for file, staged in new.items():
            staged.rename(file.path)
    return added


def _may_be_known(fewest_items: int, known: list[DemoFile], spec: RunSpec) -> bool:
    """Whether a source may be one that the run already has. Only converting it tells for sure."""
    if spec.settings.windows():
        return any(file.items >= fewest_items for file in known)
    return any(file.items == fewest_items for file in known)


def _check_limit(known: list[DemoFile], added: int) -> None:
    total = sum(file.items for file in known) + added
    if total > MAX_DEMOS:
        raise UsageError(f"that would make {total:,} items of demonstrations, and a run may have {MAX_DEMOS:,}")


def _blocks(source: Source, stop: threading.Event | None) -> Iterator[Block]:
    for blocks, _ in source.pages():
        if stop and stop.is_set():
            raise StoppedError("stopped while reading the demonstrations")
        yield from blocks


def _remove_if_empty(folder: RunFolder) -> None:
    with suppress(OSError):
        folder.demos.rmdir()


def export_items(storage: Storage, path: Path, *, overwrite: bool = False) -> int:
    """Export a replay. If it is a run's, the file records how its returns were made. Returns the number of items."""
    manifest = read_manifest(storage.store, storage.name)
    returns = asdict(ReturnSettings.of(manifest.settings["agent"])) if manifest else None
    return export_replay(storage, path, returns=returns, overwrite=overwrite)


def import_into(run: Run, source: str, *, clip_actions: bool = False) -> int:
    """Add a source to a run's replay, and return the number of items.

    The source is read twice, so that nothing is stored unless all of it is sound.
    """
    spec = RunSpec.from_manifest(run.manifest)
    manifest = run.storage.manifest
    items = Source(source, spec.settings, spec.spaces, block_items=manifest.block_items, clip_actions=clip_actions)
    _check_room(source, items.fewest_items(), manifest.capacity)
    _check_room(source, sum(block.items for blocks, _ in items.pages() for block in blocks), manifest.capacity)
    inserter = Inserter(run.storage, imports=True)
    return sum(len(inserter.insert(*page)) for page in items.pages())


def import_demos(manifest: RunManifest, folder: RunFolder | None, source: str, *, clip_actions: bool) -> int:
    """Add demonstrations to the learner's folder, where it finds them within a second, or when it next starts."""
    if not (folder and folder.config.exists()):  # Otherwise it is a monitor's.
        folder = RunFolder(Path(manifest.folder))
    label = folder.label()
    if not label or label.id != manifest.id:
        raise UsageError(
            f"demonstrations are kept in the run's folder, {manifest.folder}: add them on the learner's host"
        )
    return add_demos(folder, [source], RunSpec.from_manifest(manifest), clip_actions=clip_actions)


def _check_room(source: str, count: int, capacity: int) -> None:
    if count > capacity:
        raise UsageError(
            f"{source} makes {count:,} items or more, and this run has replay.capacity = {capacity:,}: "
            "import it into a new run with a larger one"
        )
