import os
import socket
import subprocess
import sys
import urllib.request

import pytest

from apex.report import serving
from apex.report.serving import PageServer

NOBODY = 65534


@pytest.fixture
def server():
    with PageServer(0, lambda version: b"the run") as server:
        yield server
        server.shutdown()


def status_line(connection):
    with connection:
        connection.sendall(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n")
        return connection.makefile("rb").read().partition(b"\r\n")[0].decode()


def test_the_owner_sees_the_page(server):
    assert urllib.request.urlopen(server.url + "data.json").read() == b"the run"
    assert urllib.request.urlopen(server.url + "?a=1").read().startswith(b"<!doctype html>")


def test_the_owner_sees_the_page_through_a_socket_that_takes_both_kinds_of_address(server):
    try:
        connection = socket.create_connection(("::ffff:127.0.0.1", server.server_port))
    except OSError:
        pytest.skip("there is no IPv6")
    assert " 200 " in status_line(connection)


@pytest.mark.skipif(os.geteuid() != 0 or sys.platform != "linux", reason="only root can act as another user")
def test_another_user_is_refused(server):
    script = f"""
import os, socket
os.setuid({NOBODY})
connection = socket.socket()
connection.connect(("127.0.0.1", {server.server_port}))
connection.sendall(b"GET /data.json HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n")
print(connection.makefile("rb").read())
"""
    answer = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert " 403 " in answer and "the run" not in answer


def test_without_linuxs_tables_a_connection_is_looked_for_among_the_users_processes(server, monkeypatch):
    monkeypatch.setattr(serving.sys, "platform", "darwin")
    assert " 200 " in status_line(socket.create_connection(server.server_address))
    assert not serving.is_own_connection(("127.0.0.1", 1), server.server_address)
