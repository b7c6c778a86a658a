import secrets

import pytest

from apex.store.connection import Store
from apex.store.server import local_server
from tests.support.processes import Commands
from tests.support.servers import RestartableServer


@pytest.fixture(scope="session")
def url():
    """A real server that the tests of one process share. Each test uses a name of its own on it."""
    with local_server() as server:
        yield server.url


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


@pytest.fixture
def apex(tmp_path, url, name):
    """Runs apex commands as real processes, in a scratch folder, against the shared server."""
    commands = Commands(tmp_path, url, name)
    yield commands
    commands.kill_all()
    for process in commands.started:
        print(f"--- {process.popen.args[3:]}\n{process.output}")
