from functools import partial

import numpy as np
import pytest
import torch

from apex.agents import OptimizerSpec, registry
from apex.agents.exploration import NoisyLinear
from apex.agents.networks.weights import export_weights
from apex.agents.optimizer import Optimizer
from apex.agents.weight_control import WeightControl, shrink_columns
from apex.config import preset_names
from apex.config.agents import NetworkSettings, OptimizerSettings
from apex.config.settings import Settings
from apex.config.sources import read_preset
from apex.core.arrays import decode, encode, with_prefix
from apex.core.spaces import EnvironmentSpec
from apex.run.checkpoints import Checkpoint
from tests.support.agents import LEVERS, VECTORS, make_agent, played_batch, random_batch, update

ATARI = EnvironmentSpec((4, 84, 84), "uint8", 18, stacked=True)
MINATAR = EnvironmentSpec((10, 10, 7), "bool", 6)
BATCH = random_batch(VECTORS, 5)


def distance(first, second):
    return float(np.sqrt(sum(np.square(first[name] - second[name]).sum() for name in first)))


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_builds_takes_updates_and_acts(preset):
    torch.set_num_threads(1)
    settings = Settings.from_values(read_preset(preset))
    vectors = LEVERS if settings.agent.kind in ("dpg", "sac") else VECTORS
    spaces = {"mlp": vectors, "minatar": MINATAR}.get(settings.network.encoder, ATARI)
    agent = registry.make_agent(settings, spaces, torch.device("cpu"))
    trainer = agent.make_trainer(settings.optimizer)
    before = trainer.weights()
    batch, _ = played_batch(agent, settings.item_fields(spaces), decode(encode(before), "weights"), lengths=[2])
    result = update(trainer, batch)
    assert result.priorities.shape == (len(batch["action"]),)
    assert (result.priorities > 0).all()
    assert 0 < distance(before, trainer.weights()) < np.inf


@pytest.mark.parametrize("encoder", ["minatar", "small", "nature", "impala"])
def test_channels_first_and_last_give_the_same_values(encoder):
    images = np.random.default_rng(0).integers(256, size=(2, 3, 40, 44), dtype=np.uint8)
    values = []
    for batch in (images, np.moveaxis(images, 1, -1).copy()):
        agent = make_agent(EnvironmentSpec(batch.shape[1:], "uint8", 5), NetworkSettings(encoder=encoder, width=8))
        values.append(agent.make_greedy_policy(epsilon=0, seed=0).state_values(batch))
    np.testing.assert_allclose(*values, rtol=1e-5)
    assert values[0][0] != values[0][1]


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_a_restored_trainer_goes_on_exactly_as_the_original(name):
    optimizer = OptimizerSettings(name=name, final_learning_rate=0, decay_updates=10)
    agent = make_agent(target_every=4, network=NetworkSettings(width=8, subtract_background=True))
    original, restored = agent.make_trainer(optimizer), agent.make_trainer(optimizer)
    for step in range(6):
        update(original, BATCH, step)
    restored.restore(decode(encode(original.state()), "state"))
    for trainer in (original, restored):
        torch.manual_seed(1)
        rates = [update(trainer, BATCH, step).metrics["learning_rate"] for step in (6, 7, 8)]
        assert rates == pytest.approx([4e-4, 3e-4, 2e-4])
    assert distance(original.state(), restored.state()) == 0


def test_online_and_target_noise_change_and_differ():
    trainer, noises = make_agent().make_trainer(OptimizerSettings()), []
    for step in range(2):
        update(trainer, BATCH, step)
        noises += [tuple(network.streams[0].bias_noise.tolist()) for network in (trainer.online, trainer.target)]
    assert len(set(noises)) == 4


@pytest.mark.parametrize("rate", [1.0, 0.25])
def test_the_target_moves_only_when_due_and_by_its_rate(rate):
    trainer = make_agent(target_every=2, target_rate=rate).make_trainer(OptimizerSettings())
    first = export_weights(trainer.target)
    update(trainer, BATCH, 0)
    assert distance(first, export_weights(trainer.target)) == 0
    update(trainer, BATCH, 1)
    moved = distance(first, export_weights(trainer.target))
    assert moved == pytest.approx(rate * distance(first, trainer.weights()), rel=1e-3)


