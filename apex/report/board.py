"""Keeps the live page's data up to date: it follows runs on their servers, or in their folders once those are gone."""

import json
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from apex.errors import ApexError, NotFoundError, StoreError
from apex.report.charts import Chart, charts_of
from apex.report.groups import find_groups, runs_in
from apex.report.history import History
from apex.report.page import describe
from apex.report.run_view import RunView, view_of_folder, view_of_status
from apex.report.streams import RunHistory, read_history
from apex.report.text import printable
from apex.run.connecting import RunAddress
from apex.run.ending import Ending
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.status import read_status, status_without_run
from apex.store.connection import Store

log = logging.getLogger(__name__)


class RunWatcher:
    """Follows whichever run has a folder, or a name on a server, through its stops, resumes and replacements."""

    def __init__(self, url: str | None, name: str | None, path: Path | None) -> None:
        self.view = RunView(str(path or name or "default"), "waiting", "the monitor is starting")
        self.path = path
        self._url = url
        self._name = name
        self._store: Store | None = None
        self._followed: tuple[str, RunHistory] | None = None
        """A run's uid, and its history."""
        self._heard_at: float | None = None
        self._files: tuple[object, History] | None = None
        """The state of the folder's files when they were read, and their history."""

    def refresh(self) -> None:
        try:
            self.view = self._look()
        except (ApexError, OSError) as error:
            self.view = self.view.no_longer_live("unknown", printable(str(error)), self._heard_at)

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._store = self._followed = None

    def _look(self) -> RunView:
        if self.path and not RunFolder(self.path).label():
            return RunView(str(self.path), "waiting", f"there is no run in {self.path} yet")
        address = RunAddress.find(self._url, self._name, self.path, wait=0)
        if address.folder and address.has_ended():
            self.close()
            view = self._from_files(address.folder)
            is_orphaned = view.state == "running"
            return (
                view.no_longer_live("unknown", "its server is gone, but not its learner", None) if is_orphaned else view
            )
        if not (self._store and self._store.url == address.url):
            self.close()
            self._store = Store(address.url)
        try:
            return self._from_server(address.open(self._store), address.folder)
        except (StoreError, NotFoundError) as error:
            if address.folder and (self._heard_at is None or Ending.read(address.folder.ending)):
                view = self._from_files(address.folder)
                return view if view.is_past else view.no_longer_live("unknown", printable(str(error)), None)
            if isinstance(error, StoreError):
                raise
        self._followed = self._heard_at = None
        reason = status_without_run(self._store, address.name)["reason"]
        return RunView(address.name, "waiting", f"at {self._store.address}, {reason}")

    def _from_server(self, run: Run, folder: RunFolder | None) -> RunView:
        status = read_status(run)
        if not (self._followed and self._followed[0] == run.uid):
            self._followed = run.uid, RunHistory(run, _learners_folder(run) or folder)
        followed = self._followed[1]
        followed.catch_up()
        self._heard_at = time.time()
        return view_of_status(status, run.manifest, followed.history)

    def _from_files(self, folder: RunFolder) -> RunView:
        state = [(path.name, path.stat().st_mtime_ns) for path in sorted(folder.path.glob("*.csv"))]
        if not (self._files and self._files[0] == state):
            self._files = state, read_history(folder)
        return view_of_folder(folder, self._files[1])


def _learners_folder(run: Run) -> RunFolder | None:
    """It has the rows that the server has trimmed or lost, if it is on this machine."""
    folder = RunFolder(Path(run.manifest.folder))
    with suppress(ApexError, OSError):
        if (label := folder.label()) and label.id == run.manifest.id:
            return folder
    return None


class Board:
    """The runs in `paths`, which may yet appear, or else the one of this name. Any thread may call `data`."""

    def __init__(self, paths: Sequence[Path], url: str | None, name: str | None) -> None:
        self._paths = paths
        self._url = url
        self._name = name
        self._watchers: dict[Path | None, RunWatcher] = {}
        self._awaited = "its first look at the runs"
        self._drawn: object = None
        self._charts: tuple[str, list[Chart]] = "none", []
        self._runs: tuple[float, list[dict[str, Any]]] = time.monotonic(), []
        self._labels: tuple[object, dict[Path, str]] = None, {}

    @property
    def is_training(self) -> bool:
        return any(run["state"] == "running" for run in self._runs[1])

    def refresh(self) -> None:
        try:
            self._refresh()
        except Exception as error:  # The page then turns stale, and gives this as the cause.
            self._awaited = f"an error to pass: {error}"

    def data(self, known_charts: str) -> bytes:
        """The page's JSON. It leaves the charts out if the page has this version of them."""
        refreshed_at, runs = self._runs
        version, charts = self._charts
        data = {"age": time.monotonic() - refreshed_at, "awaited": self._awaited, "runs": runs, "version": version}
        return json.dumps(data | {"charts": None if version == known_charts else charts}).encode()

    def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.close()

    def _refresh(self) -> None:
        wanted: list[Path | None] = [run for path in self._paths for run in runs_in(path) or [path]]
        wanted = wanted or [None]
        for gone in self._watchers.keys() - wanted:
            self._watchers.pop(gone).close()
        began = time.monotonic()
        for path in wanted:
            watcher = self._watchers.setdefault(path, RunWatcher(self._url, self._name, path))
            self._awaited = f"the server or the files of {watcher.view.name}"
            watcher.refresh()
        groups = self._groups()
        drawn = [(label, id(v.history), v.history.rows, v.delivered) for label, views in groups.items() for v in views]
        if drawn != self._drawn:
            self._charts = secrets.token_hex(8), charts_of(groups)
            self._drawn = drawn
        self._runs = began, describe(groups)

    def _groups(self) -> dict[str, list[RunView]]:
        configs = [config for path in self._watchers if path and (config := RunFolder(path).config).exists()]
        state = [(config, config.stat().st_mtime_ns) for config in configs]
        if len(configs) > 1 and state != self._labels[0]:
            with suppress(ApexError):  # Another user's config may be private. Each run then stands alone.
                found = find_groups([config.parent for config in configs])
                self._labels = state, {run.path: group.label for group in found for run in group.runs}
        groups: dict[str, list[RunView]] = {}
        for path, watcher in self._watchers.items():
            if path and len(self._watchers) > 1:
                watcher.view.name = str(path)
            groups.setdefault(self._labels[1].get(Path(path or "").resolve(), watcher.view.name), []).append(
                watcher.view
            )
        return groups
