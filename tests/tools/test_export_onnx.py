"""Networks whose export differs from their use in a run. `export_policy` itself compares the file with torch."""

import onnxruntime
import pytest

import apex
from apex.tools.export_onnx import export_policy

pytestmark = pytest.mark.full

IMPALA = {"network.encoder": "impala", "network.impala_scale": 1, "replay.capacity": 50_000}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"agent.head": "iqn"}),
        ("CartPole-v1", {"agent.kind": "r2d2", "r2d2.core": None, "r2d2.size": 8}),
        ("MinAtar/Breakout-v0", IMPALA),
    ],
    ids=["random quantiles", "an empty recurrent state", "adaptive pooling"],
)
def test_the_file_takes_an_observation_and_gives_an_action_and_values(env, settings, tmp_path):
    settings = settings | {"actor.envs": 1, "env.max_episode_steps": 10, "eval.share": 0}
    apex.train(env, steps=10, serial=True, settings=settings, out=tmp_path)
    export_policy(tmp_path, "last", tmp_path / "it.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "it.onnx")
    assert [each.name for each in session.get_inputs()] == ["observation"]
    assert [each.name for each in session.get_outputs()] == ["action", "values"]
