import threading
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from apex.envs.isolation import CodeBundle
from apex.errors import UsageError
from apex.launch.command import EXIT_HUNG
from apex.launch.launchers import LocalLauncher
from apex.launch.roles import RoleSpec
from apex.run.connecting import RunAddress
from tests.support.processes import is_gone, wait_for

STARTS_A_SIMULATOR = """
import pathlib, subprocess, time
simulator = subprocess.Popen(["sleep", "60"])
print("what a simulator prints")
pathlib.Path(__file__).with_name("started").touch()
time.sleep(60)
"""
HANGS_BEYOND_INTERRUPTION = """
import signal, time
from apex.envs.watchdog import INTERRUPT, Call, own_board, watchdog
watchdog.watch("the simulator", 0.2)
signal.signal(INTERRUPT, signal.SIG_IGN)
with own_board().during(Call.STEP):
    time.sleep(60)
"""


@pytest.fixture
def start(tmp_path):
    spec = replace(RoleSpec.at(RunAddress(f"unix://:hunter2@{tmp_path}/none.sock", "run", 0), "actor"), actor_id=7)
    with closing(LocalLauncher()) as launcher:
        yield lambda module: launcher.start(spec, CodeBundle((str(tmp_path / module),)))


def test_a_roles_error_comes_back_apart_from_its_output(start):
    code, cause, _ = start("missing.py").wait(60)
    assert code == 2 and cause.endswith("missing.py': there is no such file")


def test_a_traceback_that_is_asked_for_is_shown_and_changes_nothing_else(start, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("APEX_TRACEBACK", "1")
    (tmp_path / "broken.py").write_text("1 / 0")
    code, cause, _ = start("broken.py").wait(60)
    assert 'broken.py", line 1' in capsys.readouterr().err
    assert code == 2 and cause.endswith("ZeroDivisionError: division by zero")


def test_a_role_whose_simulator_hangs_for_good_says_so_by_its_exit_code(start, tmp_path):
    (tmp_path / "stuck.py").write_text(HANGS_BEYOND_INTERRUPTION)
    code, cause, _ = start("stuck.py").wait(60)
    assert code == EXIT_HUNG
    assert cause == "the environment cannot be interrupted: it hung for more than 0.2 s in a step"


def test_ps_shows_the_role_but_no_password_and_a_kill_ends_its_simulators(start, tmp_path):
    (tmp_path / "simulator.py").write_text(STARTS_A_SIMULATOR)
    handle = start("simulator.py")
    try:
        wait_for((tmp_path / "started").exists, "the simulator")
        (role,) = (child for child in psutil.Process().children() if not is_gone(child) and "--id=7" in child.cmdline())
        assert role.cmdline()[-3:] == ["apex", "actor", "--id=7"]
        assert "hunter2" not in str(role.cmdline()) + str(role.environ())
        (simulator,) = role.children()
    finally:
        handle.kill()
    assert handle.wait(0) == (-9, "", "what a simulator prints")
    wait_for(lambda: is_gone(simulator), "the simulator to end", timeout=10)


def test_a_bundle_carries_what_no_module_has_and_refuses_what_cannot_be_pickled():
    assert CodeBundle.of(lambda: 5).load()() == 5
    with pytest.raises(UsageError, match="TypeError: cannot pickle"):
        CodeBundle.of(threading.Lock())
