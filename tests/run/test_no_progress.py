"""A run that reaches its time limit without a new step fails, unless it needed none."""

from dataclasses import replace

import pytest

from apex import train
from apex.errors import ApexError
from apex.run.rate_limiter import RateLimiter
from apex.run.status import likely_cause, require_progress
from tests.support.runs import claim, create_run

LIMITER = RateLimiter(samples_per_insert=1, batch_size=8, min_size=8, flush=8, error_buffer=64, step_budget=100)


@pytest.mark.parametrize(
    ("change", "new_steps", "updates", "fails"),
    [
        ({}, 1, 0, False),
        ({}, 0, 0, True),
        ({}, 0, 5, True),
        ({"samples_per_insert": 0}, 0, 5, False),
        ({"samples_per_insert": 0}, 0, 0, True),
        ({"step_budget": 50}, 0, 5, False),
    ],
)
def test_updates_are_progress_only_where_they_need_no_steps(store, name, change, new_steps, updates, fails):
    before = replace(create_run(store, name).progress(), env_steps=50)
    arguments = before, replace(before, env_steps=50 + new_steps, learner_steps=updates), replace(LIMITER, **change)
    if fails:
        with pytest.raises(ApexError, match="without a single new step: it hangs"):
            require_progress(*arguments, "it hangs")
    else:
        assert require_progress(*arguments, "it hangs") is None


def test_an_actors_error_is_the_likeliest_cause(store, name):
    run = create_run(store, name)
    claim(run, "learner")
    assert "there are none" in likely_cause(run)
    claim(run, "actor 0").report({"error": "no licence"})
    assert likely_cause(run) == "no licence"


@pytest.mark.full
def test_a_run_whose_actors_never_come_fails_and_one_that_can_have_none_does_not(apex):
    assert "there are none" in apex.learner("--time-limit=0.2").ends(1).splitlines()[-1]
    with pytest.raises(ApexError, match=r"without a single new step.*there are none"):
        train(out=apex.folder / "shared", actors=0, time_limit=0.2, redis=apex.url, run=f"{apex.name}.2")
    assert train(out=apex.folder / "private", actors=0, time_limit=0.2).env_steps == 0
