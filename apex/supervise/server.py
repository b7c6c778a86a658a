"""`apex server`: a Redis set up for replay, in the foreground."""

import ipaddress
import logging
import os
import re
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

from apex.errors import StoreError, UsageError
from apex.store.rdb import serving_rdb
from apex.store.server import LocalServer, saving_config, saving_into

log = logging.getLogger(__name__)

_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def run_server(
    stop: threading.Event,
    *,
    port: int,
    bind: str,
    password_file: Path | None,
    folder: Path | None,
    max_memory: str | None,
    save_every: float | None,
) -> None:
    config = {"port": str(port), "bind": bind}
    if password_file:
        config["requirepass"] = _read_password(password_file)
    elif not _is_loopback(bind):
        raise UsageError(f"anyone who can reach {bind} could read and change the runs: add --password-file FILE")
    if max_memory:
        config["maxmemory"] = str(_parse_size(max_memory))
    if save_every and not folder:
        raise UsageError("--save-every needs --dir, the folder to save to")
    with ExitStack() as stack:
        lock = stack.enter_context(saving_into(folder, stop.is_set)) if folder else None
        _check_port(bind, port)
        if folder:
            config |= saving_config(folder / "dump.rdb", save_every)
        server = stack.enter_context(
            serving_rdb(folder / "dump.rdb", config, lock=lock) if folder else LocalServer(config)
        )
        host = socket.gethostname() if bind in ("0.0.0.0", "::") else f"[{bind}]" if ":" in bind else bind
        url = f"redis://{':PASSWORD@' if password_file else ''}{host}:{port}"
        log.info("ready; %s", f"saving to {folder}" if folder else "nothing is saved to disk without --dir")
        where = "on this machine" if _is_loopback(bind) else "on any host"
        log.info("to add an actor %s: APEX_REDIS_URL=%s apex actor", where, url)
        while not stop.wait(0.25):
            server.check_alive()
        if folder:
            server.shut_down(save=True)
            log.info("saved to %s", folder)


def _read_password(path: Path) -> str:
    try:
        password = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text") from None
    if not password:
        raise UsageError(f"{path} is empty: write the password into it")
    return password


def _is_loopback(bind: str) -> bool:
    try:
        return bind == "localhost" or ipaddress.ip_address(bind).is_loopback
    except ValueError:
        raise UsageError(f"--bind takes an IP address, such as 127.0.0.1 or 0.0.0.0, not {bind!r}") from None


def _check_port(bind: str, port: int) -> None:
    try:
        socket.create_server((bind, port), family=socket.AF_INET6 if ":" in bind else socket.AF_INET).close()
    except OSError as error:
        raise StoreError(
            f"cannot listen on {bind} port {port} ({os.strerror(error.errno or 0)}): try another --port"
        ) from None


def _parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)i?b?", text.lower())):
        raise UsageError(f"{text!r} is not a size: write it like 500mb or 8gb")
    return int(float(match[1]) * _BYTES[match[2]])
