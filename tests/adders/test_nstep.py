from dataclasses import replace

import numpy as np
import pytest

from apex.adders.adder import initial_priorities
from apex.adders.nstep import NStepAdder, transition_fields
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import PolicyOutput
from apex.replay.blocks import Layout
from tests.support.episodes import Ending, Script, read_back, read_blocks, time_step, value


def unpack(spaces, blocks):
    """Through the stored format, to one dict per transition."""
    columns = read_back(Layout(transition_fields(spaces)), blocks)
    columns["priority"] = initial_priorities(blocks, value)
    transitions = [{name: column[i].tolist() for name, column in columns.items()} for i in range(sum(map(len, blocks)))]
    return sorted(transitions, key=lambda transition: transition["obs"])


def direct_sums(script, n, gamma):
    for episode in script.episodes:
        steps = episode["steps"]
        for t, (action, _, action_value) in enumerate(steps):
            end = min(t + n, len(steps))
            total = sum(gamma ** (k - t) * steps[k][1] for k in range(t, end))
            discount = 0 if episode["terminal"] and end == len(steps) else gamma ** (end - t)
            following = script.observation(episode, end)
            yield {
                "obs": script.observation(episode, t).tolist(),
                "action": action,
                "n_step_return": pytest.approx(total, rel=1e-6),
                "discount": pytest.approx(discount, rel=1e-6),
                "next_obs": following.tolist(),
                "priority": pytest.approx(abs(total + discount * float(value(following[None])[0]) - action_value)),
            }


def run(script, steps, *, n, gamma, block_items, close_every=0):
    adder = NStepAdder(script.spaces, n=n, gamma=gamma, block_items=block_items)
    blocks = []
    for step in range(1, steps + 1):
        blocks += adder.add(*script.step())
        if close_every and step % close_every == 0:
            blocks += adder.close_blocks()
    blocks += adder.finish()
    assert all(1 <= size <= block_items for items in blocks for size in items.sizes)
    return unpack(script.spaces, blocks)


@pytest.mark.parametrize("seed", range(24))
def test_transitions_equal_a_direct_sum(seed):
    rng = np.random.default_rng(seed)
    n, gamma = int(rng.integers(1, 8)), rng.choice([0.0, 0.5, 0.99, 1.0])
    script = Script(seed, envs=int(rng.integers(1, 7)), depth=rng.choice([0, 1, 4]), in_lockstep=seed % 2)
    script.spaces = replace(script.spaces, is_native=seed % 3 == 0)
    got = run(script, 90, n=n, gamma=gamma, block_items=int(rng.integers(1, 10)), close_every=rng.choice([0, 5]))
    assert got == sorted(direct_sums(script, n, gamma), key=lambda transition: transition["obs"])


def test_closing_blocks_early_changes_no_transition():
    results = [
        run(Script(0, envs=2, depth=4), 50, n=3, gamma=0.9, block_items=8, close_every=every) for every in (1, 4, 50)
    ]
    assert results[0] == results[1] == results[2]


def test_a_window_stops_at_a_truncation_and_keeps_the_final_observation():
    spaces = EnvironmentSpec((2,), "float32", 2)
    adder = NStepAdder(spaces, n=3, gamma=0.5, block_items=8)
    decision = PolicyOutput(np.array([0]), np.zeros(1), np.zeros(1))
    first, second, final, reset = (np.array([[x, 0]], np.float32) for x in (0, 1, 2, 100))
    steps = time_step(second, np.array([9.0])), time_step(reset, np.array([9.0]), {0: Ending(final[0], terminal=False)})
    for step in steps:
        step.shape_rewards(np.sign)
    assert adder.add(first, decision, steps[0]) == []
    blocks = adder.add(second, decision, steps[1])
    got = [(t["n_step_return"], t["discount"], t["next_obs"][0]) for t in unpack(spaces, blocks)]
    assert got == [(1.5, 0.25, 2), (1, 0.5, 2)]
    assert adder.finish() == []


def test_an_endless_episode_leaves_only_a_block_and_a_window_in_the_adder():
    adder = NStepAdder(EnvironmentSpec((2,), "float32", 2), n=3, gamma=0.9, block_items=8)
    decision = PolicyOutput(np.array([0]), np.zeros(1), np.zeros(1))
    observations = np.zeros((1, 2), np.float32)
    for _ in range(1000):
        adder.add(observations, decision, time_step(observations, np.ones(1)))
    assert sum(len(items) for items in adder.finish()) < 8 + 3


def test_interventions_are_packed_by_their_blocks_with_their_own_frames():
    script = Script(3, envs=6, depth=4)
    layout = Layout(transition_fields(script.spaces))
    adder = NStepAdder(script.spaces, n=2, gamma=0.9, block_items=3)
    batches = []
    for _ in range(40):
        observations, output, step = script.step()
        step.intervened[:] = step.actions == 1
        batches += adder.add(observations, output, step)
    everything = read_back(layout, batches)
    copies = read_blocks(layout, [block for items in batches for block in items.pack_intervened(layout)])
    for name, column in everything.items():
        np.testing.assert_array_equal(copies[name], column[everything["action"] == 1])
