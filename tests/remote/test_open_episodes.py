"""Real clients and raw messages, through a real server, to the episodes of an actor that the test turns by hand."""

import gc
import json
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from apex import client as client_module
from apex.client import Client, RefusedError, RunEndedError, ending_note, queue_key
from apex.config.settings import Settings
from apex.envs.convert import observe
from apex.envs.gym_spaces import describe
from apex.remote.open_episodes import OpenEpisodes
from apex.remote.wire import Mailbox
from apex.run.lease import announce_ending

SEEN, ACTIONS = Box(-9, 9, (2,)), Discrete(3, start=5)
DECLARED = {"observation": {"type": "Box", "shape": [2]}, "action": {"type": "Discrete", "n": 3, "start": 5}}
BODY = np.float32([1, 2]).tobytes()


class Table:
    """An actor that always takes its first action."""

    def __init__(self, store, name, seen=SEEN, actions=ACTIONS, **actor):
        self.store, self.name, self.arrivals, self.cut = store, name, [], []
        self.spaces = describe("it", seen, actions, frame_stack=1, masks=True, info={})
        self._given = {"observation_space": seen, "action_space": actions}
        self._settings = Settings.from_values({f"actor.{key}": value for key, value in actor.items()})
        self.acted_on, self._last_seen = [], {}
        self.restart()

    def restart(self):
        mailbox = Mailbox(self.store, self.name, "steps:0")
        self.episodes = OpenEpisodes(mailbox, self.spaces, self._settings.env, self._settings.actor, is_raw=True)

    def client(self, url, **options):
        return Client(url, run=self.name, **self._given, **options)

    def turn(self, times=2):
        for _ in range(times):
            arrivals, cut = self.episodes.exchange(0.01)
            self.arrivals += arrivals
            self.cut += cut
            self.acted_on += [self._last_seen[arrival.episode.env_id] for arrival in arrivals]
            for env_id, episode in list(self.episodes.asking.items()):
                self._last_seen[env_id] = episode.observation
                self.episodes.give(env_id, self.spaces.random_actions(np.zeros(1), np.random.default_rng(0))[0])

    def ask(self, header, body=BODY, *, number=1, queue="starts", first_line="apex1"):
        header = header if isinstance(header, str) else json.dumps(header)
        self.store.call("RPUSH", queue_key(self.name, queue), f"{first_line} raw {number}\n{header}\n".encode() + body)
        self.turn()
        answers = self.store.call("LPOP", queue_key(self.name, "answers:raw"))
        return answers and json.loads(answers)[0]


def test_every_kind_of_space_crosses_the_wire(store, url, name):
    parts = Tuple((Discrete(3, start=2), MultiDiscrete([2, 4]), MultiBinary((2, 1)), Text(5), Box(0, 1, (), bool)))
    seen = Dict([("z", Box(0, 255, (3, 2, 1), np.uint8)), ("a", parts), ("d", Box(0, 1, (2,), np.float64))])
    actions = Dict(gear=Discrete(3, start=1), rest=Tuple((MultiDiscrete([2, 4], start=[-1, 5]), MultiBinary(2))))
    table = Table(store, name, seen, actions)
    seen.seed(0)
    with table.client(url) as client:
        episode = client.start(seen.sample())
        table.turn()
        assert actions.contains(episode.action(5))
        episode.step(last := seen.sample(), np.float32(1.5), np.True_)
        table.turn()
    (arrival,) = table.arrivals
    assert (arrival.reward, arrival.terminated, arrival.score.length) == (1.5, True, 1)
    np.testing.assert_array_equal(arrival.episode.observation, observe(table.spaces, last, {}, None))


def test_a_step_that_is_sent_again_counts_once(store, name):
    table = Table(store, name)
    first = table.ask({"spaces": DECLARED})
    assert table.ask({"spaces": DECLARED}) == first
    step = {"ticket": first["ticket"], "reward": 2}
    second = table.ask(step, number=2, queue=first["queue"])
    assert table.ask(step, number=2, queue=first["queue"]) == second
    assert "cut" in table.ask(step, number=3, queue=first["queue"])
    last = {"ticket": second["ticket"], "reward": 3, "truncated": True}
    assert table.ask(last, number=4, queue=first["queue"]) == {"id": 4}
    assert table.ask(last, number=4, queue=first["queue"]) == {"id": 4}
    assert [arrival.reward for arrival in table.arrivals] == [2, 3]
    assert (table.arrivals[1].score.score, table.arrivals[1].terminated) == (5, False)


