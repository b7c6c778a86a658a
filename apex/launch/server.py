"""`apex server`: a Redis set up for replay, in the foreground."""

import ipaddress
import logging
import os
import re
import secrets
import socket
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from apex.core.files import try_lock, writing
from apex.errors import StoreError, UsageError
from apex.store.address import ROOT
from apex.store.connection import Store
from apex.store.rdb import RdbSaver, serving_rdb
from apex.store.server import had_server, saving_config, saving_into

log = logging.getLogger(__name__)

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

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
    """Serve until `stop` is set. Without a `password_file`, only this user's processes on this machine get in."""
    address = _parse_address(bind)
    if not (password_file or address.is_loopback):
        raise UsageError(f"anyone who can reach {bind} could read and change the runs: add --password-file FILE")
    dump = (folder or Path("runs", f".server-{port}")) / "dump.rdb"
    config = saving_config(dump) | {"port": str(port), "bind": str(address)}
    config["requirepass"] = _read_password(password_file) if password_file else secrets.token_hex(32)
    if max_memory:
        config["maxmemory"] = str(_parse_size(max_memory))
    _refuse_foreign_dump(dump)
    with ExitStack() as stack:
        claim = stack.enter_context(_claim(dump.parent, str(address), port))
        lock = stack.enter_context(saving_into(dump.parent, stop.is_set))
        _check_port(str(address), port)
        noted_as = None if password_file else (str(address), port)
        server = stack.enter_context(serving_rdb(dump, config, lock=lock, noted_as=noted_as))
        saver = RdbSaver(server, dump, save_every)
        log.info("ready; saving to %s", dump)
        _say_how_to_join(address, port, has_password=bool(password_file))
        while not stop.wait(0.1):
            saver.step()
        claim.close()  # From now on, a successor waits for the last save.
        saver.finish()
        log.info("saved to %s", dump)


def _claim(folder: Path, bind: str, port: int) -> BinaryIO:
    """Make the folder, and lock it. A second `apex server` is refused, and does not wait for this one to end."""
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if claim := try_lock(folder / ".serving.lock"):
        return claim
    _check_port(bind, port)  # The likelier mistake.
    raise UsageError(f"another `apex server` saves into {folder}: choose another --dir")


def _refuse_foreign_dump(dump: Path) -> None:
    """Refuse to replace another Redis's dump.rdb, which is the name that every Redis gives its file."""
    if had_server(dump.parent) or not dump.exists():
        return
    with serving_rdb(dump, {}, private=True) as server, closing(Store(server.url)) as store:
        has_keys = b"keys=" in store.call("INFO", "keyspace")
        if has_keys and next(store.scan(f"{ROOT}*"), None) is None:
            raise UsageError(f"{dump} is from another Redis, and holds nothing of apex: choose another --dir")


def _say_how_to_join(address: Address, port: int, *, has_password: bool) -> None:
    host = f"[{address}]" if address.version == 6 else str(address)
    host = socket.gethostname() if address.is_unspecified else host
    url = f"redis://{':PASSWORD@' if has_password else ''}{host}:{port}"
    where = "on this machine" if address.is_loopback else "on any host"
    if not has_password:
        log.info("only you can connect; to let others in, add --password-file FILE")
    log.info("to add an actor %s: APEX_REDIS_URL=%s apex actor", where, url)


def _read_password(path: Path) -> str:
    try:
        password = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text") from None
    if not password:
        raise UsageError(f"{path} is empty: write the password into it")
    return password


def _parse_address(bind: str) -> Address:
    try:
        return ipaddress.ip_address("127.0.0.1" if bind == "localhost" else bind)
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
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)i?b?", text.lower())
    if not match:
        raise UsageError(f"{text!r} is not a size: write it like 500mb or 8gb")
    return int(float(match[1]) * _BYTES[match[2]])
