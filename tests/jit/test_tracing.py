"""A trace must stand in for the function, or say why it cannot. Nothing here needs a compiler."""

import itertools
import logging
import random
from contextlib import closing

import numpy as np
import pytest
import torch

from apex.config.settings import Settings
from apex.config.sources import read_preset
from apex.core.spaces import EnvironmentSpec
from apex.jit.tracing import trace
from tests.support.agents import LEVERS, VECTORS, make_agent, played_batch, random_batch, update, windows
from tests.support.episodes import time_step
from tests.support.jit import Interpreting

FRAMES = EnvironmentSpec((4, 36, 36), "uint8", 3, stacked=True)


def of_preset(preset):
    settings = Settings.from_values(read_preset(preset) | {"network.hidden": 8, "network.impala_scale": 1})
    agent = make_agent(FRAMES, settings.network, **settings.sections()["agent"] | {"target_every": 2})
    return agent, settings.optimizer


@pytest.fixture(autouse=True)
def frequent_audits(monkeypatch):
    """What is compiled here must also pass an audit."""
    monkeypatch.setattr("apex.jit.function.AUDIT_EVERY", 5)


def assert_same_training(agent, optimizer, batch_of):
    results = []
    for is_recorded in (False, True):
        torch.manual_seed(0)
        trainer = agent.make_trainer(optimizer)
        if is_recorded:
            trainer.compile(Interpreting())
        priorities = [update(trainer, batch_of(step), step).priorities for step in range(7)]
        results.append((priorities, trainer.state()))
    assert trainer.is_compiled
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("preset", ["atari-gpu", "rainbow-iqn", "rainbow", "apex-dqn", "btr"])
def test_the_update_of_a_preset_is_one_graph_that_reads_no_value_back(preset):
    assert_same_training(*of_preset(preset), lambda step: random_batch(FRAMES, 5, step))


def test_so_is_that_of_dpg_with_its_target_refresh_and_a_schedule():
    agent = make_agent(LEVERS, dpg={"twin_critics": True, "smoothing": 0.2}, target_every=1, target_rate=0.3)
    optimizer = Settings.from_values({"optimizer.final_learning_rate": 0, "optimizer.decay_updates": 5}).optimizer
    assert_same_training(agent, optimizer, lambda step: random_batch(LEVERS, 5, step))


@pytest.mark.parametrize("core", ["lstm", "gru"])
def test_so_is_that_of_r2d2(core):
    from apex.adders.sequences import sequence_fields

    agent, optimizer = make_agent(r2d2={"core": core}), Settings.from_values({}).optimizer
    batch, _ = played_batch(agent, sequence_fields(VECTORS, windows(agent)), agent.make_trainer(optimizer).weights())
    assert_same_training(agent, optimizer, lambda step: batch)


