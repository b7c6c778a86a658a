"""Steps go through the real processes into Redis, and out again through `apex replay export`."""

import json
from collections import Counter

import imageio.v2 as imageio
import numpy as np
import pytest

from tests.support.audit import audit_counting
from tests.support.processes import QUICK, QUICK_SETTINGS, TOY_ENVS, read_csv, wait_for
from tests.support.toy_envs import episode_length


@pytest.mark.parametrize(("actors", "shards"), [(1, 1), pytest.param(3, 2, marks=pytest.mark.full)])
def test_every_step_arrives_once_and_the_ratio_holds(apex, actors, shards):
    helpers = [apex.actor(number) for number in range(actors)]
    for actor in helpers:
        actor.says("waiting for a learner")
    settings = ["replay.samples_per_insert=2", f"replay.shards={shards}", "agent.gamma=0.5", "agent.n_step=4"]
    settings.append(f"actor.overlap={str(actors > 1).lower()}")
    apex.learner("--steps=20000", *(f"--set={setting}" for setting in settings)).ends()
    for actor in helpers:
        actor.ends()

    status = json.loads(apex.run("status", "--json"))
    stored = audit_counting(apex.export(), n=4, gamma=0.5)
    assert (status["state"], status["actors"]) == ("finished", [])
    assert 20_000 <= status["env_steps"] == status["replay"]["inserted"] == sum(stored.values())
    assert status["replay"]["sampled"] / (status["replay"]["inserted"] - 200) == pytest.approx(2, rel=0.05)

    times = [row for row in read_csv(apex.out / "metrics.csv") if row.get("time_actor_environment")][-1]
    for role in ("learner", "actor"):
        shares = [
            float(share) for name, share in times.items() if name.startswith(f"time_{role}") and "writer" not in name
        ]
        assert sum(shares) == pytest.approx(1, abs=0.05)

    rows = read_csv(apex.out / "episodes.csv")
    whole = Counter(count for episode, count in stored.items() if count == episode_length(episode))
    listed = Counter(int(row["length"]) for row in rows)
    # The others are those of trials. The last two may be played after training, and one may have been cut short.
    of_trials = 10 * sum(int(row["env_steps"]) < 20_000 for row in read_csv(apex.out / "evaluations.csv"))
    assert listed <= whole and of_trials - 20 <= (whole - listed).total() <= of_trials + 10
    assert all(float(row["return"]) == sum(range(int(row["length"]) + 1)) for row in rows)
    assert {row["actor"] for row in rows} == {str(number) for number in range(actors)}


def test_it_learns_and_the_checkpoint_scores_what_it_learned(apex):
    arguments = [f"--import={TOY_ENVS}", "--env=Corridor-v0", "--steps=150000"]
    output = apex.run("train", *arguments, "--stop-at-return=0.95", "--out=run", private=True)
    assert "the score reached" in output
    for result in ("episodes.csv", "reward.png", "evaluations.csv", "checkpoints/best.safetensors"):
        assert f"run/{result}" in output
        assert (apex.folder / "run" / result).stat().st_size > 0
    printed = apex.run("eval", "run", f"--import={TOY_ENVS}", "--episodes=50", "--json")
    score = json.loads(printed[printed.index("{") :])  # On a busy machine, a line of standard error comes first.
    assert len(score["returns"]) == 50
    assert score["mean"] >= 0.9


@pytest.mark.full
def test_train_evaluates_on_a_schedule(apex):
    train = apex.start("train", *QUICK, "--steps=1e9", "--set=eval.every=1000", "--set=eval.episodes=3", "--out=run")
    path = apex.folder / "run" / "evaluations.csv"
    first, second, *_ = wait_for(lambda: read_csv(path)[1:] and read_csv(path), "two evaluations")
    assert 1 <= int(first["env_steps"]) // 1000 < int(second["env_steps"]) // 1000
    assert 0 < int(first["learner_steps"]) < int(second["learner_steps"])
    assert float(first["ci_low"]) <= float(first["mean_return"]) <= float(first["ci_high"])
    train.says(" at step ")


@pytest.mark.full
def test_atari_frames_take_the_same_path_and_can_be_watched(apex):
    settings = ["replay.min_size=200", "actor.envs=2", "learner.batch_size=8", "replay.samples_per_insert=0.5"]
    settings += ["env.max_episode_steps=150"]
    arguments = ["--env=ALE/Pong-v5", "--steps=700", "--device=cpu", "--out=run", *(f"--set={s}" for s in settings)]
    output = apex.run("train", *arguments, private=True)
    assert all(words in output for words in (" | frames ", "% of human", "% of record"))
    data = np.load(apex.export("run"))
    assert (data["obs"].shape[1:], data["obs"].dtype, data["action"].max()) == ((4, 84, 84), np.uint8, 17)
    assert len(data["obs"]) >= 700
    assert len(np.unique(data["next_obs"][:, -1], axis=0)) > 300
    row = read_csv(apex.folder / "run" / "episodes.csv")[0]
    assert (row["frames"], row["return_5min"]) == ("600", row["return"])

    output = apex.run("eval", "run", "--episodes=2", "--video=game.mp4", "--render", SDL_VIDEODRIVER="dummy")
    assert "share of the world record" in output
    with imageio.get_reader(apex.folder / "game.mp4") as video:
        assert video.count_frames() == 150


def test_a_serial_run_repeats_itself_given_its_seed(apex):
    """One of the runs has a process of its own, so that nothing may depend on an address or a string's hash."""
    schedule = ["--set=eval.every=2000", "--set=eval.episodes=2"]
    apex.run("train", "--serial", *QUICK, *schedule, "--steps=4500", "--seed=1", "--out=a", private=True)
    settings = QUICK_SETTINGS | {"eval.every": 2000, "eval.episodes": 2}
    for out, seed in (("b", 1), ("c", 2)):
        apex.train_here(settings=settings, steps=4500, seed=seed, out=out, run=f"{apex.name}-{out}")
    a, b, c = (
        [{**row, "time": "", "event": ""} for row in read_csv(apex.folder / out / "episodes.csv")] for out in "abc"
    )
    assert len(a) > 20
    assert int(a[-1]["learner_steps"]) > 100
    assert a == b != c
    assert [int(row["env_steps"]) // 2000 for row in read_csv(apex.folder / "a" / "evaluations.csv")][:2] == [1, 2]
