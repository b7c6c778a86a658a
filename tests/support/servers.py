"""Servers and networks that fail on purpose, all on this machine."""

import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress

from apex.store.connection import Store
from apex.store.server import LocalServer, loading_config

_PORTS = range(25_000, 32_000)
_MOST_CLAIMS = 50
"""Older ones are given up, so that a long session does not run out of descriptors."""
_claims = []


def free_port(count=1):
    """The first of `count` ports in a row that nothing listens on, and that nothing will take before the caller does.

    A port that the kernel chooses may go to any outgoing connection while the test's server is yet to start, or is
    restarting. So these lie below the kernel's range, and a UDP socket on each keeps other test processes away.
    """
    while True:
        first = secrets.choice(_PORTS)
        with suppress(OSError), ExitStack() as claims:
            for port in range(first, first + count):
                claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
                socket.create_server(("127.0.0.1", port)).close()
            _claims.append(claims.pop_all())
            if len(_claims) > _MOST_CLAIMS:
                _claims.pop(0).close()
            return first


class RestartableServer:
    def __init__(self, folder):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.snapshot = folder / "server.rdb"
        self._start()

    def call(self, *command):
        store = Store(self.url)
        try:
            return store.call(*command)
        finally:
            store.close()

    def restart(self, *, empty=False):
        """Comes back with its last snapshot, or with nothing."""
        self.stop()
        if empty:
            self.snapshot.unlink(missing_ok=True)
        self._start()

    def stop(self):
        if self._server:
            self._server.close()
            self._server = None

    def _start(self):
        self._server = LocalServer({"port": str(self.port), "bind": "127.0.0.1", **loading_config(self.snapshot)})
        self._server.wait_until_ready()


class Proxy:
    """Stands before a server's port. It can be slow, or lose the reply to a script or a pop that has been run."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes_per_second = float("inf")
        self.lose_every = 0
        self.lost = 0
        self._scripts = 0
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)  # A slow link holds little.
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    client.close()
                    continue
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                doomed = threading.Event()
                threading.Thread(target=self._requests, args=(client, server, doomed), daemon=True).start()
                threading.Thread(target=self._replies, args=(client, server, doomed), daemon=True).start()

    def _requests(self, client, server, doomed):
        with suppress(OSError):
            while data := client.recv(1 << 16):
                if b"EVALSHA" in data[:40] or b"BLMPOP" in data[:40]:
                    self._scripts += 1
                    if self.lose_every and self._scripts % self.lose_every == 0:
                        doomed.set()
                self._pass_on(data, server)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def _replies(self, client, server, doomed):
        with suppress(OSError):
            while (data := server.recv(1 << 16)) and not doomed.is_set():
                self._pass_on(data, client)
        self.lost += doomed.is_set()
        with suppress(OSError), client, server:
            client.shutdown(socket.SHUT_RDWR)

    def _pass_on(self, data, end):
        time.sleep(len(data) / self.bytes_per_second)
        end.sendall(data)
