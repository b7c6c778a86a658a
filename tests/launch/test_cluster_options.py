import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest

import apex
from apex.errors import ApexError, StoreError, UsageError
from apex.launch.sbatch import sbatch_options
from apex.launch.slurm import slurm
from apex.store.connection import Store
from apex.store.private_server import PrivateServer
from apex.store.server import network_url, network_url_file


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"on": "slrum"}, "the nearest valid name is 'slurm'"),
        ({"on_options": {"nodes": 2}}, "add --on ray or --on slurm"),
        ({"on": "ray", "serial": True}, "a serial run is one process"),
        ({"on": "ray", "redis": "redis://127.0.0.1:1"}, "must have a password"),
        ({"on": "slurm", "redis": "redis://127.0.0.1:1"}, "must have a password"),
        ({"on": "ray", "on_options": {"cpu": 2}}, "the nearest valid name is 'cpus'"),
        ({"on": "ray", "on_options": {"nodes": 0}}, "nodes=0 is wrong"),
        ({"on": "slurm", "on_options": {"time": "4h"}}, "not one of Slurm's times"),
        ({"on": "slurm", "on_options": {"output": "log"}}, "sets sbatch's --output itself"),
        ({"on": "slurm", "on_options": {"N": 2}}, "not a long option"),
    ],
)
def test_bad_options_are_refused_before_anything_is_made(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        apex.train("CartPole-v1", out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("time", "margin"), [(2, 30), ("4:00", 60), ("0:08:00", 120), ("0-0:10", 150), ("1-12", 300)])
def test_a_job_is_warned_in_time_to_save_and_a_short_one_keeps_most_of_its_time(time, margin):
    assert sbatch_options({"time": time})["signal"] == f"B:USR2@{margin}"


@pytest.mark.parametrize(
    ("given", "exclusive", "memory"),
    [
        ({}, True, 0),
        ({"mem": "8G"}, True, "8G"),
        ({"cpus_per_task": 4}, None, None),
        ({"exclusive": False}, None, None),
    ],
)
def test_a_job_takes_whole_nodes_unless_it_names_its_size(given, exclusive, memory):
    options = sbatch_options(given)
    assert (options.get("exclusive"), options.get("mem")) == (exclusive, memory)


def test_a_private_server_on_a_port_has_a_password_that_only_the_folders_owner_can_read(tmp_path):
    server = PrivateServer(tmp_path, None, "127.0.0.1")
    try:
        for url in (server.wait_for_url(threading.Event()), network_url(tmp_path)):
            with closing(Store(url)) as store:
                store.check_server()
        assert network_url_file(tmp_path).stat().st_mode & 0o777 == 0o600
        without_password = f"redis://127.0.0.1:{urlsplit(server.network_url).port}"
        with closing(Store(without_password)) as store, pytest.raises(StoreError, match="refused the login"):
            store.check_server()
    finally:
        server.close(save=True)
    assert not network_url_file(tmp_path).exists()


def test_a_command_that_ends_its_own_job_may_be_terminated_with_it_and_no_other_may():
    terminated = "sh", "-c", "kill -TERM $$"
    assert slurm(*terminated, ends_this_job=True) == ""
    with pytest.raises(ApexError, match="failed: status -15"):
        slurm(*terminated)
    with pytest.raises(ApexError, match="failed: Requested operation is presently disabled"):
        slurm("sh", "-c", "echo Requested operation is presently disabled >&2; exit 1", ends_this_job=True)
