import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from apex.actor.outbox import ActorStatistics, ObtainedReturns
from apex.envs.gym_spaces import describe_actions
from tests.support.episodes import Ending, time_step


def obtained(rewards, *, terminal, gamma=0.5):
    returns = ObtainedReturns(gamma)
    for t, reward in enumerate(rewards, 1):
        endings = {0: Ending(np.zeros(1), terminal)} if t == len(rewards) and terminal is not None else {}
        returns.add(time_step(np.zeros((1, 1)), np.array([reward]), endings))
    return returns.take()


def test_the_obtained_return_is_the_mean_of_what_followed_each_step():
    assert obtained([1, 2, 4], terminal=True) == pytest.approx(np.mean([1 + 1 + 1, 2 + 2, 4]))
    assert obtained([1, 2, 4], terminal=True, gamma=1) == pytest.approx(np.mean([7, 6, 4]))


@pytest.mark.parametrize("terminal", [False, None])
def test_an_episode_that_is_cut_or_goes_on_counts_as_a_value_does(terminal):
    assert obtained([1] * 5, terminal=terminal, gamma=0.9) == pytest.approx(10)


@pytest.mark.parametrize(
    ("space", "actions", "expected"),
    [
        (Discrete(3, start=-1), [0, 0, 0, 2], {"-1": 0.75, "0": 0, "1": 0.25, "top_share": 0.75}),
        (Discrete(1), [0] * 4, {"0": 1}),
        (MultiDiscrete([2, 2]), [[0, 1], [0, 0]] * 2, {"0_0": 1, "0_1": 0, "1_0": 0.5, "1_1": 0.5, "top_share": 0.5}),
        (Box(10, 20, ()), [20, 20, 20, 12], {"mean_0": 18, "std_0": 12**0.5, "top_share": 0.75}),
    ],
)
def test_the_distribution_of_actions(space, actions, expected):
    behaviour = ActorStatistics(describe_actions("it", space), 0.5)
    for _ in range(250):
        behaviour.add(time_step(np.zeros(4), np.ones(4), actions=np.array(actions)))
    expected = {"obtained_return": 2} | {f"action_{name}": value for name, value in expected.items()}
    assert behaviour.summary == pytest.approx(expected, rel=1e-4)
