"""Every agent acts and learns on the simulated device as on the CPU.

The learner is put on `cuda:1` while `cuda:0` is the current device, so whatever forgets to name its device fails.
"""

from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from apex.agents.registry import make_agent
from apex.config import preset_names
from apex.config.sources import Overrides
from apex.jit import Compiler
from apex.launch.planning import plan
from apex.learner.build import build_trainer
from apex.learner.dataset import DeviceTransfer
from tests.support.agents import played_batch, update
from tests.support.simulated_cuda.streams import watching

CPU, DEVICE = torch.device("cpu"), torch.device("cuda:1")
OWN_AGENT = Path(__file__).parents[2] / "examples/own_agent.py"

PONG, CARTPOLE, PENDULUM = "env.id=ALE/Pong-v5", "env.id=CartPole-v1", "env.id=Pendulum-v1"
SHORT_SEQUENCES = ["r2d2.length=4", "r2d2.period=2", "r2d2.burn_in=2"]
NARROW = ["network.hidden=16"]
CASES = {
    "control": [CARTPOLE],
    "minatar": ["env.id=MinAtar/Breakout-v1"],
    "atari-cpu": [PONG],
    "atari-gpu": [PONG],
    "apex-dqn": [PONG, *NARROW],
    "rainbow": [PONG, *NARROW],
    "rainbow-iqn": [PONG, *NARROW],
    "btr": [PONG, *NARROW, "network.impala_scale=1"],
    "r2d2": [PONG, *NARROW, *SHORT_SEQUENCES, "r2d2.size=16"],
    "r2d2-small": [CARTPOLE, *SHORT_SEQUENCES],
    "r2d2-small with a GRU": [CARTPOLE, *SHORT_SEQUENCES, "r2d2.core=gru"],
    "sac": [PENDULUM],
    "dpg": [PENDULUM],
    "apex-dpg": [PENDULUM],
    "control with a user's agent": [CARTPOLE, "agent.kind=ensemble"],
}
"""Each name begins with that of a preset."""

BATCH_SIZE = 2
CALLS_TO_CAPTURE = 5
"""A warm-up, two recordings, a call on the graph's own arguments, and then the capture with its first replay."""


@cache
def spec_of(case):
    assignments = [f"run.preset={case.split()[0]}", *CASES[case], f"learner.batch_size={BATCH_SIZE}"]
    assignments += ["learner.threads=1", "learner.precision=float32"]
    return plan(Overrides.load(assignments=assignments, imports=[str(OWN_AGENT)] if "user" in case else []))


def trainer_on(device, spec, serial=False, **learner):
    settings = replace(spec.settings, learner=replace(spec.settings.learner, device=str(device), **learner))
    trainer = build_trainer(settings, spec.spaces, seed=0, repeatable=serial)
    return trainer, DeviceTransfer(trainer.device)


def play(device, spec, weights):
    """The items of a few episodes, and the priorities that the actor gives them."""
    torch.manual_seed(0)
    agent = make_agent(spec.settings, spec.spaces, device)
    return played_batch(agent, spec.settings.item_fields(spec.spaces), weights, lengths=(7, 1, 4))


def batches_of(items, count):
    draws = np.random.default_rng(0).integers(len(items["action"]), size=(count, BATCH_SIZE))
    return [{name: column[rows] for name, column in items.items()} for rows in draws]


def train(trainer, batches):
    torch.manual_seed(1)
    results = [update(trainer, batch, step) for step, batch in enumerate(batches)]
    return [(each.priorities, each.metrics) for each in results], trainer.state()


def launches_of_a_call(columns, updates):
    """The steps, rates and weights are one upload. An update copies in its row of each, and fetches its results."""
    return 1 + updates * (3 + columns + 1)


