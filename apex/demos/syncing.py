"""Keeps the server's demonstrations and interventions equal to those in the run's folder."""

import json
import logging
from itertools import islice

from apex.demos.intervention_files import InterventionBackup
from apex.errors import ApexError
from apex.replay.inserter import Inserter
from apex.replay.storage import Storage
from apex.run.demo_files import demo_files, fields_text
from apex.run.folder import RunFolder
from apex.run.kept import create_kept
from apex.run.state import Run
from apex.store.keys import key

log = logging.getLogger(__name__)

_BLOCKS_PER_INSERT = 16


class DemoLoader:
    def __init__(self, run: Run, folder: RunFolder) -> None:
        self._run = run
        self._folder = folder
        self._storage: Storage | None = None
        self._interventions = InterventionBackup(run, folder.interventions)
        self._has_warned = False

    def load_new(self) -> None:
        """Give the server what it lacks of the folder's, and the folder the server's new interventions."""
        self._load_demos()
        try:
            self._interventions.synchronize()
        except OSError as error:
            if isinstance(error, ApexError):
                raise
            if not self._has_warned:
                log.warning("new interventions are only on the server until the folder takes them: %s", error)
            self._has_warned = True

    def _load_demos(self) -> None:
        """A load that was cut short, or partly lost, shows in the count. That, or one of other files, is redone."""
        if not (files := demo_files(self._folder.demos)):
            return
        storage = self._storage = self._storage or create_kept(self._run, "demos")
        home = key(self._run.name, "demos")
        loaded = json.loads(storage.store.call("HGET", home, "files") or "{}")
        if storage.stats().size != sum(loaded.values()) or loaded.keys() - {file.path.name for file in files}:
            storage.shards[0].clear()
            storage.store.call("HDEL", home, "files")
            loaded = {}
        for file in files:
            if file.path.name not in loaded:
                blocks, inserter = file.blocks(fields_text(storage.layout)), Inserter(storage, imports=True)
                while page := list(islice(blocks, _BLOCKS_PER_INSERT)):
                    inserter.insert(page, None)
                loaded[file.path.name] = file.items
                storage.store.call("HSET", home, "files", json.dumps(loaded))
                log.info("loaded %s items of demonstrations", f"{file.items:,}")
