from dataclasses import replace

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from apex.config.settings import Settings
from apex.demos.loading import export_items, import_into
from apex.errors import FormatError, UsageError
from apex.replay.npz import export_replay
from tests.support.runs import create_run

OBS = np.arange(7.0)[:, None].repeat(4, axis=1).astype(np.float32)
STEPS = {
    "obs": OBS[[0, 1, 2, 4, 5]],
    "action": np.array([0, 1, 0, 1, 1]),
    "reward": np.array([1.0, 2, 4, 8, 16]),
    "next_obs": OBS[[1, 2, 3, 5, 6]],
    "terminated": np.array([0, 0, 1, 0, 0], bool),
    "truncated": np.zeros(5, bool),
}


RETURNS = ["agent.n_step=2", "agent.gamma=0.5", "agent.reward_scale=2"]


@pytest.fixture
def run(store, name):
    return create_run(store, name, *RETURNS, "replay.min_size=3")


def exported(run, path):
    export_items(run.storage, path)
    return dict(np.load(path))


def assert_holds_the_steps(stored):
    assert stored["obs"][:, 0].tolist() == [0, 1, 2, 4, 5]
    assert stored["next_obs"][:, 0].tolist() == [2, 3, 3, 6, 6]
    assert stored["n_step_return"].tolist() == [4, 8, 8, 32, 32]
    assert stored["discount"].tolist() == [0.25, 0, 0, 0.25, 0.5]


def test_steps_become_transitions_and_an_export_comes_back_whole(run, store, name, tmp_path, monkeypatch):
    monkeypatch.setattr("apex.replay.npz._PAGE_BYTES", 100)
    np.savez_compressed(tmp_path / "steps.npz", **STEPS)
    assert import_into(run, str(tmp_path / "steps.npz")) == 5
    run.storage.update_priorities(run.storage.shards[0].state().epoch << 48 | np.arange(5), np.arange(1, 6))
    assert_holds_the_steps(stored := exported(run, tmp_path / "first.npz"))
    assert stored["priority"].tolist() == [1, 2, 3, 4, 5]
    other = create_run(store, f"{name}-other", *RETURNS)
    import_into(other, str(tmp_path / "first.npz"))
    np.testing.assert_equal(exported(other, tmp_path / "second.npz"), stored)


def test_an_import_makes_nobody_wait_and_owes_no_updates(run, tmp_path):
    rate_limiter, empty = Settings.from_sections(run.manifest.settings).rate_limiter(), run.progress()
    np.savez(tmp_path / "steps.npz", **STEPS)
    import_into(run, str(tmp_path / "steps.npz"))
    baseline = rate_limiter.next_baseline(empty, run.progress())
    import_into(run, str(tmp_path / "steps.npz"))
    assert run.progress().replay.size == 10
    assert baseline and rate_limiter.insert_surplus(replace(run.progress(), baseline=baseline)) == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=observations,
            **{f"{name}s": list(STEPS[name][part]) for name in ("action", "reward")},
            terminations=list(STEPS["terminated"][part]),
            truncations=list(~STEPS["terminated"][part] & (STEPS["reward"][part] == 16)),
        )
        for observations, part in ((OBS[:4], slice(3)), (OBS[4:], slice(3, 5)))
    ]
    minari.create_dataset_from_buffers("mine/demo-v0", episodes, env=gymnasium.make("CartPole-v1"))
    assert import_into(run, "mine/demo-v0") == 5
    assert_holds_the_steps(exported(run, tmp_path / "all.npz"))
    with pytest.raises(UsageError, match="neither a file nor a Minari dataset"):
        import_into(run, "mine/other-v0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": np.array([1, 1, 1, 1, np.nan])}, "in step 4, the reward is nan"),
        ({"action": np.array([0, 0, 0, 0, 2])}, "in step 4, the action is 2"),
        ({"next_obs": OBS[:5, :3]}, r"shape \(3,\), not \(4,\)"),
        ({"terminated": np.zeros(5, bool)}, "in step 3, obs is not the next_obs of the step before"),
        ({"action": np.zeros(4)}, "differ in length"),
        ({"action": np.array([None] * 5)}, "array of numbers"),
        ({"truncated": None}, "lacks the array 'truncated'"),
        ({"n_step_return": np.ones(5)}, "this run's items have"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_stored(run, tmp_path, monkeypatch, change, message):
    monkeypatch.setattr("apex.demos.sources._BLOCKS_PER_PAGE", 1)
    np.savez(tmp_path / "bad.npz", **{name: array for name, array in (STEPS | change).items() if array is not None})
    with pytest.raises(UsageError, match=message):
        import_into(run, str(tmp_path / "bad.npz"))
    assert run.progress().replay.inserted == 0


def test_a_cut_or_newer_file_is_refused(run, tmp_path):
    export_replay(run.storage, path := tmp_path / "it.npz")
    path.write_bytes(path.read_bytes().replace(b'{"format": 1}', b'{"format": 2}'))
    with pytest.raises(FormatError, match="upgrade"):
        import_into(run, str(path))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match="cannot be read"):
        import_into(run, str(path))


