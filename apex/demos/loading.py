"""`--demos`: from recorded play to the demonstrations in a run's folder."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from apex.config.resolving import RunSpec
from apex.core.files import writing
from apex.demos.recorded_items import Source
from apex.errors import StoppedError, UsageError
from apex.replay.blocks import Block, Layout
from apex.run.demo_files import DemoFile, demo_files, fields_text, stage, staging_path
from apex.run.folder import RunFolder
from apex.run.kept import MAX_DEMOS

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
    layout, known = Layout(spec.settings.item_fields(spec.spaces)), demo_files(folder.demos)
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
            staged = staging_path(folder.demos)
            stack.callback(staged.unlink, missing_ok=True)
            file = stage(staged, fields_text(layout), _blocks(source, stop))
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
