"""Real clients, through a real server, as the rows of a `TimeStep`."""

import numpy as np
import pytest

from apex.remote.envs import RemoteEnvs
from tests.remote.test_open_episodes import Table


@pytest.fixture
def table(store, name):
    return Table(store, name)


@pytest.fixture
def envs(table):
    return RemoteEnvs(table.episodes, table.spaces)


def answer(envs, client, episodes, *, greedy=False):
    """Give the episodes the actions 0, 1, and so on."""
    client._link.check_sends()
    assert envs.recv(5) is None
    env_ids, observations = envs.ready(greedy=greedy)
    envs.send(env_ids, np.arange(len(env_ids)))
    envs.recv(0.01)
    assert [episode.action(5) for episode in episodes] == [5 + index for index in range(len(episodes))]
    return observations


def receive(envs, client):
    client._link.check_sends()
    return envs.recv(5)


def test_a_step_has_a_row_for_each_client_that_has_answered_or_left(table, envs, url):
    with table.client(url) as client:
        left, ended, _ = episodes = [client.start([number, 0]) for number in range(3)]
        assert answer(envs, client, episodes)[:, 0].tolist() == [0, 1, 2]
        left.close()
        ended.step([1, 1], 7, truncated=True, info={"intervene_action": 7})
        step = receive(envs, client)
        envs.recv(0.01)
    assert step.env_ids.tolist() == [1, 0]
    assert step.valid.tolist() == step.truncated.tolist() == step.intervened.tolist() == [True, False]
    assert step.abandoned.tolist() == [False, True]
    assert (step.actions[0], step.rewards[0], step.next_observation(0).tolist()) == (2, 7, [1, 1])
    assert [(episode.env, episode.score) for episode in step.episodes] == [(1, 7)]


def test_a_step_that_is_closed_at_once_counts_and_cuts_its_episode(table, envs, url):
    with table.client(url) as client:
        episode = client.start([0, 0])
        answer(envs, client, [episode])
        episode.step([1, 1], 3)
        episode.close()
        step = receive(envs, client)
    assert [step.valid.tolist(), step.truncated.tolist(), step.abandoned.tolist()] == [[True]] * 3
    assert (step.episodes, len(envs.ready()[0])) == ([], 0)


def test_greedy_episodes_are_no_part_of_training(table, envs, url):
    with table.client(url) as client:
        episode = client.start([0, 0], greedy=True)
        answer(envs, client, [episode], greedy=True)
        episode.step([1, 1], 3)
        assert receive(envs, client) is None
    assert envs.greedy_step.rewards.tolist() == [3]
    assert (len(envs.ready()[0]), len(envs.ready(greedy=True)[0])) == (0, 1)