def test_steps_become_sequences_and_their_export_comes_back_whole(store, name, tmp_path):
    sizes = ["agent.kind=r2d2", "agent.n_step=1", "r2d2.length=2", "r2d2.period=2", "r2d2.burn_in=1"]
    run, other = (create_run(store, each, *sizes) for each in (name, f"{name}-other"))
    np.savez(tmp_path / "steps.npz", **STEPS)
    assert import_into(run, str(tmp_path / "steps.npz")) == 3
    stored = exported(run, tmp_path / "first.npz")
    assert stored["obs"][..., 0].tolist() == [[0, 0, 1, 2], [1, 2, 3, 3], [4, 4, 5, 6]]
    assert stored["n_step_return"].tolist() == [[1, 2], [4, 0], [8, 16]]
    assert stored["mask"].tolist() == [[True, True], [True, False], [True, True]]
    for field, message in [("next_step", "between 2 and 3"), ("mask", "leaves no step")]:
        np.savez(tmp_path / "bad.npz", **stored | {field: np.zeros_like(stored[field])})
        with pytest.raises(UsageError, match=message):
            import_into(other, str(tmp_path / "bad.npz"))
    import_into(other, str(tmp_path / "first.npz"))
    np.testing.assert_equal(exported(other, tmp_path / "second.npz"), stored)


def test_continuous_actions_are_imported_in_their_own_units_and_only_within_the_bounds(store, name, tmp_path, caplog):
    run, actions = create_run(store, name, "env.id=Pendulum-v1"), np.array([[-2], [0.5], [2], [0], [1]])
    steps = STEPS | {"obs": STEPS["obs"][:, :3], "next_obs": STEPS["next_obs"][:, :3]}
    np.savez(tmp_path / "steps.npz", **steps | {"action": actions})
    import_into(run, str(tmp_path / "steps.npz"))
    stored = exported(run, tmp_path / "all.npz")
    assert stored["action"].tolist() == actions.tolist()
    for source, message in [(steps, "outside the environment's bounds"), (stored, "'action' must lie between")]:
        np.savez(tmp_path / "bad.npz", **source | {"action": 1.1 * actions})
        with pytest.raises(UsageError, match=message):
            import_into(run, str(tmp_path / "bad.npz"))
    assert run.progress().replay.inserted == 5
    np.savez(tmp_path / "unclipped.npz", **steps | {"action": 1.1 * actions})
    import_into(run, str(tmp_path / "unclipped.npz"), clip_actions=True)
    assert exported(run, tmp_path / "all.npz")["action"][5:, 0] == pytest.approx([-2, 0.55, 2, 0, 1.1])
    assert "2 actions lay outside" in caplog.text


def test_an_export_replaces_an_earlier_one_but_not_a_recording(run, tmp_path):
    np.savez(recording := tmp_path / "human.npz", **STEPS)
    assert export_replay(run.storage, tmp_path / "all.npz") == 0
    import_into(run, str(recording))
    assert_holds_the_steps(exported(run, tmp_path / "all.npz"))
    with pytest.raises(UsageError, match="is a recording"):
        export_replay(run.storage, recording)
    np.testing.assert_equal(dict(np.load(recording)), STEPS)


def long_export(store, name, path, *assignments, has_settings=True):
    """Two episodes of 20 steps that pay 1 each: the first terminates, and the second is truncated."""
    seen = np.linspace(0, 0.1, 41, dtype=np.float32)[:, None].repeat(4, axis=1)
    steps = {"obs": seen[:-1], "next_obs": seen[1:], "action": np.zeros(40, int), "reward": np.ones(40)}
    np.savez(path.with_stem("steps"), **steps, terminated=np.arange(40) == 19, truncated=np.arange(40) == 39)
    source = create_run(store, f"{name}-{path.stem}", *assignments)
    import_into(source, str(path.with_stem("steps")))
    (export_items if has_settings else export_replay)(source.storage, path)
    return str(path)


