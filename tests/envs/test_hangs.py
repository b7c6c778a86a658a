import math
import os
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import tests.support.stuck_envs  # noqa: F401
from apex.config.sections import AtariSettings, EnvSettings
from apex.envs import watchdog
from apex.envs.isolation import isolate_global_state
from apex.envs.make import make_envs
from apex.envs.watchdog import Call, CallBoard, CallTimer, Limits, own_board
from apex.errors import UsageError
from tests.support.processes import wait_for

ACTION = np.zeros(1, int)


class Simulation:
    """A timer without `env.step_timeout`, on a clock that moves only when it is told to."""

    def __init__(self, monkeypatch):
        self.now, self.board = 0, CallBoard()
        monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.timer = CallTimer(self.board, "Sim-v0", Limits(None))

    def given_up_after(self, call, seconds=math.inf):
        """The second at which a call of this length is given up, or None if it is not, within a day."""
        self.board.enter(call)
        self.timer.look()
        for second in range(1, int(min(seconds, 86_400)) + 1):
            self.now += 1
            if self.timer.look():
                return second
        return None


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*, workers=0, step_timeout=0.2, **kwargs):
        env = EnvSettings("Stuck-v0", kwargs=kwargs, workers=workers, step_timeout=step_timeout)
        return closing(make_envs(env, AtariSettings(), seeds=[0]))

    with isolate_global_state():
        yield make


def test_a_hang_is_logged_shown_and_given_up_by_default(simulation, caplog):
    assert simulation.given_up_after(Call.STEP) == 90
    assert "waiting for a step of Sim-v0, for 10 s so far. After 90 s it counts as hung" in caplog.text
    assert (simulation.timer.awaited, simulation.board.cause) == (
        "a step of Sim-v0",
        "it hung for more than 90 s in a step",
    )


@pytest.mark.parametrize("call", [Call.BUILD, Call.FIRST_STEP, Call.FIRST_RESET, Call.RESET, Call.RENDER])
def test_calls_that_may_load_something_get_longer(simulation, call):
    simulation.board.resets_alone = True
    assert simulation.given_up_after(call) == 300


def test_a_simulator_that_is_always_slow_is_neither_given_up_nor_mentioned_again(simulation, caplog):
    assert simulation.given_up_after(Call.FIRST_STEP, 200) is None
    caplog.clear()
    assert [simulation.given_up_after(Call.STEP, seconds) for seconds in (200, 300, 100)] == [None] * 3
    assert not caplog.text
    assert simulation.given_up_after(Call.STEP) == 3000


def test_the_limit_grows_after_a_hang_but_not_for_ever(simulation):
    assert [simulation.given_up_after(Call.STEP) for _ in range(4)] == [90, 180, 360, 360]


def test_a_reset_that_may_wait_for_a_person_is_logged_and_never_given_up(simulation, caplog):
    assert simulation.given_up_after(Call.RESET) is None
    assert "waiting for a reset of Sim-v0, for 10 s so far. It may be waiting for a person" in caplog.text


def test_the_time_between_calls_and_a_suspension_do_not_count(simulation):
    assert simulation.given_up_after(Call.NONE) is None
    simulation.given_up_after(Call.STEP, 5)
    simulation.now += 3600
    assert not simulation.timer.look()


def test_each_step_of_an_escalation_is_taken_once_when_it_is_due_and_only_while_the_call_lasts(simulation):
    taken = []
    escalation = [(delay, lambda: taken.append(simulation.now)) for delay in (0, 3, 50)]
    simulation.timer = CallTimer(simulation.board, "Sim-v0", Limits(5), escalation)
    for _ in range(2):
        simulation.given_up_after(Call.STEP)
        for _ in range(10):
            simulation.now += 1
            simulation.timer.look()
    assert taken == [5, 8, 20, 23]


def test_resets_need_no_person_once_many_were_quick_or_if_a_process_has_several_environments(make):
    with make(how="never") as envs:
        assert not own_board().resets_alone
        for _ in range(50):
            envs.step(ACTION)
        assert own_board().resets_alone
    make_envs(EnvSettings("CartPole-v1"), AtariSettings(), seeds=[0])
    assert not own_board().resets_alone
    make_envs(EnvSettings("CartPole-v1"), AtariSettings(), seeds=[0, 1])
    assert own_board().resets_alone


@pytest.mark.parametrize(("workers", "how"), [(0, "python"), (1, "python"), (1, "lock")])
def test_a_step_that_hangs_costs_one_episode(make, capfd, workers, how):
    with make(workers=workers, how=how, after=2) as envs:
        outcomes = [envs.step(ACTION) for _ in range(8)]
    assert [number for number, outcome in enumerate(outcomes) if outcome.failures] == [2]
    assert "it hung for more than 0.2 s in a step" in outcomes[2].failures[0]
    assert "stuck_envs.py" in outcomes[2].failures[0] + capfd.readouterr().err
    assert [episode.length for outcome in outcomes for episode in outcome.episodes] == [5]


def test_a_reset_that_hangs_costs_no_step(make):
    with make(call="reset", after=5) as envs:
        *_, last = (envs.step(ACTION) for _ in range(5))
    assert (last.steps, len(last.episodes)) == (1, 1)
    assert "it hung for more than 0.2 s in a reset" in last.failures[0]


def test_a_build_that_hangs_is_tried_again(make, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "_EXTRA_SECONDS_TO_BUILD", 3)
    with make(workers=1, call="build") as envs:
        assert envs.step(ACTION).steps == 1
    assert "it hung for more than 3.2 s in a build" in caplog.text


def test_an_environment_that_only_hangs_is_refused(make):
    with make(always=True) as envs, pytest.raises(UsageError, match=r"hung 3 times .* set env\.step_timeout higher"):
        for _ in range(3):
            envs.step(ACTION)


@pytest.mark.parametrize("how", ["input", "breakpoint"])
def test_a_step_that_waits_at_the_terminal_is_not_given_up(make, monkeypatch, how):
    def answer_once_it_was_overdue():
        wait_for(lambda: own_board().awaited, "a wait of ten times the limit")
        os.write(keyboard, b"continue\n")

    terminal, keyboard = os.pipe()
    with os.fdopen(terminal) as stdin, make(how=how) as envs:
        monkeypatch.setattr(sys, "stdin", stdin)
        threading.Thread(target=answer_once_it_was_overdue).start()
        assert envs.step(ACTION).failures == {}
    os.close(keyboard)


def test_the_watchdog_ends_with_its_command():
    before = psutil.Process().children()
    with isolate_global_state():
        make_envs(EnvSettings("Stuck-v0", kwargs={"call": "none"}), AtariSettings(), seeds=[0])
        assert len(psutil.Process().children()) == len(before) + 1
    assert psutil.Process().children() == before
