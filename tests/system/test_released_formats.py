"""Runs that format 1 stored. Every later version must open them, whole. Never regenerate them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from apex.replay.fields import flatten
from tests.support.processes import TOY_ENVS, read_csv

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("stored", ["format-1", "format-1-nested", "format-1-dpg", "format-1-r2d2"])
def test_a_run_of_format_1_is_read_scored_and_resumed(apex, stored):
    fixture, code = DATA / stored, f"--import={TOY_ENVS}"
    run = shutil.copytree(fixture / "run", apex.folder / "run")
    expected = json.loads((fixture / "expected.json").read_text())

    (looking := apex.start("status", "run", "--json", private=True)).popen.wait()
    if "no server here can read it" in looking.output and not Path(sys.prefix, "servers", "redis-server-8").exists():
        pytest.skip(looking.output)
    status = json.loads(looking.ends())
    assert flatten(expected["status"]).items() <= flatten(status).items()
    apex.run("replay", "export", "all.npz", "run", private=True)
    exported = np.load(apex.folder / "all.npz")
    for name, column in np.load(fixture / "export.npz").items():
        np.testing.assert_array_equal(exported[name], column)
    returns = json.loads(apex.run("eval", "run", code, "--episodes=3", "--json"))["returns"]
    assert returns == pytest.approx(expected["returns"], abs=1e-4)  # CPUs round continuous actions differently.

    before = {path.name: read_csv(path) for path in run.glob("*.csv")}
    output = apex.run("train", code, "--out=run", "--serial", f"--steps={status['env_steps'] + 600}", private=True)
    assert f"at update {status['learner_steps']:,}, with a replay of {status['replay']['size']:,} items" in output
    assert (run / "replay.aof").exists() and not (run / "replay.rdb").exists()
    for name, rows in before.items():
        after = read_csv(run / name)
        assert len(after) > len(rows) > 0
        assert all(old.items() <= new.items() for old, new in zip(rows, after, strict=False))