@pytest.mark.parametrize("kind", [[], ["agent.kind=r2d2", "r2d2.length=4", "r2d2.period=4", "r2d2.burn_in=1"]], ids=len)
def test_an_export_with_another_reward_scale_is_converted(store, name, tmp_path, kind):
    run = create_run(store, name, *kind, "agent.reward_scale=2")
    import_into(run, long_export(store, name, tmp_path / "other.npz", *kind, "agent.reward_scale=100"))
    wanted = np.load(long_export(store, name, tmp_path / "same.npz", *kind, "agent.reward_scale=2"))
    found = exported(run, tmp_path / "all.npz")
    for field in wanted:
        np.testing.assert_allclose(found[field], wanted[field], rtol=1e-6, err_msg=field)


@pytest.mark.parametrize(
    ("theirs", "recorded", "shown"),
    [
        ("agent.gamma=0.99", "agent.gamma = 0.99, and this run has 0.9", "does not come from agent.gamma = 0.9 "),
        ("agent.n_step=5", "agent.n_step = 5, and this run has 3", "does not come from .* agent.n_step = 3"),
        ("agent.n_step=2", "agent.n_step = 2, and this run has 3", "agent.n_step = 2, and this run has 3"),
        ("agent.n_step=1", "agent.n_step = 1, and this run has 3", "agent.n_step = 1, and this run has 3"),
        ("agent.reward_clip=9", "agent.reward_clip = 9.0, and this run has 0.5", "cannot come from agent.reward_clip"),
    ],
)
def test_an_export_with_other_returns_is_refused_also_if_it_does_not_say_so(
    store, name, tmp_path, theirs, recorded, shown
):
    ours = ["agent.gamma=0.9", "agent.n_step=3", "agent.reward_clip=0.5"]
    run = create_run(store, name, *ours)
    for has_settings, message in ((True, recorded), (False, shown)):
        path = long_export(store, name, tmp_path / f"{has_settings}.npz", *ours, theirs, has_settings=has_settings)
        with pytest.raises(UsageError, match=message):
            import_into(run, path)
    assert run.progress().replay.inserted == 0


@pytest.mark.parametrize("ours", ["agent.reward_clip=0.5", "agent.gamma=1", "agent.gamma=0", "agent.n_step=30"])
def test_an_export_that_does_not_record_its_settings_is_imported_where_it_fits(store, name, tmp_path, ours):
    path = long_export(store, name, tmp_path / "old.npz", ours, has_settings=False)
    assert import_into(create_run(store, name, ours), path) == 40


@pytest.mark.parametrize("stack", [1, 2])
def test_play_that_lies_wholly_outside_the_observation_space_is_refused(store, name, tmp_path, stack):
    run = create_run(store, name, f"env.frame_stack={stack}")
    np.savez(tmp_path / "steps.npz", **STEPS)  # Only its first observation is within CartPole's bounds.
    import_into(run, str(tmp_path / "steps.npz"))
    for source in (STEPS, exported(run, tmp_path / "items.npz")):
        np.savez(tmp_path / "bad.npz", **source | {role: source[role] + 100 for role in ("obs", "next_obs")})
        with pytest.raises(UsageError, match="every observation lies outside"):
            import_into(run, str(tmp_path / "bad.npz"))
    assert run.progress().replay.inserted == 5


def test_bounds_that_the_environment_itself_breaks_refuse_nothing(store, name, tmp_path):
    def careless():
        space = gymnasium.spaces.Box(0, 1, (4,))
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda seen: seen + 100, space)

    gymnasium.register("Careless-v0", careless, disable_env_checker=True)
    np.savez(tmp_path / "steps.npz", **STEPS | {role: STEPS[role] + 100 for role in ("obs", "next_obs")})
    assert import_into(create_run(store, name, "env.id=Careless-v0"), str(tmp_path / "steps.npz")) == 5


def test_a_source_that_would_evict_its_own_beginning_is_refused(store, name, tmp_path):
    run = create_run(store, name, "replay.capacity=4", "replay.min_size=1")
    np.savez(tmp_path / "steps.npz", **STEPS)
    with pytest.raises(UsageError, match=r"5 items or more, and this run has replay\.capacity = 4"):
        import_into(run, str(tmp_path / "steps.npz"))
    assert run.progress().replay.inserted == 0