HUGE = {"type": "Box", "shape": [1 << 20, 1 << 20]}


@pytest.mark.parametrize(
    ("header", "body", "cause"),
    [
        ("{not json", BODY, "not JSON"),
        ("[" * 100_000, BODY, "not JSON"),
        ("[1]", BODY, "JSON objects"),
        ({}, BODY, "needs spaces"),
        ({"spaces": DECLARED, "pad": "x" * (1 << 20)}, BODY, "at most 1,048,576 bytes"),
        ({"spaces": DECLARED}, BODY * 9, "72 bytes, and its space has 8"),
        ({"spaces": DECLARED}, np.float32([1, np.nan]).tobytes(), "NaN"),
        ({"spaces": DECLARED}, np.float32([1, 3e38]).tobytes(), "does not normalise"),
        ({"spaces": DECLARED, "greedy": "yes"}, BODY, "true or false"),
        ({"spaces": 3}, BODY, "not declared as the protocol says"),
        ({"spaces": DECLARED | {"observation": HUGE}}, BODY, "an observation may have"),
        ({"spaces": DECLARED | {"observation": {"type": "Graph"}}}, BODY, "no space of the type"),
        ({"spaces": DECLARED | {"action": {"type": "Discrete", "n": 4}}}, BODY, "spaces are not the run's"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_bad_start_is_refused_to_its_sender_alone(store, url, name, header, body, cause):
    table = Table(store, name)
    with table.client(url) as client:
        episode = client.start([0, 0])
        assert cause in table.ask(header, body)["error"]
        assert episode.action(5) in ACTIONS


@pytest.mark.parametrize("reward", ["NaN", "1e999", '"1"', "null", "1" + "0" * 400])
def test_a_bad_step_cuts_its_episode_and_stores_nothing(store, name, reward):
    table = Table(store, name)
    first = table.ask({"spaces": DECLARED})
    assert "error" in table.ask(f'{{"ticket": "{first["ticket"]}", "reward": {reward}}}', number=2, queue="steps:0")
    assert (table.arrivals, len(table.cut)) == ([], 1)


def test_other_protocols_and_noise_harm_nobody(store, name):
    table = Table(store, name)
    assert "upgrade apex" in table.ask({"spaces": DECLARED}, first_line="apex2")["error"]
    assert table.ask({}, first_line="GET") is None
    store.call("SET", queue_key(name, "answers:spoilt"), "no list")
    store.call("RPUSH", queue_key(name, "starts"), b"apex1 spoilt 1\n{}\n")
    assert "action" in table.ask({"spaces": DECLARED}, number=2)


def test_the_client_refuses_bad_values_and_the_episode_goes_on(store, url, name):
    table = Table(store, name)
    with table.client(url) as client:
        episode = client.start([0, 0])
        with pytest.raises(ValueError, match=r"call action\(\) before"):
            episode.step([0, 0], 1)
        with pytest.raises(TimeoutError, match="an actor of run"):
            episode.action(0.05)
        table.turn()
        episode.action(5)
        for observation, reward, cause in (([0], 1, "shape"), ([0, np.inf], 1, "NaN"), ([0, 0], np.nan, "reward")):
            with pytest.raises(ValueError, match=cause):
                episode.step(observation, reward)
        episode.step([1, 1], 4, info={"intervene_action": 99})
        table.turn()
        with pytest.raises(RefusedError, match="intervene_action"):
            episode.action(5)
        assert episode.is_over and not table.arrivals


def test_after_its_actor_is_lost_an_episode_goes_on_unscored(store, url, name):
    table = Table(store, name)
    with table.client(url) as client:
        episode = client.start([0, 0])
        table.turn()
        episode.action(5)
        table.restart()
        episode.step([1, 1], 1)
        table.turn()
        with pytest.raises(TimeoutError):
            episode.action(0.05)
        table.turn()
        episode.action(5)
        episode.step([2, 2], 7, True, info={"intervene_action": 6})
        table.turn()
    (arrival,) = table.arrivals
    assert (table.acted_on[0].tolist(), arrival.reward, arrival.score, arrival.executed) == ([1, 1], 7, None, 1)


def test_an_episode_leaves_an_actor_that_stays_silent(store, url, name, monkeypatch):
    monkeypatch.setattr(client_module, "_RESEND_SECONDS", 0.01)
    table = Table(store, name)
    with table.client(url) as client:
        episode = client.start([0, 0])
        table.turn()
        episode.action(5)
        episode.step([1, 1], 1)
        while not store.call("LLEN", queue_key(name, "starts")):
            with pytest.raises(TimeoutError):
                episode.action(0.05)
        assert b'"continued": true' in store.call("LINDEX", queue_key(name, "starts"), 0)
        assert store.call("LLEN", queue_key(name, "steps:0")) == 1


def test_a_start_that_was_sent_twice_takes_no_slot_once_its_episode_has_gone_on(store, name):
    table = Table(store, name, max_open_episodes=1)
    ticket = table.ask({"spaces": DECLARED})["ticket"]
    table.ask({"ticket": ticket, "reward": 1, "terminated": True}, number=2, queue="steps:0")
    assert table.ask({"spaces": DECLARED}) == {"id": 1}
    assert "action" in table.ask({"spaces": DECLARED}, number=3)


def test_abandoned_episodes_expire_and_memory_stays_flat(store, name):
    table, sizes = Table(store, name, episode_timeout=0.05, max_open_episodes=1200), []
    tracemalloc.start()
    for round_ in range(4):
        header = json.dumps({"spaces": DECLARED})
        starts = [f"apex1 gone {1000 * round_ + n}\n{header}\n".encode() + BODY for n in range(1000)]
        store.call("RPUSH", queue_key(name, "starts"), *starts)
        while len(table.cut) < 1000:
            table.turn()
        assert max(episode.env_id for episode in table.cut) < 1200
        table.cut.clear()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 50_000
    assert 0 < store.call("TTL", queue_key(name, "answers:gone")) <= 60


def pause(table, episode):
    """Take an action, and stay silent until the actor has cut the episode."""
    table.turn()
    episode.action(5)
    while not table.cut:
        table.turn(1)


@pytest.mark.parametrize("is_last", [True, False])
def test_a_step_that_comes_after_a_long_pause_is_stored(store, url, name, caplog, is_last):
    table = Table(store, name, episode_timeout=0.2)
    with table.client(url) as client:
        pause(table, episode := client.start([1, 1]))
        other = client.start([5, 5])
        episode.step([2, 2], 7, is_last)
        table.turn()
        other.close()
        if not is_last:
            episode.action(5)
            episode.step([3, 3], 8, True)
            table.turn()
    first, last = table.arrivals[0], table.arrivals[-1]
    assert (table.acted_on[0].tolist(), first.reward, first.episode.env_id) == ([1, 1], 7, table.cut[0].env_id)
    assert (len(table.arrivals), last.terminated, last.score) == (1 if is_last else 2, True, None)
    assert "stored but not scored" in caplog.text


def test_both_sides_hear_of_a_late_step_whose_slot_was_needed(store, url, name, caplog):
    table = Table(store, name, episode_timeout=0.2, max_open_episodes=1)
    with table.client(url) as client:
        pause(table, late := client.start([1, 1]))
        other = client.start([5, 5])
        table.turn()
        other.action(5)
        late.step([2, 2], 7, True)
        table.turn()
    assert not table.arrivals
    said = {record.name: record.getMessage() for record in caplog.records}
    assert "may be lost" in said["apex.remote.open_episodes"] and "last step may be lost" in said["apex.client"]


def test_a_client_that_joins_an_ended_run_is_told_and_can_wait_for_a_resume(store, url, name, monkeypatch):
    monkeypatch.setattr(client_module, "_RESEND_SECONDS", 0.01)
    table = Table(store, name)
    announce_ending(store, name, "it reached 5 steps")
    with table.client(url) as client:
        episode = client.start([0, 0])
        with pytest.raises(RunEndedError, match="it reached 5 steps"):
            episode.action(30)
        announce_ending(store, name, "")
        with table.client(url) as later, pytest.raises(TimeoutError, match="waited"):
            later.start([0, 0]).action(0.3)
        table.turn()
        assert episode.action(5) in ACTIONS


def test_a_client_is_told_of_an_ended_run_whose_private_server_is_gone(tmp_path_factory):
    socket = str(tmp_path_factory.mktemp("s") / "gone" / "redis.sock")
    ending_note(socket).write_text("it reached 5 steps")
    client = Client(f"unix://{socket}", observation_space=SEEN, action_space=ACTIONS)
    with client, pytest.raises(RunEndedError, match="it reached 5 steps"):
        client.start([0, 0]).action(30)


def test_closing_an_episode_frees_its_slot_for_one_that_waits(store, url, name):
    table = Table(store, name, max_open_episodes=1)
    with table.client(url) as client:
        first, second = client.start([0, 0]), client.start([1, 1])
        table.turn()
        first.action(5)
        with pytest.raises(TimeoutError):
            second.action(0.05)
        first.close()
        table.turn(3)
        assert second.action(5) in ACTIONS
        table.episodes.close("it is done")
        second.step([0, 0], 0)
        with pytest.raises(RunEndedError, match="it is done"):
            second.action(5)


def test_every_waiting_thread_hears_that_the_run_has_ended(store, url, name):
    table = Table(store, name)
    with table.client(url) as client, ThreadPoolExecutor(4) as pool:
        episodes = [client.start([0, 0]) for _ in range(4)]
        table.turn()
        for episode in episodes:
            episode.action(5)
            episode.step([0, 0], 0)
        waits = [pool.submit(episode.action, 30) for episode in episodes]
        table.episodes.close("it is done")
        assert [type(wait.exception()) for wait in waits] == [RunEndedError] * 4
        with pytest.raises(TimeoutError, match="waited"):
            episodes[0].action(0.05)


def test_a_buffered_client_sends_its_steps_in_order_when_it_asks_ends_an_episode_or_closes(
    store, url, name, monkeypatch
):
    monkeypatch.setattr("apex.client._BUFFER_SECONDS", 1000)
    table = Table(store, name)

    def rewards():
        client._link.check_sends()
        table.turn()
        return [arrival.reward for arrival in table.arrivals]

    with table.client(url, buffered=True) as client:
        episodes = [client.start([0, 0]) for _ in range(3)]
        client._link.check_sends()
        table.turn()
        for episode in episodes:
            episode.action(5)
        episodes[0].step([0, 1], 1)
        episodes[1].step([0, 1], 2)
        assert rewards() == []
        with pytest.raises(TimeoutError):
            episodes[0].action(0)
        assert rewards() == [1, 2]
        episodes[0].action(5)
        episodes[0].step([0, 2], 3)
        episodes[2].step([0, 1], 4, terminated=True)
        assert rewards() == [1, 2, 3, 4]
        episodes[1].action(5)
        episodes[1].step([0, 2], 5)
    assert rewards() == [1, 2, 3, 4, 5]


def test_a_buffered_client_does_not_keep_a_slow_simulators_step(store, url, name):
    table = Table(store, name)
    with table.client(url, buffered=True) as client:
        episode = client.start([0, 0])
        client._link.check_sends()
        table.turn()
        episode.action(5)
        time.sleep(0.01)
        episode.step([0, 1], 1)
        client._link.check_sends()
        table.turn()
        assert len(table.arrivals) == 1


def test_threads_share_a_client(store, url, name):
    table = Table(store, name)

    def play(number):
        episode = client.start([number, 0])
        for t in range(1, 11):
            episode.action(30)
            episode.step([number, t % 9], number, t == 10)

    with table.client(url) as client, ThreadPoolExecutor(4) as pool:
        plays, deadline = [pool.submit(play, number) for number in range(4)], time.monotonic() + 60
        while len(table.arrivals) < 40 and time.monotonic() < deadline:
            table.turn(1)
        table.turn(1)
        for each in plays:
            each.result()
    assert sorted(arrival.score.score for arrival in table.arrivals if arrival.score) == [0, 10, 20, 30]
