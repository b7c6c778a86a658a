"""How many environments an actor has, and where they step."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from apex.config.settings import Settings
from apex.envs import arranging
from apex.envs.arranging import Arrangement, Cost, Host, arranged, in_one_process, in_workers, measure
from apex.envs.isolation import isolate_global_state
from apex.envs.make import Builder, make_envs
from apex.errors import UsageError
from tests.support import slow_envs

HOST = Host(cores=8, room=10**10, most_envs=64)
QUICK, COMPUTES, WAITS = Cost(1e-4, 1e-4, 10**6), Cost(0.02, 0.019, 10**6), Cost(0.1, 0.0001, 10**6)


@pytest.mark.parametrize(
    ("cost", "given", "envs", "workers"),
    [
        (COMPUTES, {}, 8, 8),
        (COMPUTES, {"actor.envs": 20}, 20, 8),
        (WAITS, {}, 64, 64),
        (WAITS._replace(process_memory=10**9), {"actor.envs": 32}, 32, 10),
        (WAITS, {"actor.envs": 100}, 100, 100),
        (WAITS, {"env.kwargs": {"port": "$env"}}, 16, 16),
        (Cost(0.02, 0.005, 10**6), {}, 32, 32),
    ],
)
def test_the_workers_follow_the_cores_and_what_is_given(cost, given, envs, workers):
    room = None if "actor.envs" in given else HOST.room
    assert in_workers(cost, HOST, Settings.from_values(given)) == Arrangement(envs, workers, room)


def test_quick_simulators_are_as_many_as_the_preset_says_and_memory_holds():
    assert in_one_process(QUICK, HOST, Settings.from_values({})) == Arrangement(16, 0)
    assert in_one_process(QUICK._replace(memory=3 * 10**9), HOST, Settings.from_values({})) == Arrangement(3, 0)


def test_the_actors_of_a_host_divide_it(monkeypatch):
    monkeypatch.setattr(arranging, "cores", lambda: 8)
    monkeypatch.setattr(arranging, "free_memory", lambda: 800)
    assert Host.here(actors=4, most_envs=64) == Host(cores=2, room=100, most_envs=16)


def settings_of(name, given=None, **kwargs):
    return Settings.from_values({"env.id": f"Slow{name}-v0", "env.kwargs": kwargs, "actor.max_envs": 4} | (given or {}))


def test_a_simulator_that_sleeps_is_found_to_wait():
    cost = measure(Builder(settings_of("Counter", wait=0.05).env))
    assert cost.seconds >= 0.05 and cost.cpu_seconds < 0.5 * cost.seconds


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's own sleeps")
def test_the_sleeps_of_other_threads_are_not_taken_for_the_simulators():
    before = arranging._sleeps()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: [time.sleep(0.001) for _ in range(100)])
    assert arranging._sleeps() - before < 50


def test_a_simulator_that_has_had_its_one_start_in_this_process_is_timed_in_another(monkeypatch):
    monkeypatch.setattr(slow_envs.StartsOnce, "has_started", True)
    assert measure(Builder(settings_of("StartsOnce", wait=0.05).env)).seconds >= 0.05


@pytest.fixture
def arrange(monkeypatch):
    """Returns the number of environments that were built, and whether they are in workers."""

    def arrange(settings, cost):
        def build(arrangement):
            seeds = list(range(arrangement.envs))
            env = arrangement.apply(settings.env)
            with closing(make_envs(env, settings.atari, seeds=seeds, room=arrangement.room)) as envs:
                return len(envs.observations), bool(arrangement.workers)

        monkeypatch.setattr(arranging, "measure", lambda builder: cost)
        with isolate_global_state():
            return arranged(build, settings, Builder(settings.env))

    return arrange


def test_what_is_set_is_obeyed_and_one_robot_is_built_once(arrange, tmp_path):
    assert arrange(settings_of("Counter", {"env.workers": 0}), None) == (16, False)
    assert arrange(settings_of("Licensed", {"actor.envs": 1}, folder=str(tmp_path), seats=1), None) == (1, False)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(("cost", "seats", "found"), [(QUICK, 3, (3, True)), (WAITS, 1, (1, True))])
def test_a_licence_is_used_as_far_as_it_goes(arrange, tmp_path, cost, seats, found):
    assert arrange(settings_of("Licensed", folder=str(tmp_path), seats=seats), cost) == found


def test_a_simulator_with_one_world_per_process_gets_a_process_each(arrange):
    assert arrange(settings_of("OneWorld"), QUICK) == (4, True)


@pytest.mark.full
@pytest.mark.parametrize("cost", [QUICK, WAITS])
def test_one_world_for_all_processes_is_refused(arrange, tmp_path, cost):
    with pytest.raises(UsageError, match=r"even from processes of their own.*set actor\.envs to 1"):
        arrange(settings_of("OneWorld", folder=str(tmp_path)), cost)


@pytest.mark.full
@pytest.mark.parametrize("name", ["Scratch", "RareScratch"])
def test_simulators_that_are_right_only_if_they_take_turns_stay_in_one_process(arrange, tmp_path, name):
    assert arrange(settings_of(name, folder=str(tmp_path), wait=0.01), WAITS) == (16, False)


@pytest.mark.full
def test_simulators_that_run_in_real_time_get_a_process_each(arrange):
    assert arrange(settings_of("Clocked", wait=0.01), WAITS) == (4, True)
