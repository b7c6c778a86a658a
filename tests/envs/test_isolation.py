import random

import numpy as np
import torch

from apex.envs.isolation import Generators, boundary, isolate_global_state


def modes():
    return np.geterr()["divide"], torch.is_grad_enabled()


def test_the_caller_apex_and_a_simulator_each_find_their_own_modes():
    with np.errstate(divide="raise"), torch.no_grad():
        with isolate_global_state():
            assert modes() == ("warn", True)
            with boundary.in_user_code():
                assert modes() == ("raise", False)
                np.seterr(divide="ignore")
            assert modes() == ("warn", True)
            with isolate_global_state(), boundary.in_user_code():  # As when a callback evaluates.
                np.seterr(divide="print")
            with boundary.in_callback():
                assert modes() == ("raise", False)
            with boundary.in_user_code():
                assert modes() == ("ignore", False)
        assert modes() == ("raise", False)


def test_neither_a_callback_nor_another_simulator_disturbs_a_simulators_draws_or_the_callers():
    expected, drawn, first = random.Random(1), [], Generators(seed=1)
    callers_state = random.getstate()
    with isolate_global_state():
        for _ in range(3):
            with boundary.in_user_code(first):
                drawn.append(random.random())
            with boundary.in_callback():
                random.seed(2)
            with boundary.in_user_code(Generators(seed=3)):
                random.random()
    assert drawn == [expected.random() for _ in range(3)]
    assert random.getstate() == callers_state
