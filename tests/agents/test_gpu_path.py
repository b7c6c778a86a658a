"""The tests that need a GPU. `apex doctor --prove` checks more."""

import numpy as np
import pytest
import torch

from apex.adders.nstep import transition_fields
from apex.adders.sequences import sequence_fields
from apex.agents.dqn import QAgent
from apex.config.agents import AgentSettings, NetworkSettings, OptimizerSettings
from apex.jit import Compiler
from apex.learner.dataset import DeviceTransfer
from apex.replay.reader import Stacks
from tests.support.agents import LEVERS, VECTORS, make_agent, played_batch, random_batch, update, windows

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def priorities_of_three_updates(trainer, spaces):
    torch.manual_seed(1)
    return np.array([update(trainer, random_batch(spaces, 5, step), step).priorities for step in range(6)])


@needs_cuda
def test_frames_cross_from_pinned_memory_and_are_stacked_on_the_gpu():
    transfer = DeviceTransfer(torch.device("cuda"))
    rows = transfer.allocate(2 * 5 * 3).reshape(2, 5, 3)
    rows.flat[:] = range(30)
    indices = np.array([[0, 1, 2], [2, 3, 4]])
    assert torch.from_numpy(rows).is_pinned()
    stacked = transfer.send({"obs": Stacks(rows, indices)})["obs"]
    assert stacked.is_cuda
    np.testing.assert_array_equal(stacked.cpu(), [rows[0, :3], rows[1, 2:]])


@needs_cuda
def test_a_compiled_update_on_the_gpu_matches_the_cpu_and_never_waits():
    priorities, device = [], torch.device("cuda")
    for place in (torch.device("cpu"), device):
        torch.manual_seed(0)
        trainer = QAgent(VECTORS, None, AgentSettings(noisy=False), NetworkSettings(), place).make_trainer(
            OptimizerSettings()
        )
        if place is device:
            trainer.compile(Compiler("the update", device, wait=lambda: True))
        priorities.append(priorities_of_three_updates(trainer, VECTORS))
    np.testing.assert_allclose(*priorities, atol=0.02)
    batch = DeviceTransfer(device).send(random_batch(VECTORS, 5))
    torch.cuda.set_sync_debug_mode("error")
    try:
        late = update(trainer, batch, 6)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(late.priorities).all()
    assert trainer.is_compiled


@needs_cuda
@pytest.mark.parametrize("kind", [{"dpg": {"twin_critics": True}}, {"r2d2": {}}, {"r2d2": {"core": "gru"}}], ids=str)
def test_dpg_and_r2d2_act_and_learn_on_the_gpu_as_on_the_cpu(kind):
    options = {"head": "scalar", "noisy": False, "epsilon": 1, **kind}
    agent = make_agent(LEVERS if "dpg" in kind else VECTORS, **options)
    fields = transition_fields(agent._spaces) if "dpg" in kind else sequence_fields(agent._spaces, windows(agent))
    start, priorities = agent.make_trainer(OptimizerSettings()).state(), []
    for each in (agent, make_agent(agent._spaces, device="cuda", **options)):
        trainer = each.make_trainer(OptimizerSettings())
        trainer.restore(start)
        batch, first = played_batch(each, fields, trainer.weights())
        priorities.append([first, *(update(trainer, batch, step).priorities for step in range(3))])
    np.testing.assert_allclose(*priorities, atol=0.02)
