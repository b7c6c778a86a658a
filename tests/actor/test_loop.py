import numpy as np
import pytest

from apex.actor.loop import InFlight
from apex.core.steps import PolicyOutput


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
