"""The learner's real parts, in turn in this process, around a trainer that only takes notes."""

from collections import deque
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import apex
from apex.actor.build import actor_seeds, open_actor
from apex.agents.dqn import QAgent
from apex.config.sources import Overrides
from apex.core.arrays import IMITATED, STATISTICS, DivergedError
from apex.core.scheduler import INLINE
from apex.core.signals import Stop
from apex.errors import ReplacedError
from apex.launch.planning import plan
from apex.learner.build import open_learner
from apex.replay.npz import export_replay
from apex.run.folder import RunFolder
from apex.run.state import Run
from tests.support.processes import QUICK, QUICK_SETTINGS


@pytest.fixture
def train(store, name, tmp_path, monkeypatch):
    """Runs CartPole to its end, with `spy(trainer, real_update, data, weights, step)` in place of each update."""

    def train(spy, *assignments):
        build = QAgent.make_trainer

        def spied(*arguments):
            trainer = build(*arguments)
            real = trainer.update
            trainer.update = lambda *batch: spy(trainer, partial(real, ids=batch[3]), *batch[:3])
            return trainer

        monkeypatch.setattr(QAgent, "make_trainer", spied)
        quick = [option.removeprefix("--set=") for option in QUICK]
        spec = plan(Overrides.load(assignments=[*quick, "run.steps=3400", *assignments]))
        with (
            open_learner(spec, store, name, RunFolder(tmp_path), Stop(), scheduler=INLINE) as learner,
            open_actor(Run.open(store, name), 0, Stop(), scheduler=INLINE) as actor,
        ):
            while not learner.stop_conditions.stop_reason:
                actor.step()
                learner.step()

    return train


def test_the_weights_that_are_trained_on_follow_betas_schedule_and_stop_at_its_end(train):
    # With the priorities 1 and 16 and alpha 1, the only weights are 1 and 16 ** -beta.
    betas = {}

    def spy(trainer, real, data, weights, step):
        result = real(data, weights, step)
        result.priorities[:] = np.where(data["action"], 1, 16)
        betas[step] = -np.log(weights.min()) / np.log(16)
        return result

    train(spy, "replay.alpha=1", "replay.beta=0.2", "replay.beta_updates=80", "agent.first_priority=max")
    prioritized = {step: beta for step, beta in betas.items() if beta > 0}
    assert min(prioritized) < 60 and max(prioritized) > 90
    assert prioritized == pytest.approx({step: min(1, 0.2 + step / 100) for step in prioritized}, abs=1e-5)


def test_no_priority_is_written_below_the_floor(train, store, name, tmp_path):
    def spy(trainer, real, data, weights, step):
        result = real(data, weights, step)
        result.priorities[:] = np.where(data["action"], 1, 16)
        return result

    train(spy, "replay.priority_floor=4", "agent.first_priority=max")
    export_replay(Run.open(store, name).storage, tmp_path / "items.npz")
    assert {4, 16} <= set(np.load(tmp_path / "items.npz")["priority"].tolist())


@pytest.mark.parametrize("step_of_harm", [38, 39], ids=["seen in the loss", "seen in the weights"])
def test_nan_stops_the_run_and_reaches_neither_redis_nor_a_checkpoint(train, store, name, tmp_path, step_of_harm):
    def spy(trainer, real, data, weights, step):
        result = real(data, weights, step)
        if step == step_of_harm:
            next(trainer.online.parameters()).data.fill_(np.nan)
        return result

    with pytest.raises(DivergedError, match="not finite"):
        train(spy, "checkpoint.every=10", "learner.publish_every=10")
    published, saved = Run.open(store, name).weights(), RunFolder(tmp_path).checkpoints.newest()
    assert (published.learner_steps, saved.counters.learner_steps) == (30, 30)
    assert all(np.isfinite(tensor).all() for tensor in [*published.tensors.values(), *saved.tensors.values()])


def test_priorities_that_come_late_reach_their_own_items(train, store, name, tmp_path):
    def spy(trainer, real, data, weights, step):
        real(data, weights, step)
        return SimpleNamespace(is_ready=False, priorities=1000 + data["action"].float().numpy(), metrics=[{}])

    train(spy)
    export_replay(Run.open(store, name).storage, tmp_path / "all.npz")
    stored = np.load(tmp_path / "all.npz")
    updated = stored["priority"] >= 1000
    assert updated.sum() > 100
    np.testing.assert_array_equal(stored["priority"][updated], 1000 + stored["action"][updated])


def test_weights_are_published_at_half_precision_and_saved_whole(train, store, name, tmp_path):
    train(lambda trainer, real, *batch: real(*batch), "learner.publish_half=true")
    saved = RunFolder(tmp_path).checkpoints.newest().tensors
    for part, published in Run.open(store, name).weights().tensors.items():
        whole = saved[f"online.{part}"]
        assert (published.dtype, whole.dtype) == (
            (whole.dtype,) * 2 if STATISTICS in part else (np.float16, np.float32)
        )
        np.testing.assert_array_equal(published, whole.astype(published.dtype))


