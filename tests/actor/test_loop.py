import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest

from apex.actor.build import open_actor
from apex.actor.loop import InFlight, Limiter
from apex.client import Client
from apex.config.sections import AtariSettings, EnvSettings
from apex.config.sources import Overrides
from apex.core.scheduler import INLINE, Waiting
from apex.core.signals import Stop
from apex.core.steps import Episode, PolicyOutput
from apex.envs.make import make_envs
from apex.envs.vector import DoubleBufferedEnvs
from apex.launch.planning import plan
from apex.learner.build import open_learner
from apex.run.evaluation import Trial
from apex.run.folder import RunFolder
from apex.run.state import Run
from tests.support.episodes import time_step
from tests.support.processes import QUICK
from tests.support.toy_envs import Counting


def put(in_flight, env_ids, turn):
    """Every value is 10 * turn + the environment's id."""
    values = 10 * turn + env_ids
    in_flight.put(env_ids, values[:, None], PolicyOutput(values, values / 2, values / 4, states=values[:, None]))


@pytest.mark.parametrize("takes_newest_first", [False, True])
def test_a_step_meets_its_own_action_however_late_it_comes(takes_newest_first):
    in_flight, newest = InFlight(5), np.array([1, 3])
    put(in_flight, np.array([0, 1, 4]), turn=1)
    assert in_flight.take(np.array([1]))[1].actions.tolist() == [11]
    put(in_flight, newest, turn=2)
    if takes_newest_first:
        assert in_flight.take(newest)[1].actions.tolist() == [21, 23]
    else:
        assert in_flight.take(np.array([3, 1]))[1].actions.tolist() == [23, 21]
    observations, output = in_flight.take(np.array([4, 0]))
    assert observations.tolist() == output.states.tolist() == [[14], [10]]
    assert (output.action_values.tolist(), output.q_values) == ([7, 5], None)


def test_the_observations_of_halves_that_take_turns_are_not_copied():
    halves = [make_envs(EnvSettings(id="CartPole-v1"), AtariSettings(), seeds=[seed]) for seed in range(2)]
    in_flight, sent = InFlight(2), []
    with closing(DoubleBufferedEnvs(*halves)) as envs:
        for turn in range(4):
            env_ids, observations = envs.ready()
            sent.append(observations)
            in_flight.put(env_ids, observations, PolicyOutput(*np.zeros((3, 1))))
            envs.send(env_ids, np.zeros(1, int))
            step = envs.recv()
            assert turn == 0 or in_flight.take(step.env_ids)[0] is sent[turn - 1]


class Setup:
    """A limiter of three environments, in a run whose actors wait for `reason`."""

    def __init__(self, *, between_episodes):
        self.reason = None
        latest = SimpleNamespace(finished="", learner_is_alive=True)
        self.progress = Mock(latest=latest, poll=Mock(return_value=latest))
        self.envs = Mock(spaces=SimpleNamespace(agents=1))
        self.limiter = Limiter(
            SimpleNamespace(actors_wait_for=lambda _: self.reason),
            progress=self.progress,
            weights=Mock(),
            trials=Mock(is_final=False),
            envs=self.envs,
            waiting=Waiting(INLINE),
            between_episodes=between_episodes,
        )

    def admitted(self):
        self.limiter.refresh()
        env_ids, observations = self.limiter.admit(np.arange(3), 10 * np.arange(3))
        assert observations.tolist() == (10 * env_ids).tolist()
        return env_ids.tolist()


def test_it_asks_once_per_flush_and_at_every_turn_while_it_holds_all():
    setup = Setup(between_episodes=False)
    assert setup.admitted() == [0, 1, 2]
    setup.reason = "the learner to catch up"
    assert (setup.admitted(), setup.progress.poll.call_count) == ([0, 1, 2], 1)
    setup.limiter.expire()
    assert (setup.admitted(), setup.limiter.waiting_for) == ([], setup.reason)
    setup.reason = None
    assert setup.admitted() == [0, 1, 2]
    setup.envs.restart.assert_not_called()


