import pytest

import apex
from apex.run.events import metric_name
from tests.support.processes import TOY_ENVS, read_csv

AGENTS_OWN = {"value", "entropy", "temperature"}
"""The metrics that the built-in agents report, as an agent of the user's would."""


@pytest.mark.parametrize("env", ["Valve-v0", "Console-v0", "Aim-v0"], ids=["discrete", "branches", "box"])
def test_every_column_that_apex_fills_is_reserved(env, tmp_path):
    def columns():
        return {name for row in read_csv(tmp_path / "metrics.csv")[:1] for name in row}

    def has_all_kinds(progress):
        return {"loss", "sample_age", "policy_lag", "obtained_return", "action_top_share"} <= columns()

    settings = {"replay.min_size": 200, "replay.samples_per_insert": 0.5, "learner.report_every": 0.5}
    options = {"steps": 10**6, "serial": True, "out": tmp_path, "callback": has_all_kinds}
    assert apex.train(env, imports=[TOY_ENVS], settings=settings, **options).reason == "the callback stopped it"

    assert [name for name in columns() - AGENTS_OWN if metric_name(name) == name] == []


def test_an_agents_metric_keeps_its_name_unless_that_is_reserved():
    names = ["value", "action_gap", "sample_age", "policy_lag", "score", "action_2"]
    columns = ["value", "action_gap", "agent_sample_age", "agent_policy_lag", "agent_score", "agent_action_2"]
    assert list(map(metric_name, names)) == columns
