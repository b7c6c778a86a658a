"""What the GPU learner relies on. All but the last tests run without a GPU."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

from apex.agents import OptimizerSpec
from apex.agents.dqn.agent import QAgent
from apex.agents.settings import AgentSettings, NetworkSettings, OptimizerSettings
from apex.agents.training.transfer import DeviceTransfer
from apex.config.settings import Settings
from apex.config.sources import read_preset
from apex.experience.nstep import transition_fields
from apex.experience.sequences import sequence_fields
from apex.experience.spaces import Spaces
from apex.replay.reader import Stacks
from tests.support.agents import LEVERS, VECTORS, make_agent, played_batch, random_batch, update, windows

FRAMES = Spaces((4, 36, 36), "uint8", 3, stacked=True)
PRESETS = ["rainbow-iqn", "rainbow", "apex-dqn", "btr"]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def small_trainer(preset, precision=torch.float32):
    settings = Settings.from_values(read_preset(preset) | {"network.hidden": 8, "network.impala_scale": 1})
    agent = make_agent(FRAMES, settings.network, **settings.sections()["agent"] | {"target_every": 2})
    return agent.make_trainer(settings.optimizer, precision)


def priorities_of_three_updates(trainer, spaces):
    torch.manual_seed(1)
    return np.array([update(trainer, random_batch(spaces, 5, step), step).priorities for step in range(3)])


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_the_update_compiles_as_one_graph_and_matches_eager(preset, caplog):
    eager = priorities_of_three_updates(small_trainer(preset, torch.bfloat16), FRAMES)
    trainer, backend = small_trainer(preset, torch.bfloat16), CompileCounterWithBackend("aot_eager")
    trainer.compile(backend)
    np.testing.assert_allclose(priorities_of_three_updates(trainer, FRAMES), eager, rtol=1e-4)
    assert backend.frame_count == 1
    assert "eagerly" not in caplog.text


@pytest.mark.slow
def test_the_update_of_dpg_compiles_as_one_graph_and_matches_eager():
    agent, backend = make_agent(LEVERS, dpg={"twin_critics": True}), CompileCounterWithBackend("aot_eager")
    eager, trainer = agent.make_trainer(OptimizerSettings()), agent.make_trainer(OptimizerSettings())
    trainer.restore(eager.state())
    trainer.compile(backend)
    np.testing.assert_allclose(*(priorities_of_three_updates(each, LEVERS) for each in (trainer, eager)), rtol=1e-4)
    assert backend.frame_count == 1 and trainer._compiled


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_an_update_never_reads_a_value_back(preset, monkeypatch):
    """A fake tensor has no values, so whatever would wait for a GPU raises."""
    results = []
    monkeypatch.setattr("apex.agents.training.trainer.LateUpdate", lambda tensor, *_: results.append(tensor))
    trainer = small_trainer(preset)
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        for network in (trainer.online, trainer.target):
            for module in network.modules():
                for held in (module._parameters, module._buffers):
                    held.update({name: fake.from_tensor(value) for name, value in held.items() if value is not None})
        trainer._optimizers[""].__init__(OptimizerSpec(trainer.online.parameters()), trainer._optimizers[""]._settings)
        trainer._step = fake.from_tensor(trainer._step)
        batch = {name: fake.from_tensor(torch.from_numpy(column)) for name, column in random_batch(FRAMES, 5).items()}
        trainer.update(batch, torch.ones(5), step=1)
        with pytest.raises(RuntimeError):
            bool(results[0][0] > 0)
    assert results[0].shape == (5 + 2,)


@pytest.mark.slow
def test_if_compiling_fails_it_warns_and_runs_eagerly(caplog):
    def broken(graph, inputs):
        raise OSError("no compiler")

    eager = priorities_of_three_updates(make_agent().make_trainer(OptimizerSettings()), VECTORS)
    trainer = make_agent().make_trainer(OptimizerSettings())
    caplog.set_level("INFO", "apex")
    trainer.compile(broken)
    np.testing.assert_array_equal(priorities_of_three_updates(trainer, VECTORS), eager)
    assert caplog.text.count("compiling the update") == caplog.text.count("runs eagerly") == 1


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
def test_a_compiled_update_on_the_gpu_matches_the_cpu_and_never_waits(caplog):
    priorities, device = [], torch.device("cuda")
    for place in (torch.device("cpu"), device):
        torch.manual_seed(0)
        trainer = QAgent(VECTORS, None, AgentSettings(noisy=False), NetworkSettings(), place).make_trainer(
            OptimizerSettings()
        )
        if place is device:
            trainer.compile()
        priorities.append(priorities_of_three_updates(trainer, VECTORS))
    np.testing.assert_allclose(*priorities, atol=0.02)
    batch = DeviceTransfer(device).send(random_batch(VECTORS, 5))
    torch.cuda.set_sync_debug_mode("error")
    try:
        late = update(trainer, batch, 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(late.priorities).all()
    assert "eagerly" not in caplog.text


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
