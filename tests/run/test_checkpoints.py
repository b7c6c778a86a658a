import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from apex.core.arrays import DivergedError
from apex.errors import FormatError, ReplacedError, UsageError
from apex.run import checkpoints
from apex.run.checkpoints import Checkpoint, Checkpoints
from apex.run.manifest import RunManifest
from apex.run.state import Counters


def save(folder, step, *names, value=1.0):
    tensors = {"online.w": np.full((2, 3), value, np.float32), "optimizer.0.step": np.array(step, np.float32)}
    checkpoint = Checkpoint(RunManifest("id", 0, "here", {}, {}, 1), Counters(learner_steps=step), tensors)
    folder.save(checkpoint, list(names), keep=2)


@pytest.fixture
def folder(tmp_path):
    folder = Checkpoints(tmp_path)
    save(folder, 5, "best")
    for step in (10, 20, 30):
        save(folder, step, step)
    save(folder, 35, "last")
    return folder


def test_checkpoints_load_by_name_and_only_the_newest_periodic_ones_stay(folder):
    assert [folder.load(name).counters.learner_steps for name in ("last", "best", "20")] == [35, 5, 20]
    with pytest.raises(UsageError, match="it has last, best, 30, 20"):
        folder.load("10")


def test_no_damage_goes_unnoticed(folder):
    path = folder.path("last")
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(FormatError):
                folder.load("last")


def test_a_header_that_is_damaged_but_still_parses_is_not_trusted(folder):
    path, whole = folder.path("last"), folder.header()
    assert not whole.tensors
    path.write_bytes(path.read_bytes().replace(b'\\"id\\": \\"' + whole.manifest.id[:1].encode(), b'\\"id\\": \\"!', 1))
    assert b'\\"!' in path.read_bytes() and folder.header().manifest.id == whole.manifest.id


def test_a_damaged_checkpoint_gives_way_to_the_one_before_with_a_warning(folder, caplog):
    folder.path("last").write_bytes(b"\xff" * 100)
    assert folder.newest().counters.learner_steps == 30
    assert "last.safetensors is damaged" in caplog.text
    for path in folder.folder.iterdir():
        path.write_bytes(b"")
    with pytest.raises(FormatError):
        folder.newest()


def test_a_newer_format_is_not_passed_over(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
        save(folder, 40, "last")
    with pytest.raises(FormatError, match="upgrade apex"):
        folder.newest()


def test_a_learner_frozen_in_the_middle_of_a_save_never_replaces_its_successors_file(folder, monkeypatch):
    successor, real_fsync = Checkpoints(folder.folder), os.fsync

    def freeze(descriptor):
        monkeypatch.setattr(os, "fsync", real_fsync)
        successor.take_over(2)
        save(successor, 1500, "last")

    folder.take_over(1)
    monkeypatch.setattr(os, "fsync", freeze)
    for _ in range(2):
        with pytest.raises(ReplacedError):
            save(folder, 115, "last")
    assert successor.newest().counters.learner_steps == 1500
    shutil.rmtree(folder.folder)
    save(successor, 1600, "last")
    assert successor.newest().counters.learner_steps == 1600


def test_a_checkpoint_that_is_replaced_while_it_is_read_is_whole(folder, monkeypatch):
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: (read(path), save(folder, 40, "last", value=2))[0])
    assert folder.load("last").counters.learner_steps == 35


def test_a_save_that_fails_leaves_the_previous_checkpoint(folder, monkeypatch):
    with pytest.raises(DivergedError):
        save(folder, 40, "last", value=np.nan)

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"last.safetensors: No space.*check the space"):
        save(folder, 40, "last")
    assert folder.newest().counters.learner_steps == 35
    assert len(list(folder.folder.iterdir())) == 4
