import gc
import os
import secrets
import sys
from contextlib import closing
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads. Its idle threads would spin, in hundreds of processes.

import pytest

from apex.jit.cache import find_compiler
from apex.store.connection import Store
from apex.store.installer import find_server
from apex.store.server import LocalServer
from tests.support.cluster import Cluster
from tests.support.processes import Commands
from tests.support.servers import RestartableServer


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The long tests go first, so that no core idles at the end."""
    for item in items:
        if "compiler" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900))
    items.sort(key=_expected_length, reverse=True)


def pytest_collection_finish():
    """Keep all that has been imported out of garbage collection, which would stall a test to go through it."""
    gc.freeze()


def _expected_length(item):
    if "compiler" in item.fixturenames or item.path.parent.name == "cuda":
        return 2
    return 1 if item.path.parent.name == "system" else 0


@pytest.fixture(scope="session")
def url():
    """A real server that the tests of one process share. Each test uses a name of its own on it."""
    with LocalServer() as server:
        yield server.url


@pytest.fixture(autouse=True)
def denormals():
    """A test that builds a learner or an actor in this process turns them off for the whole thread."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture
def name():
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def store(url):
    store = Store(url)
    yield store
    store.close()


@pytest.fixture
def own_server(tmp_path):
    """A server for a test that restarts, fills or reconfigures it."""
    server = RestartableServer(tmp_path)
    yield server
    server.stop()


NEWER_SERVERS = [pytest.param(server, marks=pytest.mark.full) for server in ("redis-server-8", "valkey-server-9")]


@pytest.fixture(params=["redis-server-7.0", *NEWER_SERVERS])
def each_server(request, monkeypatch):
    """Servers that start during the test are of this kind. scripts/test.sh installs them."""
    folder = Path(sys.prefix, "servers", request.param, "bin")
    if not folder.exists():
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="session", autouse=True)
def users_compiler(tmp_path_factory):
    """Only the tests that ask for `compiler` compile, and none touches the user's cache or installs a server."""
    found, server = find_compiler(), Path(find_server()).parent
    os.environ.update(PATH=f"{os.environ['PATH']}{os.pathsep}{server}", APEX_NO_INSTALL="1")
    os.environ.pop("APEX_REDIS_URL", None)  # A test that names no server must not find the user's.
    os.environ.pop("APEX_RUN", None)
    os.environ.update(CXX="no-compiler", XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")))
    os.environ.update(XDG_STATE_HOME=str(tmp_path_factory.mktemp("state")))
    return found


@pytest.fixture
def compiler(users_compiler, monkeypatch):
    """The C++ compiler, and a cache that lasts from one run of the tests to the next."""
    if not users_compiler:
        pytest.skip("there is no C++ compiler")
    monkeypatch.setenv("CXX", users_compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path(sys.prefix, "test-cache")))


@pytest.fixture
def cluster():
    with closing(Cluster()) as cluster:
        yield cluster


@pytest.fixture
def apex(tmp_path, url, name):
    """Runs apex commands as real processes, in a scratch folder, against the shared server."""
    commands = Commands(tmp_path, url, name)
    yield commands
    commands.kill_all()
    for process in commands.started:
        print(f"--- {process.popen.args[3:]}\n{process.output}")
