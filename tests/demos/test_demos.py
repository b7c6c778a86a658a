import threading

import numpy as np
import pytest

from apex.config.sources import Overrides
from apex.demos.loading import add_demos
from apex.errors import StoppedError, UsageError
from apex.launch.planning import plan
from apex.run.demo_buffers import demo_files
from apex.run.folder import Label, RunFolder
from tests.support.processes import wait_for
from tests.support.runs import create_run


@pytest.fixture(scope="module")
def spec():
    return plan(Overrides.load())


def save_steps(path, count, *, reward=1.0):
    seen, ends = np.zeros((count, 4), np.float32), np.arange(count) % 10 == 9
    columns = {"action": np.zeros(count, np.int8), "reward": np.full(count, reward, np.float32)}
    np.savez(path, obs=seen, next_obs=seen, terminated=ends, truncated=ends, **columns)
    return str(path)


def test_too_many_demonstrations_are_refused_before_any_is_read(spec, tmp_path, monkeypatch):
    monkeypatch.setattr("apex.demos.loading.MAX_DEMOS", 100)
    folder = RunFolder(tmp_path / "run")
    assert add_demos(folder, [first := save_steps(tmp_path / "first.npz", 60)], spec) == 60
    assert add_demos(folder, [first, first], spec) == 0  # As when a run is resumed with the same command.
    # Reading these would end in another error.
    unread = [save_steps(tmp_path / f"{count}.npz", count, reward=np.nan) for count in (20, 30)]
    with pytest.raises(UsageError, match="would make 110 items"):
        add_demos(folder, unread, spec)
    with pytest.raises(UsageError, match="would make 120 items"):
        add_demos(folder, [save_steps(tmp_path / "as many.npz", 60, reward=2)], spec)
    assert list(folder.demos.iterdir()) == [file.path for file in demo_files(folder.demos)]


def test_a_stop_leaves_no_file(spec, tmp_path):
    (stop := threading.Event()).set()
    with pytest.raises(StoppedError):
        add_demos(RunFolder(tmp_path / "run"), [save_steps(tmp_path / "steps.npz", 10)], spec, stop=stop)
    assert not list((tmp_path / "run").iterdir())


def test_sigterm_during_an_import_leaves_no_partial_file(apex, store, tmp_path):
    run, folder = create_run(store, apex.name), RunFolder(apex.out)
    folder.adopt(Label(run.manifest.id, run.manifest.created, run.name, store.address))
    folder.config.touch()
    importer = apex.start("replay", "import", save_steps(tmp_path / "many.npz", 500_000), apex.out, "--as-demos")
    wait_for(lambda: list(apex.out.glob("demos/.*.partial")), "the conversion to begin")
    importer.popen.terminate()
    importer.ends(143)
    assert not (apex.out / "demos").exists()
