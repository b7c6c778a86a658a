import threading

import pytest

from apex.store.connection import Store
from apex.store.errors import StoreError, UnreachableError
from apex.store.server import find_server, local_server, saving_config


def test_a_missing_server_is_an_error_that_says_how_to_start_one(tmp_path):
    with pytest.raises(UnreachableError, match="apex server"):
        Store(f"unix://{tmp_path}/none.sock").call("PING")


def test_a_patient_store_waits_for_the_server_and_says_so(own_server, caplog):
    own_server.stop()
    starter = threading.Timer(0.3, own_server.restart)
    starter.start()
    assert Store(own_server.url, patience=60).call("PING") == b"PONG"
    starter.join()
    assert "waiting for Redis" in caplog.text


def test_a_wrong_password_is_not_waited_out():
    with local_server({"requirepass": 'a "b" \\c'}) as server:
        assert Store(server.url).call("PING") == b"PONG"
        with pytest.raises(StoreError, match="refused the login") as refusal:
            Store(server.url.partition("?")[0] + "?password=hunter2", patience=float("inf")).call("PING")
    assert "hunter2" not in str(refusal.value)


def test_an_error_in_a_pipeline_leaves_no_reply_for_the_next_command(store):
    with pytest.raises(StoreError, match="refused a command"):
        store.pipeline([("NO-SUCH-COMMAND",), ("ECHO", "stale")])
    assert store.call("ECHO", "fresh") == b"fresh"


def test_a_private_server_takes_no_snapshots_evicts_nothing_and_has_no_port(store):
    config = {name: store.call("CONFIG", "GET", name)[1] for name in ("save", "maxmemory-policy", "port")}
    assert config == {"save": b"", "maxmemory-policy": b"noeviction", "port": b"0"}


def test_without_a_recent_server_the_error_gives_the_command_that_installs_one(tmp_path, monkeypatch):
    old = tmp_path / "redis-server"
    old.write_text("#!/bin/sh\necho Redis server v=6.0.16\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    with pytest.raises(StoreError, match=r"version 7 or later: run `.*install"):
        find_server()


def test_a_server_that_cannot_save_says_so_and_still_stops(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    with local_server(saving_config(folder / "dump.rdb", 3600)) as server:
        folder.rmdir()
        with pytest.raises(StoreError, match="could not save"):
            server.shut_down(save=True)
    with pytest.raises(UnreachableError):
        Store(server.url).call("PING")


def test_a_server_is_ready_only_once_it_has_loaded_its_snapshot(tmp_path):
    with local_server(saving_config(tmp_path / "dump.rdb", None)) as server:
        Store(server.url).pipeline([("SET", number, bytes(range(256)) * 8) for number in range(50)])
        server.shut_down(save=True)
    slow = {"key-load-delay": "10000", "loading-process-events-interval-bytes": "1024"}
    with local_server(saving_config(tmp_path / "dump.rdb", None) | slow) as server:
        assert Store(server.url).call("DBSIZE") == 50
