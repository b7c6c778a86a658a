"""The supervisor, on a launcher that starts no process and a clock that the tests move."""

import json
import signal
import threading
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from apex.envs.isolation import CodeBundle
from apex.errors import ApexError, UsageError
from apex.launch import supervisor
from apex.launch.command import EXIT_HUNG
from apex.launch.launchers import Exit
from apex.launch.roles import RoleSpec
from apex.launch.supervisor import SupervisedRole, run_actors, supervised
from apex.run.connecting import RunAddress
from apex.run.state import LEASE_SECONDS

ADDRESS = RunAddress("unix:///nowhere/redis.sock", "run")
LEARNER = RoleSpec.at(ADDRESS, "learner")
ACTOR = replace(RoleSpec.at(ADDRESS, "actor"), actor_id=3)
KILLED = Exit(-signal.SIGKILL)


@dataclass
class FakeHandle:
    spec: RoleSpec
    exit: Exit | None = None
    suspended: bool = False
    obeys: bool = True
    host: str = ""

    def wait(self, timeout):
        return self.exit

    def is_suspended(self):
        return self.suspended

    def stop(self):
        if self.obeys:
            self.exit = self.exit or Exit(143)

    def kill(self):
        self.exit = KILLED


class FakeLauncher:
    def __init__(self):
        self.handles = []
        self.now = 1000.0

    def start(self, spec, code):
        self.handles.append(FakeHandle(RoleSpec.from_json(spec.to_json())))
        return self.handles[-1]

    def supervise(self, role, seconds, has_lease=None, **state):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            role.keep_running(has_lease=has_lease, **state)


@pytest.fixture
def launcher(monkeypatch):
    launcher = FakeLauncher()
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: launcher.now))
    return launcher


def test_a_spec_is_strict_json_and_gives_its_address_back():
    json.loads(ACTOR.to_json(), parse_constant=pytest.fail)
    assert RoleSpec.from_json(ACTOR.to_json()).address == ADDRESS
    assert RoleSpec.at(replace(ADDRESS, wait=0), "actor").address.wait == 0


def test_a_role_is_restarted_later_each_time_and_given_up_with_its_cause(launcher):
    role = SupervisedRole(launcher, ACTOR, CodeBundle())
    for starts, pause in enumerate([0.5, 1, 2], 1):
        launcher.handles[-1].exit = KILLED
        launcher.supervise(role, pause)
        assert len(launcher.handles) == starts
        launcher.supervise(role, 0.25)
        assert len(launcher.handles) == starts + 1
    launcher.handles[-1].exit = Exit(1, "the simulator crashed", "what the simulator printed")
    with pytest.raises(ApexError, match=r"4 failures in a row: actor 3 failed: the simulator crashed$"):
        role.keep_running()


def test_failures_that_lie_far_apart_never_add_up(launcher):
    role = SupervisedRole(launcher, ACTOR, CodeBundle())
    for _ in range(6):
        launcher.handles[-1].exit = KILLED
        launcher.supervise(role, 32)
    assert len(launcher.handles) == 7


@pytest.mark.parametrize("state", [{"has_lease": False}, {"has_lease": True, "is_starting": True}])
def test_a_role_that_always_fails_after_a_long_start_is_given_up(launcher, state):
    role = SupervisedRole(launcher, ACTOR, CodeBundle())
    with pytest.raises(ApexError, match="4 failures in a row"):
        for _ in range(5):
            launcher.supervise(role, 45, **state)
            launcher.handles[-1].exit = KILLED


def test_bad_usage_is_not_tried_again(launcher):
    role = SupervisedRole(launcher, ACTOR, CodeBundle())
    launcher.handles[0].exit = Exit(2, "unknown environment")
    with pytest.raises(UsageError, match=r"^unknown environment$"):
        role.keep_running()


def test_a_successor_is_told_the_time_used_and_that_its_simulator_hung(launcher):
    role = SupervisedRole(launcher, LEARNER, CodeBundle())
    launcher.supervise(role, 5, has_lease=False)
    launcher.supervise(role, 20, has_lease=True)
    launcher.handles[0].exit = Exit(EXIT_HUNG, "the environment cannot be interrupted")
    assert not role.has_given_up
    launcher.supervise(role, 1)
    first, second = (handle.spec for handle in launcher.handles)
    assert (first.seconds_used, first.needs_workers) == (None, False)
    assert (second.seconds_used, second.needs_workers) == (20.5, True)


def test_a_suspended_role_is_killed_but_not_for_the_time_in_which_the_whole_job_was(launcher):
    role = SupervisedRole(launcher, ACTOR, CodeBundle())
    launcher.handles[0].suspended = True
    launcher.now += 3600
    role.keep_running()
    assert role.exit is None
    launcher.supervise(role, LEASE_SECONDS - 0.75)
    assert str(role.failure()) == "actor 3 was frozen, and has been killed"


def test_a_role_may_take_long_to_get_its_lease_but_not_stay_without_it(launcher):
    role = SupervisedRole(launcher, LEARNER, CodeBundle())
    for has_lease in (False, True, None):
        launcher.supervise(role, 100, has_lease)
    assert role.exit is None
    launcher.supervise(role, 60.25, has_lease=False)
    assert role.exit == KILLED


def test_on_leaving_all_are_stopped_and_one_that_stays_is_killed(launcher):
    with supervised(launcher, [ACTOR, ACTOR], CodeBundle()) as roles:
        launcher.handles[0].obeys = False
    assert [role.exit for role in roles] == [KILLED, Exit(143)]


@pytest.mark.parametrize(("first_id", "ids"), [(3, [3, 4]), (None, [None, None])])
def test_several_actors_count_their_ids_up_or_take_free_ones(launcher, first_id, ids):
    stop = threading.Event()
    stop.set()
    run_actors(launcher, replace(ACTOR, actor_id=first_id), 2, CodeBundle(), stop)
    assert [handle.spec.actor_id for handle in launcher.handles] == ids