def test_between_episodes_only_those_that_would_begin_one_are_held_and_are_reset_afterwards():
    setup = Setup(between_episodes=True)
    setup.reason = "the learner to catch up"
    step = time_step(np.zeros(3), np.zeros(3), failed=[0])
    step.episodes.append(Episode(2, 0.0, 1))
    setup.limiter.observe(step)
    assert setup.admitted() == [1]
    setup.reason = None
    setup.limiter.expire()
    assert setup.admitted() == [0, 1, 2]
    setup.envs.restart.assert_called_once_with()


def test_nothing_acts_once_the_run_has_ended():
    setup = Setup(between_episodes=False)
    setup.progress.latest.finished = "it reached 5 steps"
    assert (setup.admitted(), setup.limiter.waiting_for) == ([], None)


def quick_plan(*assignments):
    return plan(Overrides.load(assignments=[*(option.removeprefix("--set=") for option in QUICK), *assignments]))


def test_with_overlap_a_simulator_steps_on_the_actors_thread_while_the_policy_acts(store, name, tmp_path, monkeypatch):
    is_stepping = threading.Event()  # It also keeps the class from being pickled.
    threads = set()

    class Local(Counting):
        def step(self, action):
            threads.add(threading.current_thread())
            is_stepping.set()
            return super().step(action)

    monkeypatch.setitem(gymnasium.registry, "Local-v0", gymnasium.envs.registration.EnvSpec("Local-v0", Local))
    spec = quick_plan("env.id=Local-v0", "actor.overlap=true", "actor.compile=false")
    with (
        open_learner(spec, store, name, RunFolder(tmp_path), Stop(), scheduler=INLINE),
        open_actor(Run.open(store, name), 0, Stop()) as actor,
    ):
        actor.step()
        is_stepping.clear()
        act = actor.policy.act
        monkeypatch.setattr(actor.policy, "act", lambda *batch: is_stepping.wait(10) and act(*batch))
        actor.step()
        assert actor.outbox.steps == 2
    assert threads == {threading.current_thread()}
    assert Run.open(store, name).progress().env_steps == 4


@pytest.fixture
def serving(store, name, url, tmp_path):
    """Opens a learner, an actor and its client, all on the test's thread."""

    @contextmanager
    def opened(*assignments, actor_id=0):
        spec = quick_plan("env.id=Counting-v0", *assignments)
        spec = replace(spec, settings=replace(spec.settings, env=EnvSettings(id="remote")))
        spaces = {"observation_space": Counting.observation_space, "action_space": Counting.action_space}
        with (
            open_learner(spec, store, name, RunFolder(tmp_path), Stop(), scheduler=INLINE) as learner,
            open_actor(Run.open(store, name), actor_id, Stop(), scheduler=INLINE) as actor,
            Client(url, run=name, **spaces) as client,
        ):
            yield learner, actor, client

    return opened


def test_an_actor_with_only_greedy_clients_takes_new_weights(serving):
    with serving("actor.pull_every=1", "learner.publish_every=1") as (learner, actor, client):
        episode = client.start(np.zeros(3), greedy=True)

        def play_a_step():
            for _ in range(3):
                actor.step()
            episode.action(5)
            episode.step(np.zeros(3), 0)

        for updates in (1, 2):
            learner.publisher.publish(updates)
            learner.publisher.exchange()
            for _ in range(3):
                play_a_step()
            assert actor.weights.learner_steps == updates


def test_an_actor_with_no_share_of_the_final_trial_still_answers_its_clients(serving, store, name):
    """A client that steps its episodes together would otherwise stall those that it has with the trial's players."""
    with serving(actor_id=1) as (learner, actor, client):
        learner.publisher.publish(1)
        learner.publisher.exchange()
        learner.publisher._lease.set_trial(Trial("final", {"actor 0": 10}, None, None, True), b"weights")
        actor.limiter.expire()
        episode = client.start(np.zeros(3))
        for _ in range(5):
            for _ in range(3):
                actor.step()
            assert episode.action(5) in Counting.action_space
            episode.step(np.zeros(3), 0)
        assert actor.trials.is_final
    assert Run.open(store, name).progress().env_steps == 0
