"""Each fixture comes through the migrations in today's shape. tests/system/test_released_formats.py resumes them."""

import json
import shutil
import threading
import tomllib
from dataclasses import replace

import pytest
from safetensors import safe_open

from apex.config.sources import saved_settings
from apex.core import migrations
from apex.core.migrations import FORMAT, complete_settings, upgrade_checkpoint, upgrade_config, upgrade_manifest
from apex.core.spaces import EnvironmentSpec
from apex.errors import FormatError, NewerFormatError
from apex.run.checkpoints import Checkpoint
from apex.run.connecting import RunAddress, join_run
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.state import LEARNER, ProgressClient
from tests.support.released import DATA, RELEASED
from tests.support.runs import claim, create_run

CHECKPOINTS = sorted(DATA.rglob("*.safetensors"))
CONFIGS = sorted(DATA.rglob("config.toml"))
FIRST_RUN = DATA / "format-1" / "run"


def by_path(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(DATA)))


def stored_manifest(path):
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["apex"])["manifest"]


def dotted(sections):
    return {f"{section}.{name}": value for section, options in sections.items() for name, value in options.items()}


@by_path(CHECKPOINTS)
def test_a_stored_manifest_keeps_what_it_had_and_leaves_no_released_setting_to_todays_default(path):
    stored = stored_manifest(path)
    released = dotted(stored_manifest(RELEASED / "branched/run/checkpoints/last.safetensors")["settings"])

    settings = dotted(Checkpoint.read(path).manifest.settings)

    assert dotted(stored["settings"]).items() <= settings.items()
    assert released.keys() <= settings.keys()


@by_path(CHECKPOINTS)
def test_stored_spaces_are_upgraded_to_what_is_written_today(path):
    upgraded = Checkpoint.read(path).manifest.spaces
    spaces = EnvironmentSpec.from_dict(upgraded)
    assert spaces.to_dict() == upgraded
    assert spaces.differences(upgraded) == ""
    assert spaces.actions == stored_manifest(path)["spaces"]["actions"]


@by_path(CHECKPOINTS)
def test_a_stored_checkpoint_is_written_again_in_todays_format_and_loses_nothing(path, tmp_path):
    old = Checkpoint.read(path)
    assert old.score is None and not old.is_deliverable
    assert Checkpoint.read(path, header_only=True).manifest == old.manifest

    (tmp_path / "again").write_bytes(old.to_bytes())
    new = Checkpoint.read(tmp_path / "again")

    assert stored_manifest(tmp_path / "again")["format"] == FORMAT == 2
    assert (new.manifest, new.counters, new.tensors.keys()) == (old.manifest, old.counters, old.tensors.keys())


def test_a_description_without_a_checksum_of_its_own_is_checked_with_the_tensors(tmp_path):
    whole = (FIRST_RUN / "checkpoints/last.safetensors").read_bytes()
    (tmp_path / "damaged").write_bytes(whole.replace(b"CartPole", b"CartPolo"))
    with pytest.raises(FormatError, match="checksum is wrong"):
        Checkpoint.read(tmp_path / "damaged", header_only=True)


@by_path(CONFIGS)
def test_a_stored_config_and_its_manifest_agree_on_what_both_lack(path):
    sections = tomllib.loads(path.read_text())
    version = sections.pop("format")
    stored = dotted(sections)
    checkpoint = path.parent / "checkpoints/last.safetensors"

    values = complete_settings(upgrade_config(stored | {"format": version}, "it"))

    assert stored.items() <= values.items()
    added = {name: value for name, value in values.items() if name not in stored}
    assert added and added.items() <= dotted(Checkpoint.read(checkpoint).manifest.settings).items()


def test_an_old_run_keeps_the_listed_value_of_a_setting_whose_default_differs(monkeypatch):
    monkeypatch.setitem(migrations._ABSENT_SETTINGS, "agent.imitation_margin", 0.75)
    first_run = RunFolder(FIRST_RUN)

    assert saved_settings(first_run).agent.imitation_margin == 0.75
    assert first_run.checkpoints.header().manifest.settings["agent"]["imitation_margin"] == 0.75
    assert saved_settings(RunFolder(RELEASED / "branched/run")).agent.imitation_margin == 2.5  # It has its own.
    assert saved_settings(RunFolder(RELEASED / "sac/run")).agent.kind == "sac"  # It does not read the setting.


def test_only_a_config_of_format_1_keeps_the_later_switches_off():
    chosen = {"run.preset": "control"}
    assert upgrade_config(chosen | {"format": 1}, "it")["agent.normalize_rewards"] is False
    assert upgrade_config(chosen | {"format": 1, "replay.hindsight": True}, "it")["replay.hindsight"] is True
    assert upgrade_config(chosen | {"format": 2}, "it") == upgrade_config(chosen, "it") == chosen


def test_a_newer_format_is_refused_with_the_remedy(tmp_path):
    newer = {"format": FORMAT + 1}
    (tmp_path / "run.json").write_text(json.dumps(newer))
    readers = [
        lambda: upgrade_manifest(newer),
        lambda: upgrade_checkpoint(newer, "it"),
        lambda: upgrade_config(newer, "it"),
        RunFolder(tmp_path).label,
    ]
    for read in readers:
        with pytest.raises(NewerFormatError, match="has format 3, and this apex reads up to 2: upgrade apex"):
            read()


def test_a_folder_of_format_1_is_not_rewritten_by_one_who_merely_joins_its_run(tmp_path):
    """Its learner may be live, and of a version that would refuse a newer run.json."""
    shutil.copy(FIRST_RUN / "run.json", tmp_path)
    folder = RunFolder(tmp_path)
    folder.adopt(folder.label())
    assert (tmp_path / "run.json").read_bytes() == (FIRST_RUN / "run.json").read_bytes()


def test_an_actor_joins_a_live_run_of_format_1(store, name):
    stored = stored_manifest(FIRST_RUN / "checkpoints/last.safetensors")
    as_written = replace(RunManifest.from_json(json.dumps(stored)), settings=stored["settings"])
    learner = claim(create_run(store, name), LEARNER)
    learner.publish({"manifest": json.dumps(stored), "revision": as_written.revision})
    joined = []

    def role(run):
        ProgressClient(run).poll()
        joined.append(run.manifest.settings["agent"]["kind"])

    join_run(RunAddress(store.url, name, wait=0), threading.Event(), role)

    assert joined == ["dqn"]
