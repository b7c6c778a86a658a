import pytest

from apex.config import preset_names
from apex.config.settings import Settings
from apex.config.sources import Overrides, library_versions, parse_duration, read_file, read_preset, to_toml
from apex.errors import FormatError, UsageError
from tests.support.runs import resolved


def planned(*assignments, stored=None, **options):
    return resolved(Overrides.load(assignments=assignments, **options), stored)


def test_flags_beat_set_which_beats_the_file_which_beats_the_preset(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("[run]\npreset = 'rainbow'\nseed = 1\nsteps = 1\n[agent]\nn_step = 1\n")
    settings = planned("run.seed=2", "run.steps=2", config=path, flags={"run.steps": 3})
    assert (settings.run.steps, settings.run.seed, settings.agent.n_step, settings.agent.head) == (3, 2, 1, "c51")


@pytest.mark.parametrize("preset", preset_names())
def test_a_saved_config_reads_back_as_the_same_settings(preset, tmp_path):
    env = "Pendulum-v1" if preset in ("dpg", "apex-dpg", "sac") else "CartPole-v1"
    settings = planned(f"run.preset={preset}", f"env.id={env}", "run.steps=none", "run.time_limit=1h30m")
    (tmp_path / "config.toml").write_text(to_toml(settings, library_versions()))
    assert planned(config=tmp_path / "config.toml") == settings
    assert (settings.run.steps, settings.run.time_limit) == (None, 5400)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("count", ["1000000", "1_000_000", "1e6", '"1000000"'])
def test_a_file_works_as_people_save_it(tmp_path, encoding, count):
    (tmp_path / "mine.toml").write_bytes(f"# größer\r\n[replay]\r\ncapacity = {count}\r\n".encode(encoding))
    capacity = Settings.from_values(read_file(tmp_path / "mine.toml")).replay.capacity
    assert (capacity, type(capacity)) == (1_000_000, int)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("replay.capcity=1", "'replay.capacity'"),
        ("gamma=0.9", "'agent.gamma'"),
        ("agent.batch_size=1", "'learner.batch_size'"),
        ("run.preset=rainbo", "'rainbow'"),
        ("env.id=Cartpol-v1", "'CartPole-v1'"),
        ("env.id=Pong-v5", "'ALE/Pong-v5'"),
        ("agent.head=iqm", "'iqn'"),
        ("agent.gamma", "section.key=value"),
        ("agent.gamma=1.5", "less than or equal to 1"),
        ("agent.gamma=none", "agent.gamma"),
        ("agent.reward_scale=nan", "finite"),
        ("agent.n_step=2.5", "integer"),
        ("agent.n_step=true", "not a switch"),
        ("agent.v_min=11", "below agent.v_max"),
        ("run.time_limit=soon", "not a duration"),
        ("replay.capacity=1000", "might never be reached"),
        ("replay.capacity=1e12", "per shard"),
        ("replay.slack=2", "one batch and one flush"),
        ("learner.batch_size=1e6", "65536"),
        ("learner.device=gpu", "--device auto"),
        ("network.encoder=nature", "network.encoder=mlp"),
        ("env.id=Pendulum-v1 run.preset=control", "Box actions, which the dqn agent cannot take"),
        ("env.id=Pendulum-v1 agent.kind=r2d2", "Box actions, which the r2d2 agent cannot take"),
        ("env.id=Pendulum-v1 agent.head=iqn", "no iqn head"),
        ("env.id=Pendulum-v1 agent.munchausen=true", "does not apply"),
        ("env.id=Pendulum-v1 dpg.critic_layers=[8,0]", "dpg.critic_layers"),
        ("run.preset=dpg", "has Discrete actions"),
        ("agent.kind=dpg", "has Discrete actions"),
        ("r2d2.core=gru", "does not apply to agent.kind = 'dqn'"),
        ("agent.kind=r2d2 r2d2.period=99", "would skip steps"),
        ("env.id=Hopper-v3", "needs a library"),
        ("env.id=no_such_module:Env-v0", "cannot import"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause_or_the_nearest_name(assignment, message):
    with pytest.raises(UsageError) as refusal:
        planned(*assignment.split())
    assert message in str(refusal.value)


def test_a_line_that_is_not_toml_is_shown_with_its_invisible_characters(tmp_path):
    (tmp_path / "pasted.toml").write_text("[run]\nsteps =\u00a05\n", encoding="utf-8")
    with pytest.raises(UsageError, match=r"line 2.*'steps =\\xa05'"):
        read_file(tmp_path / "pasted.toml")


def test_a_config_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "new.toml").write_text("format = 3\n")
    with pytest.raises(FormatError, match="upgrade apex"):
        read_file(tmp_path / "new.toml")


@pytest.mark.parametrize(
    ("env", "preset"),
    [
        ("Acrobot-v1", "control"),
        ("MinAtar/Freeway-v0", "minatar"),
        ("ALE/Pong-v5", "atari-cpu"),
        ("Pendulum-v1", "sac"),
        ("Pendulum-v1 agent.kind=dpg", "dpg"),
        ("Acrobot-v1 agent.kind=r2d2", "r2d2-small"),
        ("ALE/Pong-v5 agent.kind=r2d2", "r2d2"),
    ],
)
def test_the_preset_follows_the_environment(env, preset):
    settings = planned(*f"env.id={env}".split(), "learner.device=cpu")
    assert (settings.run.preset, settings.atari.protocol) == (preset, "saber")
    assert read_preset(preset).items() <= settings.values().items()


@pytest.mark.parametrize(("preset", "encoder"), [("r2d2-small", "minatar"), ("control", "mlp")])
def test_the_encoder_follows_the_observations_unless_the_preset_names_one(preset, encoder):
    assert planned("env.id=MinAtar/Freeway-v0", f"run.preset={preset}").network.encoder == encoder


def test_a_width_without_layers_gets_a_warning(caplog):
    planned("env.id=Pendulum-v1")
    planned("env.id=Pendulum-v1", "network.width=512")
    assert caplog.text.count("network.width does nothing") == 1


def test_the_sections_of_other_agents_are_not_stored():
    assert {"dpg", "r2d2"} & planned().sections().keys() == set()
    assert {"dpg", "r2d2"} & planned("agent.kind=r2d2").sections().keys() == {"r2d2"}


def test_on_resuming_only_operating_settings_change_unasked():
    stored = planned("run.preset=rainbow", "run.seed=7", "agent.gamma=0.9")
    resumed = planned("run.preset=rainbow", "run.steps=5", "checkpoint.every=3", stored=stored)
    assert (resumed.run.steps, resumed.run.seed, resumed.agent.gamma) == (5, 7, 0.9)
    with pytest.raises(UsageError, match=r"run\.seed from 7 to 8.*--allow-change run\.seed"):
        planned("run.seed=8", stored=stored)
    assert planned("run.seed=8", stored=stored, allowed_changes=["run.seed"]).run.seed == 8
    with pytest.raises(UsageError, match=r"no longer fit.*network\.width"):
        planned("network.width=3", stored=stored, allowed_changes=["network.width"])


@pytest.mark.parametrize("change", ["agent.n_step=2", "r2d2.burn_in=1", "r2d2.core=none"])
def test_what_shapes_a_stored_sequence_cannot_change(change):
    with pytest.raises(UsageError, match="no longer fit"):
        planned(change, stored=planned("agent.kind=r2d2"), allowed_changes=[change.partition("=")[0]])


def test_durations():
    assert [parse_duration(text) for text in ("90", "1.5m", "48h", "1d 2h")] == [90, 90, 172_800, 93_600]