@pytest.mark.parametrize("kind", [{}, {"dpg": {}}, {"sac": {}}, {"r2d2": {}}], ids=str)
def test_a_recorded_policy_redraws_its_noise_and_takes_new_weights(kind):

    agent, decisions = make_agent(LEVERS if "dpg" in kind or "sac" in kind else VECTORS, **kind), []
    weights = [agent.make_trainer(Settings.from_values({}).optimizer).weights() for _ in range(2)]
    for is_recorded in (False, True):
        torch.manual_seed(0)
        policy = agent.make_exploring_policy(positions=np.zeros(4), noise_every=1, seed=0)
        if is_recorded:
            policy.compile(Interpreting())
        decisions.append([])
        for step in range(10):
            policy.load(weights[step // 7])
            decision = policy.act(seen := random_batch(VECTORS, 4, step)["obs"])
            policy.observe(time_step(seen, np.ones(4), actions=decision.actions))
            decisions[-1].append(decision)
    assert policy._step.is_compiled
    torch.testing.assert_close(*decisions, rtol=1e-4, atol=1e-5)


class Owner:
    def __init__(self):
        self.calls, self.mean, self.rng = 0, torch.zeros(3), np.random.default_rng(0)
        self.head, self.generator, self.notes = self.mean[:1], torch.Generator(), {"a": [0]}

    def counts(self, x):
        self.calls += 1
        return x * (self.calls > 100)

    def rebinds(self, x):
        self.mean = 0.5 * (self.mean + x)
        return x + 1


OUTSIDE, KEPT = iter(range(1000)), []


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: x * x.sum().item(), "reads a tensor's value"),
        (lambda _, x: x + 1 if x.sum() > 0 else x - 1, "reads a tensor's value"),
        (lambda _, x: x * (x.tolist()[0] > -5), "with tolist"),
        (lambda _, x: x * bool(np.asarray(x)[0] > -5), "with __array__"),
        (lambda _, x: x[x > 0].sum(), "depends on the data"),
        (lambda _, x: x * (random.random() < 2), "Python's global generator"),
        (lambda _, x: x * (np.random.rand() < 2), "NumPy's global generator"),
        (lambda self, x: x * (self.rng.random() < 2), "changes Owner.rng"),
        (lambda self, x: x + 0 * torch.rand(3, generator=self.generator), "torch.Generator"),
        (Owner.counts, "changes Owner.calls"),
        (Owner.rebinds, "changes Owner.mean"),
        (lambda self, x: setattr(self.mean, "data", self.mean + x) or x + 1, "changes Owner.mean"),
        (lambda self, x: setattr(self, "head", x) or x + 1, "changes Owner.head"),
        (lambda self, x: self.notes["a"].insert(0, self.notes["a"].pop() + 1) or x + 1, "changes Owner.notes"),
        (lambda _, x: KEPT.append(x + 1) or x + 2, "keeps a new tensor"),
        (torch.inference_mode()(lambda _, x: x + 1 if x.max() > 0 else x), "reads a tensor's value"),
        (lambda self, x: x + self.mean + self.head, "share their memory"),
        (lambda _, x: x + next(OUTSIDE), "same operators with the same numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_graph_would_get_wrong_runs_eagerly_and_says_why(function, reason, caplog):
    caplog.set_level(logging.INFO, "apex")
    owner, calls = Owner(), torch.zeros(())
    with closing(Interpreting()) as compiler:
        run = compiler.jit(lambda x: [function(owner, x), calls.add_(1)][:1], [owner])
        for _ in range(6):
            run(torch.ones(3))
    assert calls == 6 and not run.is_compiled
    assert caplog.text.count("it is not compiled") == 1 and reason in caplog.text


CALLS, COUNTER, WEIGHT = 0, itertools.count(), {"now": 1}


def warmed_up_by_a_global(x):
    global CALLS
    CALLS += 1
    return x * (CALLS > 1000)


def warmed_up_by_a_closure():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * (calls > 1000)

    return function


class WarmedUpByItsClass:
    calls = 0

    def __call__(self, x):
        type(self).calls += 1
        return x * (self.calls > 1000)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (warmed_up_by_a_global, "CALLS"),
        (lambda x: x * (next(COUNTER) > 1000), "COUNTER"),
        (warmed_up_by_a_closure(), "calls"),
        (WarmedUpByItsClass(), "WarmedUpByItsClass.calls"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_so_does_a_counter_that_matters_only_later_wherever_it_is_kept(function, name, caplog):
    caplog.set_level(logging.INFO, "apex")
    run = Interpreting().jit(lambda x: [function(x)], [function])
    outputs = [run(torch.ones(1))[0].item() for _ in range(1010)]
    assert outputs[-1] == 1 and f" {name}, w" in caplog.text


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_change_from_outside_is_noticed_at_the_next_audit(kind, monkeypatch):
    monkeypatch.setitem(WEIGHT, "now", kind(1.0))
    run = Interpreting().jit(lambda x: [x * WEIGHT["now"]], [])
    assert [run(torch.ones(1))[0].item() for _ in range(9)] == [1] * 9 and run.is_compiled
    WEIGHT["now"] = kind(2.0)
    assert [run(torch.ones(1))[0].item() for _ in range(2)] == [2, 2] and not run.is_compiled


def test_constants_distributions_inner_functions_and_other_shapes_are_no_obstacle():
    def function(x):
        mean = sum(x * share for share in (0.25, 0.75))
        normal = torch.distributions.Normal(mean, torch.tensor([1.0, 2.0, 3.0]))
        return [normal.log_prob(torch.from_numpy(np.ones(3, np.float32)))]

    run = Interpreting().jit(function, [])
    for x in (*torch.rand(5, 2, 3), torch.rand(3, 2).T, torch.rand(7, 3)):
        torch.testing.assert_close(run(x), function(x))
    assert run.is_compiled and torch.distributions.Distribution._validate_args


def test_a_trace_tells_numbers_apart_but_not_the_values_of_its_state():
    def graph(factor, weight):
        return repr(trace(lambda x: [factor * x * weight], [torch.rand(2)])[1].graph)

    assert graph(2, torch.ones(2)) == graph(2, torch.zeros(2)) != graph(3, torch.ones(2))
