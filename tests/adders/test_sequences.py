from dataclasses import replace

import numpy as np
import pytest

from apex.adders.adder import initial_priorities
from apex.adders.sequences import SequenceAdder, SequenceSpec, sequence_fields
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import PolicyOutput
from apex.replay.blocks import Layout
from tests.support.episodes import Script, read_back, time_step, value


def stored(spaces, windows, blocks, priorities):
    """Through the stored format, to one dict per sequence."""
    columns = read_back(Layout(sequence_fields(spaces, windows)), blocks)
    columns["priority"] = priorities
    return [{name: column[index] for name, column in columns.items()} for index in range(len(priorities))]


def check_against_the_episode(sequence, script, windows, gamma):
    """Returns the episode's id, and the first step that is learnt from."""
    frame = sequence["obs"][windows.burn_in].reshape(-1)[-2]
    episode, start = script.episodes[int(frame) // 100 - 1], int(frame) % 100
    steps, prefix = episode["steps"], min(start, windows.burn_in)
    count = min(windows.length, len(steps) - start)
    assert sequence["mask"].tolist() == [t < count for t in range(windows.length)]
    assert sequence["burn_in"] == prefix
    assert sequence["recurrent_state"].tolist() == [100 * episode["id"] + start - prefix, episode["env"]]
    for place, t in enumerate(range(start - windows.burn_in, start + windows.length + windows.n)):
        np.testing.assert_array_equal(sequence["obs"][place], script.observation(episode, np.clip(t, 0, len(steps))))
        if 0 <= t <= len(steps):
            assert sequence["last_action"][place] == (steps[t - 1][0] if t else -1)
            assert sequence["last_reward"][place] == pytest.approx(2 * steps[t - 1][1] if t else 0)
    errors = []
    for place, t in enumerate(range(start, start + count)):
        end = min(t + windows.n, len(steps))
        total = sum(gamma ** (k - t) * 2 * steps[k][1] for k in range(t, end))
        discount = 0 if episode["terminal"] and end == len(steps) else gamma ** (end - t)
        following = script.observation(episode, end)
        found = [sequence[name][place] for name in ("action", "n_step_return", "discount")]
        assert found == pytest.approx([steps[t][0], total, discount], rel=1e-6)
        np.testing.assert_array_equal(sequence["obs"][sequence["next_step"][place]], following)
        errors.append(abs(np.cbrt(total + discount * float(value(following[None])[0])) - np.cbrt(steps[t][2])))
    assert sequence["priority"] == pytest.approx(0.9 * max(errors) + 0.1 * np.mean(errors))
    return episode["id"], start


@pytest.mark.parametrize("seed", range(24))
def test_sequences_equal_slices_of_their_episodes(seed):
    rng = np.random.default_rng(seed)
    length, gamma = int(rng.integers(1, 9)), rng.choice([0.5, 0.99, 1.0])
    sizes = {"burn_in": rng.integers(8), "n": rng.integers(1, 6), "period": rng.integers(1, length + 1)}
    windows = SequenceSpec(length=length, state_size=2, **{name: int(size) for name, size in sizes.items()})
    script = Script(seed, envs=int(rng.integers(1, 7)), depth=rng.choice([0, 1, 4]), in_lockstep=seed % 2)

    script.spaces = replace(script.spaces, is_native=seed % 3 == 0)

    def evaluate(observations, memory):
        assert memory.states.tolist() == observations.reshape(len(observations), -1)[:, -2:].tolist()
        return value(observations)

    adder = SequenceAdder(script.spaces, windows, gamma=gamma, max_share=0.9)
    blocks = []
    for _ in range(90):
        observations, output, step = script.step()
        step.shape_rewards(lambda rewards: 2 * rewards)
        blocks += adder.add(observations, output, step)
    blocks += adder.finish()
    sequences = stored(script.spaces, windows, blocks, initial_priorities(blocks, evaluate, squash=np.cbrt))
    starts = [check_against_the_episode(each, script, windows, gamma) for each in sequences]
    assert sorted(starts) == [
        (episode["id"], start)
        for episode in script.episodes
        for start in range(0, len(episode["steps"]), windows.period)
    ]


def test_an_endless_episode_gives_a_sequence_per_period_and_leaves_only_a_window_in_the_adder():
    windows, zeros = SequenceSpec(burn_in=40, length=80, n=5, period=40, state_size=1), np.zeros((1, 1), np.float32)
    adder = SequenceAdder(EnvironmentSpec((1,), "float32", 2), windows, gamma=0.9, max_share=0.9)
    output = PolicyOutput(np.array([0]), zeros[0], zeros[0], states=zeros, next_states=zeros)
    step = zeros, output, time_step(zeros, np.ones(1))
    assert [t for t in range(1, 1001) if adder.add(*step)] == list(range(85, 1001, 40))
    assert adder._trajectories.lengths[0] <= windows.size
    assert sum(map(len, adder.finish())) == 2
