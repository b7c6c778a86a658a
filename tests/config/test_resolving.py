"""`resolve` on made-up spaces, with no environment, folder or server."""

import json
import tomllib
from dataclasses import replace

import pytest

from apex.config.defaults import rules
from apex.config.resolving import EnvInfo, RunSpec, resolve
from apex.config.schema import Tag
from apex.config.settings import Settings, changes_the_score, dotted, tags_of
from apex.config.sources import Overrides, read_file, read_preset, to_toml
from apex.core.spaces import EnvironmentSpec

VECTORS = EnvInfo(EnvironmentSpec((4,), "float32", 2), item_bytes=50)
GRIDS = EnvInfo(EnvironmentSpec((7, 7, 3), "uint8", 2))


def resolved(*assignments, env=VECTORS, stored=None, start_from=None, **options):
    overrides = Overrides.load(assignments=["env.id=NoSuchEnv-v0", *assignments], **options)
    return resolve(overrides, env, stored, start_from=start_from)


def comments(spec):
    """The comment after each value that `apex config` prints, by the option's name."""
    lines = to_toml(spec.settings, sources=spec.sources).splitlines()
    return {line.partition(" = ")[0]: line.partition("  # ")[2] for line in lines if not line.startswith("#")}


@pytest.mark.parametrize(("device", "preset"), [("cpu", "atari-cpu"), ("cuda", "atari-gpu")])
def test_the_preset_follows_what_it_is_told_of_the_machine(device, preset):
    atari = EnvInfo(EnvironmentSpec((4, 84, 84), "uint8", 18, stacked=True), family="atari", device=device)
    assert resolved(env=atari).settings.run.preset == preset


@pytest.mark.parametrize("kind", ["dqn", "r2d2"])
def test_a_spec_comes_through_json_whole(kind):
    spec = resolved(f"agent.kind={kind}", "env.kwargs.a.b=[1, 2]", "run.steps=none", imports=["mine.py"])
    received = RunSpec.from_dict(json.loads(json.dumps(spec.to_dict())))
    assert received == spec
    assert (received.item_bytes, received.imports, received.sources) == (50, ("mine.py",), spec.sources)


def test_each_value_is_printed_with_its_source(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text("[run]\nseed = 1\nupdates = 1\nsteps = 1\n[env.kwargs]\na = 1\n")
    spec = resolved("run.updates=2", "run.steps=2", "env.kwargs.b=2", env=GRIDS, config=file, flags={"run.steps": 3})
    expected = {
        "keep": "default",
        "n_step": "preset control",
        "preset": "rule: the observation is a grid",
        "gamma": "rule: the observation is a grid",
        "seed": f"file {file}",
        "updates": "--set",
        "kwargs": f"file {file}, --set",
        "steps": "option",
    }
    assert expected.items() <= comments(spec).items()


def test_stored_and_inherited_values_say_so():
    stored = resolved("network.width=7", "agent.gamma=0.5").settings
    resumed = comments(resolved("run.steps=9", stored=stored))
    assert (resumed["width"], resumed["gamma"], resumed["steps"]) == ("stored run", "stored run", "--set")

    started = resolved("run.start_from=other", start_from=stored)
    assert (started.settings.network.width, started.settings.agent.gamma) == (7, 0.99)
    assert comments(started)["width"] == "--start-from"


def test_an_encoder_that_gives_way_says_so():
    spec = resolved("run.preset=minatar")
    assert (spec.settings.network.encoder, comments(spec)["encoder"]) == ("mlp", "minatar cannot take the observation")


def test_what_is_printed_with_its_sources_reads_back(tmp_path):
    file = tmp_path / "two\nlines.toml"
    file.write_text("[run]\nseed = 1\n")
    spec = resolved("agent.kappa=2", env=GRIDS, config=file)
    printed = to_toml(spec.settings, sources=spec.sources)
    assert tomllib.loads(printed) == tomllib.loads(to_toml(spec.settings))

    (tmp_path / "printed.toml").write_text(printed)
    assert Settings.from_values(read_file(tmp_path / "printed.toml")) == spec.settings


@pytest.mark.parametrize("rule", rules(), ids=lambda rule: rule.reason)
def test_a_rule_names_only_presets_and_settings_that_exist(rule):
    preset = read_preset(rule.preset) if rule.preset else {}
    facts = {"images": "mlp", "hindsight_capacity": 5000, "hindsight_min_size": 10}
    assert Settings.from_values(preset | rule.values(facts)).values().keys() >= dotted(rule.set).keys()


def test_a_stored_setting_that_the_agent_does_not_read_gets_todays_default():
    sections = resolved("agent.kind=r2d2").settings.sections()
    sections["agent"] |= {"imitation_margin": 9.0, "kappa": 9.0}
    agent = Settings.from_sections(sections).agent
    assert (agent.imitation_margin, agent.kappa) == (0.25, 9.0)


def test_tags_come_from_the_fields():
    assert tags_of("run.steps") == Tag.OPERATING
    assert tags_of("run.seed") == tags_of("no.such") == Tag.NONE
    assert Tag.SECRET in tags_of("env.kwargs.key")
    assert resolved("agent.kind=r2d2").settings.tagged(Tag.SIZE) == ["network.hidden", "r2d2.size"]
    assert Settings.from_values({"agent.kind": "sac"}).tagged(Tag.SIZE) == ["sac.policy_layers", "sac.critic_layers"]


def test_only_what_a_policy_would_notice_changes_the_score():
    before = resolved().settings
    assert changes_the_score(before, replace(before, env=replace(before.env, max_episode_steps=5)))
    assert not changes_the_score(before, replace(before, env=replace(before.env, workers=5)))
