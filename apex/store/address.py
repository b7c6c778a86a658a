"""Where data lies: the URL of a Redis server, and the names of the keys on it. No other module builds a key."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis.connection import parse_url

from apex.core.files import absolute
from apex.errors import UsageError

DEFAULT_URL = "redis://127.0.0.1:6379"

_OPTIONS = {"db", "username", "password", "socket_timeout", "socket_connect_timeout"}
_TLS_FILES = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}
_TLS_OPTIONS = {*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname"}

ROOT = "apex:"
MAX_NAME_LENGTH = 200
REPLAY_PATTERN = f"{ROOT}*:replay"
"""Matches the one key that every run and every bare replay has."""

_NAME = rf"[A-Za-z0-9_.-]{{1,{MAX_NAME_LENGTH}}}"


def connection_options(url: str) -> dict[str, Any]:
    """Parse a URL for redis-py. No error repeats the URL, since a broken one hides its password anywhere."""
    try:
        problem = _problem(url)
        if problem is None:
            options = dict(parse_url(url))  # type: ignore[no-untyped-call]
            return options | {name: str(absolute(options[name])) for name in _TLS_FILES & options.keys()}
    except ValueError:
        problem = "its host, port or an option is malformed"
    raise UsageError(f"bad Redis URL: {problem}; the form is redis://[user:password@]host[:port][/db]")


def _problem(url: str) -> str | None:
    if not url.startswith(("redis://", "rediss://", "unix://")):
        return "it must start with redis://, rediss:// or unix://"
    parts = urlsplit(url)
    if "#" in url or (parts.scheme != "unix" and "@" in parts.path + parts.query):
        return "write '/', '#' and '?' in a password as %2F, %23 and %3F"
    allowed = _OPTIONS | _TLS_OPTIONS if parts.scheme == "rediss" else _OPTIONS
    if not {name for name, _ in parse_qsl(parts.query)} <= allowed:
        return f"its options must be among {', '.join(sorted(allowed))}"
    if parts.scheme == "unix":
        return None if parts.path and not parts.hostname else "a socket is written unix:///absolute/path"
    if not parts.hostname or parts.port == 0:
        return "it names no host, or port 0"
    if parts.path.strip("/") and not parts.path.strip("/").isdigit():
        return "the part after the host must be a database number"
    return None


def without_password(url: str) -> str:
    parts = urlsplit(url)
    user = f"{parts.username}@" if parts.username else ""
    query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] != "password"], safe="/")
    address = f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
    return f"{address}?{query}" if query else address


def check_name(name: str) -> str:
    """Check the name of a run or replay. It holds no colon, so no run's prefix can lie inside another's."""
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise UsageError(f"{name!r} is not a valid name: use 1 to {MAX_NAME_LENGTH} letters, digits, '_', '.' or '-'")
    return name


def prefix(name: str) -> str:
    return f"{ROOT}{check_name(name)}:"


def key(name: str, part: str, tag: str | None = None) -> str:
    """Build a key. Those that one script touches share a hash tag: a shard's own, or else the name."""
    return f"{prefix(name)}{{{tag or name}}}:{part}"


def name_in(replay_key: bytes) -> str | None:
    """Find the name in a key that matches `REPLAY_PATTERN`. None if the key is another application's."""
    match = re.fullmatch(rf"{ROOT}({_NAME}):{{\1}}:replay", replay_key.decode(errors="replace"))
    return match[1] if match else None