@pytest.mark.parametrize(("double", "error"), [(True, 1 + 0.5 * 2 - 1), (False, 1 + 0.5 * 6 - 1)])
@pytest.mark.parametrize("priority", ["td", "loss"])
def test_a_priority_is_the_td_error_or_the_loss_of_the_double_or_plain_target(double, error, priority):
    agent = make_agent(head="scalar", noisy=False, dueling=False, double=double, priority=priority)
    trainer = agent.make_trainer(OptimizerSettings())
    for network, values in ((trainer.online, [1.0, 3.0]), (trainer.target, [6.0, 2.0])):
        network.streams[0].load_state_dict({"weight": torch.zeros(2, 32), "bias": torch.tensor(values)})
    batch = BATCH | {"action": np.zeros(5, int), "n_step_return": np.ones(5, "f4"), "discount": np.full(5, 0.5, "f4")}
    assert update(trainer, batch).priorities == pytest.approx([error if priority == "td" else error**2 / 2] * 5)


def test_each_column_shrinks_by_the_same_size_and_stops_at_0():
    weights = torch.tensor([[1, 0.1, 0], [-7, 0.1, 0]])
    shrink_columns(weights, by=1)
    torch.testing.assert_close(weights, torch.tensor([[0.8, 0, 0], [-5.6, 0, 0]]))


@pytest.mark.parametrize(("spaces", "layers", "kind"), [(VECTORS, 1, {}), (LEVERS, 0, {"sac": {}})], ids=["dqn", "sac"])
def test_inputs_of_pure_noise_fade_out_of_the_first_layer_and_one_that_matters_stays(spaces, layers, kind):
    def noise_to_signal(input_decay):
        agent = make_agent(spaces, NetworkSettings(width=32, layers=layers), head="scalar", **kind)
        trainer = agent.make_trainer(OptimizerSettings(learning_rate=0.01, input_decay=input_decay))
        for step in range(160):
            batch = random_batch(spaces, 32, step)
            batch["n_step_return"] += 3 * batch["obs"][:, 0]
            update(trainer, batch | {"discount": np.zeros(32, "f4")}, step)
        weights = export_weights(trainer.online)["critics.1.0.0.weight" if kind else "encoder.body.0.0.weight"]
        sizes = np.linalg.norm(weights, axis=0)
        return sizes[1:3].mean() / sizes[0]

    assert noise_to_signal(0.2) < noise_to_signal(0) / 2


def test_weight_decay_is_that_of_adamw_and_spares_the_noise_and_frozen_layers():
    network = torch.nn.Sequential(NoisyLinear(2, 3), torch.nn.Linear(3, 1).requires_grad_(False))
    before = export_weights(network)
    WeightControl(network, [], OptimizerSettings(weight_decay=0.1)).apply(16, learning_rate=0.01)
    for name, weights in export_weights(network).items():
        factor = (1 - 0.1 * 0.01) ** 16 if name in ("0.weight", "0.bias") else 1
        np.testing.assert_allclose(weights, factor * before[name], rtol=2e-4)


def test_the_average_lags_by_its_horizon_which_is_at_most_a_tenth_of_the_run():
    network = torch.nn.Linear(1, 1, bias=False)
    control = WeightControl(network, [], OptimizerSettings(average_over=500))
    lags = {}
    for updates in range(16, 20_001, 16):
        network.weight.data.fill_(updates)
        control.apply(updates, learning_rate=0)
        lags[updates] = [updates - each.item() for each in control.average().values()]
    assert lags[144] == [] and lags[160] == [0]
    assert 150 < lags[2000][0] < 200
    assert lags[20_000] == [pytest.approx(500 - 16, abs=1)]


def test_a_layer_with_two_names_is_averaged_under_both():
    network = torch.nn.Sequential(*[torch.nn.Linear(1, 1)] * 2)
    control = WeightControl(network, [], OptimizerSettings(average_over=500))
    control.apply(160, learning_rate=0)
    assert control.average().keys() == network.state_dict().keys()


def test_a_checkpoint_delivers_the_average_and_resumes_it_to_the_bit():
    def trainer_of(average_over):
        return make_agent(noisy=False).make_trainer(OptimizerSettings(average_over=average_over))

    def state_after(trainer, steps):
        for step in steps:
            update(trainer, BATCH, step)
        return trainer.state()

    trainer = trainer_of(500)
    saved = state_after(trainer, range(170, 215))
    policy = Checkpoint(None, None, saved).policy
    np.testing.assert_equal(policy, with_prefix(saved, "average."))
    assert distance(policy, trainer.weights()) > 0

    resumed, plain = trainer_of(500), trainer_of(0)
    resumed.restore(saved)
    np.testing.assert_equal(state_after(resumed, range(215, 230)), state_after(trainer, range(215, 230)))
    plain.restore(saved)
    np.testing.assert_equal(Checkpoint(None, None, plain.state()).policy, with_prefix(saved, "online."))


