"""`apex.register_agent`, with public names only."""

from dataclasses import dataclass, field, make_dataclass
from typing import Literal
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import apex
from apex.agents import Agent, Choice, Losses, NoisyLinear, OptimizerSpec
from apex.agents.registry import make_agent
from apex.config.agents import AGENTS
from apex.config.settings import Settings
from apex.config.sources import Overrides, to_toml
from apex.errors import UsageError
from apex.launch.planning import plan
from apex.run.folder import RunFolder
from apex.tools.check_env import check
from apex.tools.compare_runs import compare
from apex.tools.export_onnx import export_policy
from tests.support.agents import LEVERS, random_batch, update
from tests.support.toy_envs import Aim

SMALL = {"replay.min_size": 100, "learner.batch_size": 16, "actor.envs": 4, "network.width": 16, "agent.gamma": 0}


@pytest.fixture(autouse=True)
def own_registry():
    with mock.patch.dict(AGENTS):
        yield


@dataclass
class Knobs:
    scale: float = 1.0
    """Multiplies nothing."""
    sizes: tuple[int, ...] = (4, 4)
    mode: Literal["a", "b"] = "a"
    table: dict[str, float] = field(default_factory=dict)

    def __post_init__(self):
        if self.scale < 0:
            raise ValueError("scale cannot be negative")


