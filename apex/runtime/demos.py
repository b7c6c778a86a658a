"""`--demos`: from recorded play to the demonstrations in a run's folder."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from apex.config.resolving import RunSpec
from apex.errors import UsageError
from apex.files import writing
from apex.replay.blocks import Layout
from apex.run.demo_files import demo_files, fields_text, stage, staging_path
from apex.run.folder import RunFolder
from apex.run.kept import MAX_DEMOS
from apex.runtime.recorded_items import Source

log = logging.getLogger(__name__)


def add_demos(folder: RunFolder, sources: Sequence[str], spec: RunSpec, *, clip_actions: bool = False) -> int:
    """None is added unless all are sound. Returns the number of items that the folder did not have yet."""
    layout, known = Layout(spec.settings.item_fields(spec.spaces)), demo_files(folder.demos)
    new = {}
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, folder)
        for name in sources:
            source = Source(name, spec.settings, spec.spaces, block_items=layout.ideal_items, clip_actions=clip_actions)
            with writing(folder.demos):
                folder.demos.mkdir(parents=True, exist_ok=True)
            stack.callback((staged := staging_path(folder.demos)).unlink, missing_ok=True)
            file = stage(staged, fields_text(layout), (block for blocks, _ in source.pages() for block in blocks))
            if not file.items:
                raise UsageError(f"{name} holds no step")
            if file in known or file in new:
                log.info("the run has the demonstrations in %s already", name)
            else:
                new[file] = staged
        if (total := sum(file.items for file in (*known, *new))) > MAX_DEMOS:
            raise UsageError(f"that would make {total:,} items of demonstrations, and a run may have {MAX_DEMOS:,}")
        for file, staged in new.items():
            staged.rename(file.path)
    return sum(file.items for file in new)


def _remove_if_empty(folder: RunFolder) -> None:
    with suppress(OSError):
        folder.demos.rmdir()
