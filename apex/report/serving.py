"""Serves one page on loopback, to the user who runs this process."""

import os
import socket
import sys
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from apex.errors import UsageError
from apex.report.page import render_page

_LOCAL_NAMES = ("127.0.0.1", "localhost")
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_UID, _INODE = 7, 9
"""Columns of /proc/net/tcp."""

Address = tuple[str, int]


def is_own_connection(client: Address, server: Address) -> bool:
    """Whether the client's end of a connection on loopback belongs to this user.

    Root counts too, since it can read the run's folder anyway, and relays the connections of some virtual machines.
    """
    if sys.platform == "linux":
        return _owner_of_socket(client, server) in (os.geteuid(), 0)
    return _is_held_by_own_process(client, server)


def _owner_of_socket(local: Address, remote: Address) -> int | None:
    """Look a socket's user up in Linux's tables. Unlike a process's own list, they include an SSH tunnel's end."""
    for table, prefix in (("tcp", b""), ("tcp6", _IPV4_IN_IPV6)):
        ends = [_as_in_table(prefix + socket.inet_aton(host), port) for host, port in (local, remote)]
        with suppress(FileNotFoundError):  # IPv6 may be turned off.
            for line in Path("/proc/net", table).read_text().splitlines():
                cells = line.split()
                if cells[1:3] == ends and cells[_INODE] != "0":  # A closed socket has no inode, and shows as root's.
                    return int(cells[_UID])
    return None


def _as_in_table(host: bytes, port: int) -> str:
    words = array("I", host)
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"


def _is_held_by_own_process(local: Address, remote: Address) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().effective == os.geteuid():
                for connection in process.net_connections("tcp4"):
                    if (connection.laddr, connection.raddr) == (local, remote):
                        return True
    return False


class PageServer(ThreadingHTTPServer):
    """Serves the live page from a thread of its own. `data` takes the version of the charts that the page has."""

    def __init__(self, port: int, data: Callable[[str], bytes]) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UsageError(
                f"cannot serve on port {port} ({os.strerror(error.errno or 0)}): try another --port"
            ) from None
        self.data = data
        self.url = f"http://127.0.0.1:{self.server_port}/"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 30

    def do_GET(self) -> None:
        # Another site could point a name of its own at this address, and then read the page.
        if self.headers.get("Host", "").partition(":")[0] not in _LOCAL_NAMES:
            return self.send_error(HTTPStatus.FORBIDDEN, "open this page as 127.0.0.1 or localhost")
        if not is_own_connection(self.client_address, self.connection.getsockname()):
            return self.send_error(HTTPStatus.FORBIDDEN, "only the user who started apex monitor may see this page")
        url = urlsplit(self.path)
        if url.path == "/":
            kind, body = "text/html; charset=utf-8", render_page()
        elif url.path == "/data.json":
            kind, body = "application/json", self.server.data(url.query.removeprefix("charts="))
        else:
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)
        return None

    def log_message(self, *arguments: object) -> None:
        """The terminal shows the run's progress, not requests."""