def test_every_preset_has_a_case():
    assert set(preset_names()) <= set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_an_agent_acts_and_learns_as_on_the_cpu_by_replays_that_never_wait(case, caplog):
    spec = spec_of(case)
    reference, _ = trainer_on(CPU, spec)
    trainer, transfer = trainer_on(DEVICE, spec)
    trainer.restore(reference.state())

    items, first_priorities = play(CPU, spec, reference.weights())
    torch.testing.assert_close(play(DEVICE, spec, trainer.weights()), (items, first_priorities), rtol=1e-4, atol=1e-5)

    graphs = max(optimizer.every for optimizer in trainer._optimizers.values())  # DPG's policy steps less often.
    batches = batches_of(items, steps := graphs * (CALLS_TO_CAPTURE + 2))
    sent = [transfer.send(batch) for batch in batches]
    with closing(Compiler("the update", DEVICE)) as compiler:
        trainer.compile(compiler)
        with watching() as start:
            found = train(trainer, sent)
        torch.testing.assert_close(found, train(reference, batches), rtol=1e-4, atol=1e-5)
        assert (start.captures, start.replays) == (graphs, 3 * graphs), caplog.text
        assert trainer.is_replayed and "the update is replayed as a CUDA graph" in caplog.text

        with watching() as steady:
            update(trainer, sent[0], steps)
        assert (steady.replays, steady.waits) == (1, {})
        assert steady.launches <= launches_of_a_call(len(sent[0]), updates=1)

        with watching() as rare:  # The first updates the statistics, and the second refreshes the target.
            update(trainer, sent[0], 16 * spec.settings.agent.target_every)
            update(trainer, sent[0], 16 * spec.settings.agent.target_every - 1)
        assert (rare.replays, rare.waits) == (2, {})


def test_k_updates_are_k_replays_with_their_own_results_and_one_wait():
    spec = spec_of("control")
    reference, _ = trainer_on(CPU, spec)
    trainer, transfer = trainer_on(DEVICE, spec)
    trainer.restore(reference.state())
    batches = batches_of(play(CPU, spec, reference.weights())[0], CALLS_TO_CAPTURE + 3)
    wanted = [priorities for priorities, _ in train(reference, batches)[0][-3:]]
    last_three = transfer.send({name: np.stack([batch[name] for batch in batches[-3:]]) for name in batches[0]})
    with closing(Compiler("the update", DEVICE)) as compiler:
        trainer.compile(compiler)
        train(trainer, [transfer.send(batch) for batch in batches[:-3]])
        with watching() as activity:
            found = trainer.update(last_three, np.ones((3, BATCH_SIZE), np.float32), CALLS_TO_CAPTURE).priorities
    assert (activity.replays, sum(activity.waits.values())) == (3, 1)
    assert activity.launches == launches_of_a_call(len(last_three), updates=3)
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", ["atari-gpu", "r2d2-small", "sac"])
def test_acting_waits_only_to_send_its_input_and_to_fetch_its_output(case):
    spec = spec_of(case)
    agent = make_agent(spec.settings, spec.spaces, DEVICE)
    policy = agent.make_exploring_policy(positions=np.zeros(3), noise_every=1, seed=0)
    policy.load(trainer_on(CPU, spec)[0].weights())
    with watching() as activity:
        policy.act(np.zeros_like(spec.spaces.empty(3)))
    sent, fetched = {"atari-gpu": (1, 1), "r2d2-small": (4, 2), "sac": (2, 1)}[case]
    assert activity.waits == {"copy to the device": sent, "copy to the host": fetched}


def test_bfloat16_is_chosen_by_the_learners_own_device_and_is_captured_too():
    spec = spec_of("atari-gpu")
    assert trainer_on("cuda:0", spec, precision="auto")[0].online.encoder.precision == torch.float32
    trainer, transfer = trainer_on(DEVICE, spec, precision="auto")
    assert trainer.online.encoder.precision == torch.bfloat16

    reference, _ = trainer_on(CPU, spec, precision="bfloat16")
    trainer.restore(reference.state())
    batches = batches_of(play(CPU, spec, reference.weights())[0], CALLS_TO_CAPTURE + 1)
    with closing(Compiler("the update", DEVICE)) as compiler:
        trainer.compile(compiler)
        found = train(trainer, [transfer.send(batch) for batch in batches])
    assert trainer.is_replayed
    torch.testing.assert_close(found, train(reference, batches), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_serial_learner_runs_no_kernel_that_is_tuned_or_left_to_chance(case):
    spec = spec_of(case)
    trainer, transfer = trainer_on(DEVICE, spec, serial=True)
    (batch,) = batches_of(play(CPU, spec, trainer.weights())[0], 1)
    with watching() as activity:
        update(trainer, transfer.send(batch))
    assert activity.launches and not activity.unrepeatable and not activity.tuned


def test_any_other_learner_takes_the_fastest_kernels():
    spec = spec_of("rainbow")
    trainer, transfer = trainer_on(DEVICE, spec)
    (batch,) = batches_of(play(CPU, spec, trainer.weights())[0], 1)
    with watching() as activity:
        update(trainer, transfer.send(batch))
    assert activity.tuned and "scatter_add" in activity.unrepeatable
