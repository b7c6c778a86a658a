import os
import pickle
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from apex.core.process import ProcessDiedError, Subprocess
from apex.errors import NotFoundError
from apex.replay.blocks import JoinedBlocks
from tests.support import children
from tests.support.processes import is_gone, wait_for


@pytest.fixture(autouse=True)
def children_can_be_imported(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


def test_messages_go_both_ways_until_a_stop_and_then_comes_the_result():
    with Subprocess(children.echo, "a secret", title=["echo", "7"]) as child:
        child.send(bytes(10 << 20))
        assert child.recv() == ("a secret", bytes(10 << 20))
        command = psutil.Process(child.pid).cmdline()
        assert command[-2:] == ["echo", "7"] and "secret" not in " ".join(command)
        assert not child.poll()
        child.send(1)
        child.stop()
        assert list(child) == [("a secret", 1)]
        assert child.result() == "done"
        assert child.wait() == 0


def test_large_blocks_travel_outside_the_pickle_and_arrays_stay_writable():
    blocks = [JoinedBlocks([[1]], [os.urandom(size)]) for size in (100_000, 10, 50_000)]
    outside = []
    assert len(pickle.dumps(blocks, 5, buffer_callback=outside.append)) < 1000
    with Subprocess(children.echo, "") as child:
        child.send((blocks, np.ones(100_000)))
        _, (returned, array) = child.recv()
    assert returned == blocks
    assert array.flags.writeable and array.all()


def test_an_error_comes_back_as_it_was_raised():
    with Subprocess(children.fail) as child:
        for _ in range(2):
            with pytest.raises(NotFoundError, match="no such run"):
                child.recv()
        assert child.wait() == 1


def test_a_death_is_noticed_though_a_fork_holds_the_channel_and_the_fork_is_killed():
    with Subprocess(children.fork_and_sleep) as child:
        fork = psutil.Process(child.recv())
        child.send_signal(signal.SIGKILL)
        with pytest.raises(ProcessDiedError, match="status -9"):
            child.recv()
    wait_for(lambda: is_gone(fork), "the fork to end", timeout=10)


def test_a_child_can_outlast_signals():
    with Subprocess(children.echo, "", ignores_signals=True) as child:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, 0):
            child.send(number)
            assert child.recv() == ("", number)
            child.send_signal(number)


def test_a_busy_child_and_its_group_die_with_the_parent():
    with Subprocess(children.start_another, children.fork_and_sleep, 0.0) as parent:
        orphans = [psutil.Process(pid) for pid in parent.recv()]
        parent.send_signal(signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, orphans)), "the orphans to end", timeout=10)


def test_a_trusted_child_sees_its_channel_end_though_a_fork_of_the_parent_holds_it(tmp_path):
    with Subprocess(children.start_another, children.write_at_the_end, None, tmp_path / "last") as parent:
        parent.recv()
        parent.send_signal(signal.SIGKILL)
        wait_for((tmp_path / "last").exists, "the orphan's last act", timeout=10)


@pytest.mark.parametrize("asked", ["", "1"])
def test_a_child_shows_where_its_error_was_raised_if_that_is_asked_for(monkeypatch, capfd, asked):
    monkeypatch.setenv("APEX_TRACEBACK", asked)
    with Subprocess(children.fail) as child, pytest.raises(NotFoundError):
        child.result()
    assert ("children.py" in capfd.readouterr().err) == bool(asked)
