from dataclasses import replace

import numpy as np
import pytest

from apex.errors import UsageError
from apex.replay.storage import Stats
from apex.run.rate_limiter import RateLimiter
from apex.run.state import Baseline, RunProgress

LIMITER = RateLimiter(samples_per_insert=4, batch_size=32, min_size=100, flush=8, error_buffer=20, step_budget=None)


def progress(inserted, learner_steps=0, baseline=None, *, size=None, epoch=0):
    replay = Stats(inserted if size is None else size, inserted, 0, 0, 1.0, (inserted,), (epoch,))
    counts = {"env_steps": inserted, "learner_steps": learner_steps, "sampled": 0, "episodes": 0, "weights_version": 0}
    return RunProgress(
        **counts, baseline=baseline, revision="", finished="", learner_is_alive=True, replay=replay, now=0
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_settings_keeps_the_ratio_without_deadlock_or_is_refused(seed):
    rng = np.random.default_rng(seed)
    ratio, batch, flush, actors = (rng.choice(c) for c in ([0.25, 1, 8, 64], [1, 32, 512], [1, 64, 500], [1, 3, 20]))
    options = {"min_size": int(rng.integers(1, 2000)), "error_buffer": int(rng.integers(1, 1500)), "step_budget": None}
    if 2 * options["error_buffer"] < batch / ratio + flush:
        with pytest.raises(UsageError, match=r"replay\.slack"):
            RateLimiter(samples_per_insert=ratio, batch_size=batch, flush=flush, **options)
        return
    rate_limiter = RateLimiter(samples_per_insert=ratio, batch_size=batch, flush=flush, **options)
    now, eagerness = progress(0), rng.choice([0.1, 0.9])
    for _ in range(2000):
        actors_go, learner_goes = not rate_limiter.actors_wait_for(now), not rate_limiter.learner_waits_for(now)
        assert actors_go or learner_goes
        if actors_go and (not learner_goes or rng.random() < eagerness):
            after = progress(now.replay.inserted + actors * flush, now.learner_steps)
        else:
            after = replace(now, learner_steps=now.learner_steps + 1)
        now = replace(after, baseline=rate_limiter.next_baseline(now, after))
        assert (
            -rate_limiter.error_buffer - batch / ratio
            <= rate_limiter.insert_surplus(now)
            <= rate_limiter.error_buffer + actors * flush
        )


def test_actors_never_wait_below_min_size_nor_with_the_throttle_off():
    assert LIMITER.actors_wait_for(progress(10_000, baseline=Baseline(0, 0)))
    assert LIMITER.actors_wait_for(progress(10_000, baseline=Baseline(0, 0), size=99)) is None
    off = replace(LIMITER, samples_per_insert=0)
    assert off.actors_wait_for(progress(10_000, baseline=Baseline(0, 0))) is None
    assert off.learner_waits_for(progress(100, 10_000, Baseline(100, 0))) is None


@pytest.mark.parametrize(
    "previous", [None, progress(90_000, 50, Baseline(100, 0), epoch=1)], ids=["resume", "new epoch"]
)
def test_a_resumed_learner_neither_bursts_nor_stalls(previous):
    now = progress(5000, 50)
    assert LIMITER.insert_surplus(replace(now, baseline=LIMITER.next_baseline(previous, now))) == 0


@pytest.mark.parametrize("inserted", [100, 101, 124, 131, 500])
@pytest.mark.parametrize("budget", [None, 100])
def test_the_allowance_is_the_updates_that_a_learner_would_take_one_by_one(inserted, budget):
    limiter = replace(LIMITER, step_budget=budget)
    start = now = progress(inserted, 0, Baseline(100, 0))
    while not (limiter.learner_waits_for(now) or (budget and limiter.insert_surplus(now) <= 0)):
        now = replace(now, learner_steps=now.learner_steps + 1)
    assert limiter.updates_allowed(start) == now.learner_steps


BAND = replace(LIMITER, ceiling=64)


def ratio_over(limiter, now, *, turns, items_per_turn, updates_per_turn):
    """Let each side do as much of its turn's work as it may. Returns the ratio of that stretch, and the progress."""
    first = now
    for _ in range(turns):
        assert not (limiter.actors_wait_for(now) and limiter.learner_waits_for(now))
        inserted = now.replay.inserted + (0 if limiter.actors_wait_for(now) else items_per_turn)
        after = progress(inserted, now.learner_steps, now.baseline)
        for _ in range(updates_per_turn):
            after = replace(after, learner_steps=after.learner_steps + (not limiter.learner_waits_for(after)))
        now = replace(after, baseline=limiter.next_baseline(now, after))
    return 32 * (now.learner_steps - first.learner_steps) / (now.replay.inserted - first.replay.inserted), now


def test_a_floating_ratio_follows_the_faster_side_within_its_band_whatever_came_before():
    now = progress(100, baseline=Baseline(100, 0))
    stretches = [(2, 10, 64), (50, 1, 4), (2, 1, 16), (2, 10, 64), (8, 5, 20), (50, 1, 4)]
    for items, updates, expected in stretches:
        ratio, now = ratio_over(BAND, now, turns=1500, items_per_turn=items, updates_per_turn=updates)
        assert ratio == pytest.approx(expected, rel=0.05)
    assert BAND.achieved_ratio(now) == pytest.approx(32 * now.learner_steps / (now.replay.inserted - 100))


def test_a_warm_up_that_takes_long_ends_at_a_fifth_of_its_items():
    limiter = replace(BAND, warm_up_seconds=5)

    def starts(size, waited, limiter=limiter):
        return limiter.next_baseline(progress(0), progress(size), waited)

    assert starts(99, 4) is starts(19, 600) is starts(99, 600, BAND) is None
    assert starts(20, 1.1) == Baseline(20, 0) and starts(100, 0) == Baseline(100, 0)
    assert starts(20, 0.9) is None
