import pytest

from apex.run.findings import find_bottleneck, mean_shares


@pytest.mark.parametrize(
    ("learner_waits", "actors_wait", "role", "stage"),
    [(0.7, 0.0, "actors", "environment"), (0.0, 0.6, "learner", "sample"), (0.0, 0.0, "learner", "sample")],
)
def test_the_bottleneck_is_the_longest_stage_of_the_side_that_waits_less(learner_waits, actors_wait, role, stage):
    learner = {"throttle": learner_waits, "sample": 0.2, "update": 0.1}
    actors = [{"throttle": actors_wait, "environment": share, "inference": 0.1} for share in (0.0, 0.3)]
    found = find_bottleneck(learner, mean_shares([*actors, None]))
    assert (found["role"], found["stage"]) == (role, stage)