class Plain(Agent):
    Settings = Knobs

    def build_network(self):
        return nn.Sequential(encoder := self.build_encoder(), NoisyLinear(encoder.features, self.action_space.n))

    def act(self, network, observations, exploration):
        return Choice(self.legal(network(observations), observations).argmax(1))

    def loss(self, online, target, batch, step):
        errors = batch["n_step_return"] - online(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        return Losses(errors**2, errors, {"time": step.float(), "loss": errors.mean(), "empty": errors[:0].mean()})


class Sac(Agent):
    """It has three optimizers, one of which steps at every second update."""

    action_spaces = (Box,)
    unpublished = ("critic.", "temperature.")

    def build_network(self):
        encoder, size = self.build_encoder(), int(np.prod(self.action_space.shape))
        critic = nn.Sequential(nn.Linear(encoder.features + size, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
        temperature = nn.ParameterList([torch.tensor(-3.0)])
        policy = nn.Linear(encoder.features, 2 * size)
        return nn.ModuleDict({"encoder": encoder, "policy": policy, "critic": critic, "temperature": temperature})

    def optimizers(self, network):
        return {
            "policy": OptimizerSpec(network.policy.parameters(), every=2),
            "temperature": OptimizerSpec(network.temperature.parameters(), learning_rate=0.01),
        }

    def act(self, network, observations, exploration):
        units, _ = self.draw(network, network.encoder(observations), noisy=exploration is not None)
        low, high = self.bounds()
        return Choice((low + (units + 1) / 2 * (high - low)).view(-1, *self.action_space.shape))

    def loss(self, online, target, batch, step):
        features, (low, high) = online.encoder(batch["obs"]), self.bounds()
        taken = 2 * (batch["action"].flatten(1) - low) / (high - low).clamp(min=1e-6) - 1
        errors = batch["n_step_return"] - online.critic(torch.cat([features, taken], 1))
        units, log_probs = self.draw(online, features, noisy=True)
        policy = online.temperature[0].exp() * log_probs - online.critic(torch.cat([features, units], 1))
        temperature = -online.temperature[0] * (log_probs.mean() - 3)
        return Losses(errors**2, errors, others={"policy": policy.mean(), "temperature": temperature})

    def bounds(self):
        return (torch.tensor(side).flatten() for side in (self.action_space.low, self.action_space.high))

    def draw(self, network, features, *, noisy):
        mean, log_deviation = network.policy(features).chunk(2, 1)
        noise = torch.randn_like(mean) if noisy else 0
        units = (mean + noise * log_deviation.exp()).tanh()
        return units, (-(noise**2) / 2 - log_deviation - (1.001 - units**2).log()).sum(1)


def resolved(agent, *assignments):
    apex.register_agent("mine", agent)
    return plan(Overrides.load(assignments=["agent.kind=mine", *assignments]))


def trainer_of(agent, spaces):
    apex.register_agent("mine", agent)
    settings = Settings.from_values({"agent.kind": "mine", "network.width": 8})
    torch.manual_seed(0)
    return make_agent(settings, spaces, torch.device("cpu")).make_trainer(settings.optimizer)


def test_own_settings_are_checked_shown_and_read_back(tmp_path):
    settings = resolved(Plain, "mine.scale=2", "mine.sizes=[1, 2]", "mine.table={x = 1}").settings
    assert settings.own == Knobs(2.0, (1, 2), "a", {"x": 1.0})
    (tmp_path / "saved.toml").write_text(text := to_toml(settings))
    assert "[mine]\n# Multiplies nothing.\nscale = 2.0" in text and "munchausen" not in text
    assert plan(Overrides.load(config=tmp_path / "saved.toml")).settings == settings


def test_the_word_none_and_derived_fields_are_read_back(tmp_path):
    @dataclass
    class Words:
        norm: Literal["none", "layer"] = "none"
        label: str = ""
        limit: float | None = 1.0
        derived: int = field(init=False, default=3)

    settings = resolved(broken(Settings=Words), "mine.label=None", "mine.limit=none").settings
    assert settings.own == Words("none", "None", None)
    (tmp_path / "saved.toml").write_text(to_toml(settings))
    assert plan(Overrides.load(config=tmp_path / "saved.toml")).settings == settings
    assert Settings.from_sections(settings.sections()) == settings


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("mine.scael=1", "'mine.scale'"),
        ("mien.scale=1", "'mine.scale'"),
        ("mine.scale=high", "mine.scale = 'high' is not valid"),
        ("mine.scale=-1", "scale cannot be negative"),
        ("mine.mode=c", "'a' or 'b'"),
        ("agent.head=c51", "does not apply to agent.kind = 'mine'"),
        ("dpg.sigma=1", "does not apply"),
        ("env.id=Pendulum-v1", "Box actions, which the mine agent cannot take: .* `action_spaces = "),
        ("agent.kind=mines", "'mine'.*--import"),
        ("agent.kind=replay", "unknown agent.kind"),
    ],
)
def test_a_bad_setting_is_refused(assignment, message):
    with pytest.raises(UsageError, match=message):
        resolved(Plain, assignment)


def test_an_agent_gets_what_it_reads_of_the_preset_for_its_task():
    settings = resolved(Plain, "env.id=MinAtar/Freeway-v0").settings
    assert (settings.run.preset, settings.network.encoder, settings.agent.head) == ("minatar", "minatar", "qr")
    assert resolved(Sac, "env.id=Pendulum-v1").settings.replay.least_ratio == 64


def test_a_users_agent_may_take_a_built_in_name(caplog):
    apex.register_agent("dpg", Sac)
    settings = plan(Overrides.load(assignments=["env.id=Pendulum-v1", "agent.kind=dpg"])).settings
    assert type(make_agent(settings, LEVERS, torch.device("cpu"))) is Sac and "takes the place" in caplog.text


def broken(**methods):
    return type("Broken", (Plain,), methods)


def changed_loss(**fields):
    def loss(self, *arguments):
        found = Plain.loss(self, *arguments)
        return found._replace(**{name: change(found.per_item) for name, change in fields.items()})

    return broken(loss=loss)


def acting(actions, values=lambda rows: None):
    return broken(act=lambda self, network, rows, exploration: Choice(actions(len(rows)), values(len(rows))))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (Knobs, "takes a subclass of apex.agents.Agent"),
        (Agent, "Agent lacks the method build_network"),
        (broken(Settings=dict), r"Broken.Settings must be a dataclass"),
        (broken(action_spaces=Box), r"Broken.action_spaces must be a tuple"),
        (broken(act=Agent.act), "Broken lacks the method act"),
        (broken(build_network=lambda self: None), "Broken.build_network returned None"),
        (broken(build_network=lambda self: nn.ReLU()), "build_network returned a ReLU with nothing to train"),
        (broken(act=lambda *_: torch.zeros(2)), r"Broken.act returned a tensor of shape \(2,\), but .*Choice"),
        (acting(lambda rows: torch.zeros(rows, 1).long()), r"act returned a tensor of shape \(2, 1\) as actions"),
        (acting(np.zeros), "act returned a value of type ndarray as actions"),
        (acting(torch.zeros), "act returned actions of torch.float32"),
        (acting(lambda rows: torch.full([rows], 2)), "act returned the action 2, but must return one from 0 to 1"),
        (
            acting(lambda rows: torch.zeros(rows).long(), lambda rows: torch.zeros(rows) / 0),
            "NaN or infinity in values",
        ),
        (broken(loss=lambda *_: (1, 2)), "Broken.loss returned a value of type tuple"),
        (changed_loss(per_item=torch.mean), r"loss returned a tensor of shape \(\) as per_item, .* shape \(3,\)"),
        (changed_loss(per_item=torch.detach), "loss returned no per_item with a gradient"),
        (changed_loss(priorities=lambda each: each[:, None]), r"shape \(3, 1\) as priorities"),
        (changed_loss(metrics=lambda each: {"q": 1.0}), r"type float as metrics\['q'\]"),
        (changed_loss(metrics=lambda each: {"=cmd": each[0]}), "the name '=cmd'"),
        (broken(optimizers=lambda self, network: [1]), "Broken.optimizers returned a value of type list"),
        (broken(optimizers=lambda *_: {"a": OptimizerSpec(nn.Linear(1, 1).parameters())}), "foreign"),
        (broken(optimizers=lambda _, net: {"a": OptimizerSpec(net[1].parameters())}), r"no others\['a'\] at step 0"),
        (broken(optimizers=lambda _, net: {"a": torch.nn.ReLU()}), "a value of type ReLU for 'a'"),
        (broken(optimizers=lambda _, net: {"a": OptimizerSpec(net.parameters())}), "returned every parameter"),
        (broken(unpublished=["1."]), "Broken.unpublished must be a tuple"),
        (broken(unpublished=("critic.",)), "no name in the network begins so: its parts are 0, 1"),
        (broken(unpublished=("1.bias",)), r"Broken.act uses 1.bias, which actors never get"),
        (
            broken(act=lambda _, __, rows, exploration: Choice(torch.zeros(len(rows)).long(), exploration)),
            "values in only one of its modes",
        ),
        (broken(Settings=make_dataclass("Endless", [("cap", float, np.inf)])), "mine.cap = inf is not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_contract_names_the_method_and_what_it_returned(agent, message):
    with pytest.raises(UsageError, match=message):
        check(resolved(agent, "network.width=8"), seconds=0)


def test_an_action_that_the_mask_forbids_is_refused():
    agent = broken(act=lambda self, network, seen, exploration: Choice(seen["action_mask"].long().argmin(1)))
    with pytest.raises(UsageError, match=r"act returned the action \d, but must return one that the mask allows"):
        check(resolved(agent, "env.id=Gated-v0"), seconds=0.5)


def test_each_loss_trains_only_its_own_parameters_at_its_own_rate_and_rhythm():
    trainer, batch = trainer_of(Sac, LEVERS), random_batch(LEVERS, 5)
    before = trainer.state()
    result = update(trainer, batch, 2, weights=0)  # The main loss has weight 0.
    moved = {name: np.abs(after - before[name]).max() for name, after in trainer.state().items() if "online" in name}
    assert {name.split(".")[1] for name in moved if moved[name]} == {"policy", "temperature"}
    assert (moved["online.policy.bias"], moved["online.temperature.0"]) == pytest.approx((1e-3, 1e-2), rel=1e-3)
    assert {"loss", "loss_policy", "loss_temperature"} <= result.metrics.keys()
    update(trainer, batch, 3)
    state = trainer.state()
    assert [state[f"{name}.0.step"] for name in ("optimizer", "optimizers.policy", "optimizers.temperature")] == [
        2,
        1,
        2,
    ]
    assert {name.partition(".")[0] for name in trainer.weights()} == {"encoder", "policy"}


def test_a_restored_trainer_with_several_optimizers_goes_on_exactly():
    original, restored, batch = trainer_of(Sac, LEVERS), trainer_of(Sac, LEVERS), random_batch(LEVERS, 5)
    for step in range(3):
        update(original, batch, step)
    restored.restore(original.state())
    for trainer in (original, restored):
        torch.manual_seed(1)
        update(trainer, batch, 4)
    np.testing.assert_equal(original.state(), restored.state())


def test_an_agent_without_values_learns_under_masks_and_its_folder_is_plotted_without_its_code(tmp_path):
    apex.register_agent("mine", Plain)
    settings = SMALL | {"agent.kind": "mine", "mine.scale": 3, "replay.samples_per_insert": 2}
    results = apex.train("Gated-v0", steps=2000, settings=settings, serial=True, out=tmp_path / "a")
    assert results.mean_return > 12  # The best legal action earns 13.3 on average, and a random one 10.
    # The last row has no metrics of the agent if only the final evaluation came after the row before.
    assert np.nanmax(results.metrics["agent_time"]) > 100 and "empty" not in results.metrics
    with pytest.raises(UsageError, match=r"--allow-change mine\.scale"):
        apex.train(serial=True, out=results.folder, settings={"mine.scale": 4})
    second = apex.train(
        "Gated-v0", steps=100, settings=SMALL | {"run.start_from": results.folder}, serial=True, out=tmp_path / "b"
    )
    assert RunFolder(second.folder).checkpoints.header().manifest.settings["mine"]["scale"] == 3
    del AGENTS["mine"]
    assert "wrote" in compare([tmp_path], tmp_path / "all.csv", labels=[], x="env_steps", y="return", smooth=1)[-1]
    with pytest.raises(UsageError, match=r"unknown agent\.kind 'mine'.*--import"):
        apex.load_policy(results.folder)


@pytest.mark.full
def test_an_agent_for_a_box_learns_resumes_and_is_exported(tmp_path):
    apex.register_agent("mine", Sac)
    settings = SMALL | {"agent.kind": "mine", "replay.samples_per_insert": 6, "optimizer.learning_rate": 1e-2}
    apex.train("Aim-v0", steps=800, settings=settings, serial=True, out=tmp_path)
    apex.train(steps=1600, serial=True, out=tmp_path)
    export_policy(tmp_path, None, tmp_path / "it.onnx")
    policy, session = apex.load_policy(tmp_path), onnxruntime.InferenceSession(tmp_path / "it.onnx")
    for goal, wanted in enumerate(Aim.goals):
        action = policy.act({"goal": goal, "camera": (camera := np.zeros((4, 4, 1), np.uint8))})
        assert Aim.action_space.contains(action)
        assert np.abs(action - wanted).sum() < np.abs(action - Aim.goals[1 - goal]).sum()
        exported = session.run(["action"], {"goal": np.int64([goal]), "camera": camera[None]})[0]
        np.testing.assert_allclose(exported, [action], atol=1e-5)
