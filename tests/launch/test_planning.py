import subprocess
import sys
import threading
from unittest import mock

import pytest

from apex.config.sources import Overrides, to_toml
from apex.errors import UsageError
from apex.launch import planning
from apex.run.connecting import RunAddress
from apex.run.folder import Label, RunFolder
from tests.support.runs import create_run


@pytest.fixture
def resolve():
    with mock.patch.object(planning, "resolve", wraps=planning.resolve) as spy:
        yield spy


def on_server(overrides, spec, folder, store, name):
    address = RunAddress(store.address, name, 0)
    return planning.plan_on_server(overrides, spec, folder, store, address, threading.Event())


def test_a_new_run_is_resolved_once(resolve, store, name, tmp_path):
    overrides, folder = Overrides.load(), RunFolder(tmp_path)
    spec = planning.plan_offline(overrides, folder)
    assert on_server(overrides, spec, folder, store, name) is spec
    assert resolve.call_count == 1


def test_a_run_of_clients_waits_for_the_server_but_its_mistakes_do_not(resolve):
    assert planning.plan_offline(Overrides.load(assignments=["env.id=remote"]), None) is None
    assert not resolve.called
    with pytest.raises(UsageError, match=r"replay\.alpha"):
        planning.plan_offline(Overrides.load(assignments=["env.id=remote", "replay.alpha=-1"]), None)


def test_a_folder_without_a_config_goes_on_from_the_servers_settings(store, name, tmp_path):
    run = create_run(store, name, "agent.gamma=0.5")
    overrides, folder = Overrides.load(), RunFolder(tmp_path)
    folder.adopt(Label(run.manifest.id, 0.0, name, store.address))
    spec = on_server(overrides, planning.plan_offline(overrides, folder), folder, store, name)
    assert (spec.settings.agent.gamma, spec.sources["agent.gamma"]) == (0.5, "stored run")


def test_a_config_that_differs_from_the_servers_run_is_refused(store, name, tmp_path):
    run = create_run(store, name, "agent.gamma=0.5")
    overrides, folder = Overrides.load(), RunFolder(tmp_path)
    folder.adopt(Label(run.manifest.id, 0.0, name, store.address))
    folder.config.write_text(to_toml(planning.plan(overrides).settings))
    with pytest.raises(UsageError, match=r"agent\.gamma from 0\.5 to 0\.99"):
        on_server(overrides, planning.plan_offline(overrides, folder), folder, store, name)


def test_apex_config_shows_what_a_resume_would_have(tmp_path):
    folder = RunFolder(tmp_path)
    folder.adopt(Label("id", 0.0, "run", ""))
    folder.config.write_text(to_toml(planning.plan(Overrides.load(assignments=["agent.gamma=0.5"])).settings))
    command = [sys.executable, "-m", "apex", "config", f"--out={tmp_path}", "--seed=4", "--allow-change=run.seed"]
    printed = subprocess.check_output(command, text=True).splitlines()
    assert {"gamma = 0.5  # stored run", "seed = 4  # option"} <= set(printed)
