import pickle

import gymnasium
import pytest

from apex.agents.contract import ContractError
from apex.config import preset_names
from apex.core.arrays import DivergedError
from apex.errors import UnreachableError, suggest


@pytest.mark.parametrize("name", ["MySim-v0", "Sim-v5", "Drone-v0", "x" * 30_000], ids=range(4))
def test_a_shared_version_does_not_make_a_name_close(name):
    known = [name for name, spec in gymnasium.registry.items() if str(spec.entry_point).startswith("gymnasium")]
    assert suggest(name, known) == "no valid name is close to it"


def test_of_close_names_the_nearest_is_given():
    assert suggest("cartpole-v2", ["Acrobot-v2", "phys2d/CartPole-v1", "CartPole-v1"]).endswith("is 'CartPole-v1'")


def test_a_few_names_are_listed_if_none_is_close():
    assert all(repr(preset) in suggest("ppo", preset_names()) for preset in preset_names())
    assert suggest("agent.foo", ["agent.atoms", "agent.head"]) == "the valid names are 'agent.atoms' and 'agent.head'"
    assert suggest("mine", ["default"]) == "the only valid name is 'default'"


@pytest.mark.parametrize("error", [DivergedError("the loss"), ContractError("act", "x", "y"), UnreachableError("away")])
def test_an_error_of_a_child_process_arrives_as_it_was_raised(error):
    arrived = pickle.loads(pickle.dumps(error))
    assert (type(arrived), str(arrived)) == (type(error), str(error))