def test_a_first_layer_that_is_frozen_does_not_decay():
    agent = make_agent()
    network = agent.build_network()
    first = network.encoder.requires_grad_(False).body[0][0].weight
    before = first.clone()
    agent.build_network = lambda: network
    update(agent.make_trainer(OptimizerSettings(input_decay=1)), BATCH, step=15)
    assert torch.equal(first, before)


def test_an_item_of_importance_weight_0_teaches_nothing():
    results = []
    for last_return in (0, 100):
        trainer = make_agent().make_trainer(OptimizerSettings())
        batch = BATCH | {"n_step_return": np.array([1, 1, 1, 1, last_return], np.float32)}
        update(trainer, batch, weights=[1, 1, 1, 1, 0])
        results.append(trainer.weights())
    assert distance(*results) == 0


def test_the_gradient_is_clipped_to_its_norm():
    trainer = make_agent().make_trainer(OptimizerSettings(clip_norm=0.01))
    update(trainer, BATCH)
    means = [each.ravel() for name, each in trainer.state().items() if name.endswith(".exp_avg")]
    assert np.linalg.norm(np.concatenate(means)) == pytest.approx(0.1 * 0.01, rel=1e-3)  # Adam keeps a tenth of it.


def test_bfloat16_gives_nearly_the_priorities_of_float32():
    network, batch = NetworkSettings(encoder="minatar", subtract_background=True), random_batch(MINATAR, 8)
    exact, reduced = (
        update(make_agent(MINATAR, network).make_trainer(OptimizerSettings(), precision), batch).priorities
        for precision in (torch.float32, torch.bfloat16)
    )
    assert 0 < np.abs(exact - reduced).max() < 0.02


@pytest.mark.parametrize(
    ("name", "twin"), [("adam", torch.optim.Adam), ("rmsprop", partial(torch.optim.RMSprop, alpha=0.95, centered=True))]
)
def test_the_optimizer_steps_as_torchs_own_class_does(name, twin):
    ours, theirs = (torch.nn.Parameter(torch.arange(3.0)) for _ in range(2))
    optimizer, twin = (
        Optimizer(OptimizerSpec([ours]), OptimizerSettings(name=name, epsilon=0.1), ours.device),
        twin([theirs], lr=1e-3, eps=0.1),
    )
    for step in range(3):
        theirs.grad = torch.tensor([1.0, -2.0, step])
        optimizer.step({0: theirs.grad.clone()}, torch.tensor(optimizer.learning_rate(step)))
        twin.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def stacked(batches):
    return {path: np.stack([batch[path] for batch in batches]) for path in batches[0]}


@pytest.mark.parametrize(
    ("spaces", "settings"),
    [
        (VECTORS, {"target_every": 7}),
        (LEVERS, {"dpg": {}, "target_every": 1, "target_rate": 0.1}),
        (LEVERS, {"sac": {}, "target_every": 1, "target_rate": 0.1}),
    ],
    ids=["dqn", "dpg", "sac"],
)
def test_k_batches_in_one_call_equal_k_single_updates_to_the_bit(spaces, settings):
    """The calls pass over the target's copies, and over what happens every 16 updates."""
    batches = [random_batch(spaces, 5, seed) for seed in range(36)]
    weights = np.random.default_rng(0).random((36, 5), np.float32)
    ids = 10 * np.arange(36 * 5).reshape(36, 5)

    decays = {"input_decay": 0.1, "weight_decay": 0.1}

    def train(most):
        network = NetworkSettings(width=8, normalize_observations=True)
        agent = make_agent(spaces, network, normalize_rewards=True, **settings)
        optimizer = OptimizerSettings(final_learning_rate=0, decay_updates=50, clip_norm=1, **decays)
        trainer = agent.make_trainer(optimizer)
        parts = [slice(step, step + most) for step in range(0, 36, most)]
        results = [trainer.update(stacked(batches[part]), weights[part], part.start, ids[part]) for part in parts]
        priorities = np.concatenate([result.priorities for result in results])
        metrics = [each for result in results for each in result.metrics]
        return priorities, metrics, trainer.state()

    np.testing.assert_equal(train(10), train(1))
