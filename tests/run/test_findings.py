"""The reasons that `apex status` gives for a run that does not learn, from made-up rows of metrics."""

import pytest

from apex.run.events import Event
from apex.run.findings import find_faults

HEALTHY = {"value": 8.0, "value_limit": 10.0, "mean_return": 3.0, "action_top_share": 0.6, "effective_share": 0.7}
SYMPTOMS = {
    "no_reward": {"value": 0.0, "value_limit": 0.0, "mean_return": 0.0},
    "one_action": {"action_top_share": 0.95},
    "runaway_values": {"value": -60.0},
    "concentrated_priorities": {"effective_share": 0.005},
}


def findings(rows, *, epsilon=0.1, env_steps=10_000, learner_steps=1000):
    events = [Event(f"0-{n}", n + 1, float(n), env_steps, learner_steps, HEALTHY | row) for n, row in enumerate(rows)]
    return find_faults(events, {"epsilon": epsilon, "epsilon_ladder": False})


def test_a_healthy_run_has_no_finding():
    assert findings(4 * [{}]) == {}


@pytest.mark.parametrize("kind", SYMPTOMS)
def test_a_fault_is_named_only_if_it_lasts_and_the_network_has_been_trained(kind):
    symptom = SYMPTOMS[kind]
    assert list(findings(4 * [symptom])) == [kind]
    assert findings([symptom, {}, symptom, symptom]) == {}
    assert findings([symptom, symptom]) == {}
    assert findings(4 * [symptom], learner_steps=299) == {}


def test_a_reward_is_not_missed_before_there_was_time_to_find_one():
    assert findings(4 * [SYMPTOMS["no_reward"]], env_steps=4999) == {}


def test_the_share_of_one_action_is_judged_against_the_share_of_greedy_steps():
    assert findings(4 * [{"action_top_share": 0.95}], epsilon=0.01) == {}
    assert findings(4 * [{"action_top_share": 0.8}], epsilon=0.5) == {}
