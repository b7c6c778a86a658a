import csv
import io
import shutil

import numpy as np
import pytest

import apex as library
from apex.core.scores import margin_over_seeds, with_interval
from apex.errors import UsageError
from apex.run.checkpoints import load_checkpoint
from tests.support import level_envs
from tests.support.processes import QUICK_SETTINGS

LEVELS = [level_envs.__file__]


def train(folder, url, env="Levels-v0", **options):
    settings = QUICK_SETTINGS | {"eval.episodes": 2} | options.pop("settings", {})
    where = {"out": folder, "redis": url, "run": f"r{abs(hash(folder))}"}
    return library.train(env, settings=settings, serial=True, imports=LEVELS, **where, **{"steps": 300} | options)


def test_the_interval_of_one_seed_is_that_of_its_episodes_and_of_one_episode_that_of_its_seeds():
    values = np.array([1.0, 4, 2, 9])
    mean, _, high = with_interval(values.tolist())
    assert margin_over_seeds(values[None]) == margin_over_seeds(values[:, None]) == pytest.approx(high - mean)
    assert margin_over_seeds(values[None, :1]) is None


@pytest.mark.parametrize(("of_seeds", "of_episodes"), [(1, 0.1), (0.1, 3), (1, 1)])
def test_equal_settings_are_seldom_told_apart_and_a_wide_gap_is_found(of_seeds, of_episodes):
    rng = np.random.default_rng(0)

    def is_told_apart(gap):
        luck = 10 * rng.normal(size=30)  # It is the same for both, and so hides no difference.
        first, second = (
            luck + of_seeds * rng.normal(size=(3, 1)) + of_episodes * rng.normal(size=(3, 30)) for _ in range(2)
        )
        return abs(first.mean() + gap - second.mean()) > margin_over_seeds(first + gap, second)

    assert np.mean([is_told_apart(0) for _ in range(400)]) < 0.06
    assert np.mean([is_told_apart(5) for _ in range(100)]) > 0.8


def test_a_folder_of_runs_gives_a_row_for_each_group_played_on_the_same_episodes(tmp_path, url):
    for n_step, seed in [(1, 0), (1, 1), (3, 0), (3, 1)]:
        train(
            tmp_path / f"n{n_step}" / f"seed-{seed}", url, "CartPole-v1", seed=seed, settings={"agent.n_step": n_step}
        )
    rows = library.compare(tmp_path, episodes=12)
    assert sorted(row["settings"]["agent.n_step"] for row in rows) == ["1", "3"]
    assert rows[0]["verdict"] == "highest" and rows[1]["verdict"] in ("lower", "within the noise")
    for row in rows:
        alone = [library.evaluate(run, episodes=12).mean for run in row["runs"]]
        assert list(row["runs"].values()) == pytest.approx(alone)
        assert (row["score"], row["worst"], row["worst_seed"]) == pytest.approx(
            (np.mean(alone), min(alone), np.argmin(alone))
        )

    shutil.rmtree(tmp_path / "n1" / "seed-1" / "checkpoints")
    assert sorted((row["seeds"], row["unscored"]) for row in library.compare(tmp_path, episodes=2)) == [(1, 1), (2, 0)]
    assert library.compare(tmp_path, episodes=2)[1]["verdict"] == "too few seeds to tell"


def test_other_tasks_are_not_ranked_until_a_variant_gives_all_the_same(tmp_path, url, apex):
    runs = tmp_path / "runs"
    train(runs / "easy", url, settings={"env.kwargs.level": 1})
    train(runs / "hard", url, settings={"env.kwargs.level": 2})
    train(runs / "longer", url, settings={"env.kwargs.level": 2}, steps=400)
    verdicts = [(row["score"], row["verdict"]) for row in library.compare(runs)]
    assert verdicts == [(-1, "alone on its task"), (-2, "highest"), (-2, "too few seeds to tell")]

    assert library.evaluate(runs / "easy", env_kwargs={"level": 7}).mean == -7
    assert library.evaluate(runs / "easy", settings={"env.kwargs.level": 8}).mean == -8
    with pytest.raises(UsageError, match=r"agent\.gamma cannot change an evaluation"):
        library.evaluate(runs / "easy", settings={"agent.gamma": 0.5})
    variant = ["eval", runs, f"--import={LEVELS[0]}", "--set=env.kwargs.level=5"]
    table = list(csv.DictReader(io.StringIO(apex.run(*variant, "--csv"))))
    assert [(row["score"], row["run.steps"]) for row in table] == [("-5.0", "300"), ("-5.0", "300"), ("-5.0", "400")]


def test_fine_tuning_on_other_spaces_takes_the_layers_that_fit_and_says_which(tmp_path, url, caplog):
    source = train(tmp_path / "source", url).folder
    frozen = {"env.kwargs.size": 3, "optimizer.learning_rate": 1e-12}
    tuned = train(tmp_path / "tuned", url, start_from=source, settings=frozen)
    before, after = load_checkpoint(source).policy, load_checkpoint(tuned.folder, "last").policy
    taken, _, anew = caplog.text.partition("These layers are taken:")[2].partition("These begin anew:")
    assert "encoder.body.0.0" in anew and "encoder.body.0.0" not in taken
    assert after["encoder.body.0.0.weight"].shape == (16, 3)
    assert not np.allclose(after["encoder.body.0.0.bias"], before["encoder.body.0.0.bias"])
    heads = [name for name in before if not name.startswith("encoder") and "statistics" not in name]
    for name in heads:
        assert name.rpartition(".")[0] in taken
        np.testing.assert_allclose(after[name], before[name], atol=1e-6)
    assert heads and tuned.score_env_steps > 0
