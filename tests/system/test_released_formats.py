"""A run that format 1 stored. Every later version must open it, whole. Never regenerate it."""

import json
import shutil
from pathlib import Path

import numpy as np

from apex.replay.fields import flatten
from tests.support.processes import read_csv

FIXTURE = Path(__file__).parents[1] / "data" / "format-1"


def test_a_run_of_format_1_is_read_scored_and_resumed(apex):
    run = shutil.copytree(FIXTURE / "run", apex.folder / "run")
    expected = json.loads((FIXTURE / "expected.json").read_text())

    status = json.loads(apex.run("status", "run", "--json", private=True))
    assert flatten(expected["status"]).items() <= flatten(status).items()
    apex.run("replay", "export", "all.npz", "run", private=True)
    exported = np.load(apex.folder / "all.npz")
    for name, column in np.load(FIXTURE / "export.npz").items():
        np.testing.assert_array_equal(exported[name], column)
    assert json.loads(apex.run("eval", "run", "--episodes=3", "--json"))["returns"] == expected["returns"]

    before = {name: read_csv(run / name) for name in ("episodes.csv", "metrics.csv", "evaluations.csv")}
    output = apex.run("train", "--out=run", "--serial", "--steps=2000", private=True)
    assert f"at update {status['learner_steps']:,}, with a replay of {status['replay']['size']:,} items" in output
    for name, rows in before.items():
        after = read_csv(run / name)
        assert len(after) > len(rows) > 0
        assert all(old.items() <= new.items() for old, new in zip(rows, after, strict=False))
