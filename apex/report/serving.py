"""Serves one page on loopback."""

import os
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from apex.errors import UsageError

_LOCAL_NAMES = ("127.0.0.1", "localhost")
_WAITING = '<!doctype html><meta http-equiv="refresh" content="2"><title>apex</title><p>Waiting for the run.</p>'


class PageServer(ThreadingHTTPServer):
    """Set `page` to change what it shows."""

    def __init__(self, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UsageError(
                f"cannot serve on port {port} ({os.strerror(error.errno or 0)}): try another --port"
            ) from None
        self.page = _WAITING
        self.url = f"http://127.0.0.1:{self.server_port}/"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 30

    def do_GET(self) -> None:
        # Another site could point a name of its own at this address, and then read the page.
        if self.headers.get("Host", "").partition(":")[0] not in _LOCAL_NAMES:
            return self.send_error(HTTPStatus.FORBIDDEN, "open this page as 127.0.0.1 or localhost")
        if self.path != "/":
            return self.send_error(HTTPStatus.NOT_FOUND)
        body = self.server.page.encode(errors="replace")
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)
        return None

    def log_message(self, *arguments: object) -> None:
        """The terminal shows the run's progress, not requests."""
