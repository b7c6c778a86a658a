"""`apex server` lets in only its owner, saves by itself, and says truly what it has saved."""

import os
import signal
import stat
import sys
from contextlib import closing

import pytest
import redis

from apex.client import Client, RefusedError, server_notes
from apex.errors import StoreError
from apex.store.connection import Store
from apex.store.server import LocalServer, saving_config
from tests.support.processes import wait_for
from tests.support.servers import free_port

SPACE = {"type": "Discrete", "n": 2}


class Server:
    """An `apex server` on a free port, and its owner's connection, which outlasts restarts."""

    def __init__(self, apex):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.store = Store(self.url, retry_timeout=30)
        self.dump = apex.folder / "runs" / f".server-{self.port}" / "dump.rdb"
        self._apex = apex

    def start(self, *arguments, **options):
        self.process = self._apex.start("server", f"--port={self.port}", *arguments, **options)
        self.process.says("ready")

    def redis_pid(self):
        (info,) = self.store.primaries().values()
        return int(info["process_id"])

    def stop(self, code=143):
        self.process.signal(signal.SIGTERM)
        return self.process.ends(code)


@pytest.fixture
def server(apex):
    with closing((server := Server(apex)).store):
        yield server


def start_episode(url):
    with Client(url, observation_space=SPACE, action_space=SPACE) as client:
        client.start(0).action(timeout=0.1)


def test_only_the_owner_gets_in_and_needs_no_password(server, apex, monkeypatch):
    server.start()
    assert server.store.call("SET", "apex:key", 1) == b"OK"
    assert Store(f"redis://localhost:{server.port}/0").call("GET", "apex:key") == b"1"
    with pytest.raises(TimeoutError, match="an actor"):
        start_episode(server.url)
    assert "cannot listen" in apex.run("server", f"--port={server.port}", code=1)
    assert "another `apex server`" in apex.run("server", f"--port={free_port()}", f"--dir={server.dump.parent}", code=2)
    (note,) = server_notes().glob(f"*-{server.port}-*")
    assert stat.S_IMODE(note.stat().st_mode) == 0o600

    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", server.port, protocol=2).get("apex:key")
    monkeypatch.setenv("XDG_STATE_HOME", str(apex.folder / "another-user"))
    with pytest.raises(StoreError, match="only the user who started it"):
        Store(server.url).call("GET", "apex:key")
    with pytest.raises(RefusedError):
        start_episode(server.url)
    server.stop()
    assert not note.exists()


def test_the_password_goes_to_no_other_server_on_that_port(server):
    server.start()
    server.store.call("PING")
    (note,) = server_notes().glob(f"*-{server.port}-*")
    left_by_a_crash = note.read_text()
    server.stop()
    note.write_text(left_by_a_crash)
    with LocalServer({"port": str(server.port), "bind": "127.0.0.1"}):
        assert b"cmdstat_auth" not in server.store.call("INFO", "commandstats")


@pytest.mark.full
def test_it_saves_by_default_and_a_kill_costs_only_what_came_after_the_last_save(server, apex):
    server.start()
    assert f"saving to {server.dump.relative_to(apex.folder)}" in server.process.output
    server.store.call("SET", "apex:stopped", 1)
    os.kill(server.redis_pid(), signal.SIGTERM)  # A scheduler signals every process at once.
    assert "saved to" in server.stop()
    assert stat.S_IMODE(server.dump.stat().st_mode) == 0o600

    server.start()
    server.store.call("SET", "apex:killed", 2)
    wait_for(lambda: b"apex:killed" in server.dump.read_bytes(), "a periodic save")
    os.kill(server.redis_pid(), signal.SIGKILL)
    assert "killed by SIGKILL. What it took in since its last save" in server.process.ends(1)
    server.start()
    assert server.store.call("MGET", "apex:stopped", "apex:killed") == [b"1", b"2"]


@pytest.mark.parametrize("has_earlier_save", [False, True])
def test_a_save_that_fails_is_never_called_saved(server, has_earlier_save):
    limited = ["sh", "-c", 'ulimit -f 16; exec "$@"', "sh", sys.executable, "-m", "apex"]
    server.start("--save-every=0.1", program=limited)
    if has_earlier_save:
        server.store.call("SET", "apex:small", 1)
        wait_for(server.dump.exists, "a save")
    server.store.call("SET", "apex:large", os.urandom(1 << 20))
    server.process.says("the server goes on")
    assert server.store.call("SET", "apex:still-writable", 1) == b"OK"
    output = server.stop(code=1)
    assert "saved to" not in output and "File too large" in output.splitlines()[-1]
    assert ("since its last save" in output) == server.dump.exists() == has_earlier_save


@pytest.mark.parametrize("key", ["apex:run:key", "someone:else"])
def test_a_dump_that_is_found_in_the_folder_is_loaded_only_if_it_is_of_apex(server, apex, key):
    dump = apex.folder / "dump.rdb"
    with LocalServer(saving_config(dump)) as writer:
        Store(writer.url).call("SET", key, 1)
    if key.startswith("apex:"):
        server.start("--dir=.")
        assert server.store.call("GET", key) == b"1"
    else:
        before = dump.stat()
        assert "is from another Redis" in apex.run("server", f"--port={server.port}", "--dir=.", code=2)
        assert dump.stat().st_mtime_ns == before.st_mtime_ns
