import random
import threading
from contextlib import closing

import pytest
import trustme

from apex.errors import StoreError, UnreachableError
from apex.store.connection import Request, Store
from apex.store.installer import find_server
from apex.store.server import LocalServer, has_server, saving_config, saving_into
from tests.support.servers import Proxy, free_port


def test_a_missing_server_is_an_error_that_says_how_to_start_one(tmp_path):
    with pytest.raises(UnreachableError, match="apex server"):
        Store(f"unix://{tmp_path}/none.sock").call("PING")


def test_a_patient_store_waits_for_the_server_and_says_so(own_server, caplog):
    own_server.stop()
    starter = threading.Timer(0.3, own_server.restart)
    starter.start()
    simulators_generator = random.getstate()
    assert Store(own_server.url, retry_timeout=60).call("PING") == b"PONG"
    starter.join()
    assert random.getstate() == simulators_generator
    assert "waiting for Redis" in caplog.text


def test_a_wrong_password_is_not_waited_out():
    with LocalServer({"requirepass": 'a "b" \\c'}) as server:
        assert Store(server.url).call("PING") == b"PONG"
        with pytest.raises(StoreError, match="refused the login") as refusal:
            Store(server.url.partition("?")[0] + "?password=hunter2", retry_timeout=float("inf")).call("PING")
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
    with pytest.raises(StoreError, match=r"version 7 or later, and APEX_NO_INSTALL forbids .*: run `.*install"):
        find_server()


def test_a_server_is_ready_only_once_it_has_loaded_its_snapshot(tmp_path):
    with LocalServer(saving_config(tmp_path / "dump.rdb")) as server:
        Store(server.url).pipeline([("SET", number, bytes(range(256)) * 8) for number in range(50)])
    slow = {"key-load-delay": "10000", "loading-process-events-interval-bytes": "1024"}
    with LocalServer(saving_config(tmp_path / "dump.rdb") | slow) as server:
        assert Store(server.url).call("DBSIZE") == 50


@pytest.mark.parametrize("scheme", ["redis", "rediss"])
def test_a_transfer_may_outlast_the_timeout_in_both_directions(scheme, tmp_path):
    authority, port, pem = trustme.CA(), free_port(), tmp_path / "server.pem"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = {"tls-port": str(port), "tls-cert-file": str(pem), "tls-key-file": str(pem), "tls-auth-clients": "no"}
    config, query = (tls, f"?ssl_ca_certs={tmp_path}/ca.pem") if scheme == "rediss" else ({"port": str(port)}, "")
    with LocalServer(config | {"bind": "127.0.0.1"}), closing(Proxy(port)) as proxy:
        proxy.bytes_per_second, message = 2e6, bytes(range(256)) * 12_000
        store = Store(proxy.url.replace("redis", scheme) + query, reply_timeout=1)
        assert store.call("ECHO", message) == message


def test_a_transfer_may_lie_in_a_proxys_buffers_for_longer_than_the_timeout(own_server):
    with closing(Proxy(own_server.port)) as proxy:
        store = Store(proxy.url, retry_timeout=30, reply_timeout=0.2)
        store.call("PING")
        store.retry_timeout, proxy.bytes_per_second = 0, 5e5
        assert store.call("EXISTS", bytes(250_000)) == 0


def test_silence_after_a_large_transfer_still_times_out(own_server):
    store = Store(own_server.url, reply_timeout=0.2)
    with pytest.raises(UnreachableError, match="Timeout"):
        store.call("BLPOP", bytes(140_000), 0)


def test_more_than_a_hundred_round_trips_may_be_open_at_once(store):
    answers = [store.start([Request([("ECHO", number)], lambda replies: int(replies[0]))]) for number in range(130)]
    assert [answer() for answer in answers] == [[number] for number in range(130)]


def test_a_folder_is_free_as_soon_as_its_server_has_ended(tmp_path):
    with saving_into(tmp_path) as lock, LocalServer(private=True, lock=lock):
        assert has_server(tmp_path)
    assert not has_server(tmp_path)