def test_a_learner_that_lost_its_folder_saves_nothing_more(train, tmp_path):
    def spy(trainer, real, data, weights, step):
        if step == 0:
            RunFolder(tmp_path).checkpoints.take_over(2**62)
        return real(data, weights, step)

    with pytest.raises(ReplacedError):
        train(spy, "checkpoint.every=10")
    assert RunFolder(tmp_path).checkpoints.newest() is None


def test_any_failure_but_divergence_leaves_a_checkpoint(train, tmp_path):
    def spy(trainer, real, data, weights, step):
        return real(data, weights, step) if step < 7 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        train(spy)
    assert RunFolder(tmp_path).checkpoints.newest().counters.learner_steps == 7


def test_no_two_actors_or_starts_share_a_seed():
    starts = [
        (seed, actor, start, steps) for seed in (0, 1) for actor in (0, 1) for start in (1, 2) for steps in (0, 9)
    ]
    seeds = [seed for start in starts for seed in actor_seeds(*start, 16)]
    assert len(set(seeds)) == len(seeds)


def test_a_warm_start_keeps_the_actors_weights_and_imitates_their_play_less_and_less(
    train, store, name, tmp_path_factory
):
    settings = dict(option.removeprefix("--set=").split("=") for option in QUICK) | {"eval.share": 0}
    source = apex.train(steps=300, settings=settings, serial=True, out=tmp_path_factory.mktemp("source"))
    imitated, published = [], []

    def spy(trainer, real, data, weights, step):
        imitated.append(float(data[IMITATED].mean()) if IMITATED in data else 0)
        published.append(Run.open(store, name).weights().learner_steps)
        return real(data, weights, step)

    train(spy, f"run.start_from={source.folder}", "run.warm_start_updates=50", "learner.publish_every=10")
    assert imitated == pytest.approx([max(0, 1 - step / 50) for step in range(len(imitated))], abs=1e-6)
    assert set(published[:50]) == {0} and published[55] == 50


class Events(NamedTuple):
    """What a run did, each by the number of updates before it."""

    calls: list[range]
    published: list[int]
    saved: list[str]
    betas: list[float]


@pytest.fixture
def train_in_calls(store, name, tmp_path, monkeypatch):
    """Runs CartPole with up to 8 updates a call. The actor runs ahead as far as it may, and then the learner does."""
    monkeypatch.setattr("apex.learner.dataset.Prefetcher.batches_per_request", 20)

    def train(*assignments):
        values = [f"{setting}={value}" for setting, value in QUICK_SETTINGS.items()]
        values += ["learner.batch_size=4", "replay.min_size=600", "replay.slack=100", "actor.flush=16", *assignments]
        spec = plan(Overrides.load(assignments=["learner.updates_per_call=8", *values]))
        events = Events([], [], [], [])
        with (
            open_learner(spec, store, name, RunFolder(tmp_path), Stop(), scheduler=INLINE) as learner,
            open_actor(Run.open(store, name), 0, Stop(), scheduler=INLINE) as actor,
        ):
            learner.updater.metrics = deque()
            while not learner.stop_conditions.stop_reason:
                for _ in range(20):
                    actor.step()
                while True:
                    before = learner.updater.steps
                    learner.step()
                    if weights := Run.open(store, name).weights():
                        events.published.append(weights.learner_steps)
                    if learner.updater.steps == before:
                        break
                    events.calls.append(range(before, learner.updater.steps))
                    at_last_update = replace(learner.publisher.progress, learner_steps=events.calls[-1][-1])
                    assert learner.rate_limiter.learner_waits_for(at_last_update) is None
            events.betas.extend(metrics["beta"] for metrics in learner.updater.metrics)
        events.saved.extend(RunFolder(tmp_path).checkpoints.names())
        assert max(map(len, events.calls)) == 8
        return events

    return train


def test_several_updates_a_call_miss_no_publication_no_checkpoint_and_no_limit(train_in_calls):
    periods = ["learner.publish_every=13", "checkpoint.every=25", "checkpoint.keep=9", "agent.target_every=30"]
    events = train_in_calls(*periods, "run.updates=107", "replay.beta=0.2", "replay.beta_updates=800", "eval.share=0")
    assert events.calls[-1].stop == 107
    assert set(events.published) == {call.stop for call in events.calls if any(step % 13 == 12 for step in call)}
    assert set(events.saved) == {"last", 25, 50, 75, 100}
    assert events.betas == pytest.approx([0.2 + step / 1000 for step in range(107)])


def test_a_candidate_that_is_due_is_set_aside_after_one_update(train_in_calls):
    events = train_in_calls("run.updates=40", "eval.every=500")
    assert events.calls[0] == range(1)
