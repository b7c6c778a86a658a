"""Lets a simulator that owns its loop play in an apex run. It needs only redis-py and NumPy, and may be copied alone.

    with Client(url, run="name", observation_space=space, action_space=actions) as client:
        episode = client.start(observation, info)
        while not episode.is_over:
            episode.step(*simulate(episode.action()))

docs/clients.md describes what it sends.
"""

from __future__ import annotations

import itertools
import json
import logging
import math
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

__all__ = ["Client", "Episode", "RefusedError", "RunEndedError"]

log = logging.getLogger(__name__)

PROTOCOL = "apex1"
MAX_HEADER_BYTES = 1 << 20
QUEUE_SECONDS = 60
"""How long a list that nobody reads is kept."""
_RESEND_SECONDS = 1.0
_MOST_RESENDS = 5
_MOST_UNREAD = 256
_BUFFER_SECONDS = 0.005
"""A step that comes later than this after the last command is not kept, since its simulator is slow."""
_SECONDS_TO_CLOSE = 3.0
_TEMPORARY = ("CLUSTERDOWN", "TRYAGAIN", "ASK ", "READONLY", "MASTERDOWN", "NOREPLICAS", "BUSY", "UNBLOCKED", "MISCONF")


class RefusedError(ValueError):
    """The run has refused what this client sent, or Redis has refused the client."""


class RunEndedError(TimeoutError):
    """No action will come, because the run has ended. Asking again waits for it to be resumed."""


def queue_key(run: str, queue: str) -> str:
    return f"apex:{run}:{{{run}.clients}}:{queue}"


def ending_note(socket_path: str) -> Path:
    """The file in which `apex train` says why its run has ended, since its private server ends with it."""
    return Path(f"{Path(socket_path).parent}.ended")


class Client:
    """A connection to a run, for any number of episodes at once. Several threads may share it.

    The spaces are Gymnasium's, or dicts as the protocol has them. Neither the server nor the run need be there yet.
    A `buffered` client keeps steps that follow each other quickly, and sends them together.
    """

    def __init__(
        self, url: str, *, run: str = "default", observation_space: Any, action_space: Any, buffered: bool = False
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,200}", run):
            raise ValueError(f"{run!r} is not a run's name: use 1 to 200 letters, digits, '_', '.' or '-'")
        host = re.sub(r"[^A-Za-z0-9_.-]", "-", socket.gethostname())[:60]
        self.name = f"{host}-{os.getpid()}-{secrets.token_hex(4)}"
        """As `apex status` lists it."""
        self._run = run
        self._spaces = {"observation": _declared(observation_space), "action": _declared(action_space, bounded=True)}
        self._parts = list(_parts(self._spaces["observation"], ()))
        self._link = _Link(url, queue_key(run, f"answers:{self.name}"))
        self._ids = itertools.count(1)
        self._unanswered: dict[int, _Message] = {}
        self._unsent: list[_Message] = []
        self._is_buffered = buffered
        self._flushed_at = -math.inf
        self._open: set[Episode] = set()
        self._changed = threading.Condition()
        self._is_listening = False
        self._resend_at = 0.0
        self._quiet_until: dict[str, float] = {}
        self._refusal = ""
        """Why a last step was refused, which is yet to be raised."""
        self._ending = ""
        """Why the run has ended."""

    def start(self, observation: Any, info: Mapping[str, Any] | None = None, *, greedy: bool = False) -> Episode:
        """Begin an episode, without waiting. A `greedy` one has no exploration, is scored apart, and is not stored."""
        header, body = self._encoded(observation, info)
        episode = Episode(self, greedy)
        with self._changed:
            self._open.add(episode)
            self._send(_Message(episode, header | {"spaces": self._spaces, "greedy": greedy}, body, "starts"))
        return episode

    def close(self) -> None:
        """Cut the open episodes, and wait a moment for the last steps to arrive. Raises if one was refused."""
        for episode in list(self._open):
            episode.close()
        try:
            with suppress(TimeoutError):
                self._wait(lambda: not self._awaits_receipt(), 0 if self._ending else _SECONDS_TO_CLOSE)
            if self._awaits_receipt() and not self._ending:
                log.warning("an episode's last step may be lost, since its actor has not answered")
            self._raise_refusal()
        finally:
            self._link.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            self.close()
        except RefusedError:
            if kind is None:  # Otherwise the first failure is the one to show.
                raise

    def _awaits_receipt(self) -> bool:
        return any(message.is_last for message in self._unanswered.values())

    def _encoded(self, observation: Any, info: Mapping[str, Any] | None) -> tuple[dict[str, Any], bytes]:
        body = b"".join([_part_bytes(observation, *part) for part in self._parts])
        return {"info": _plain_info(info)} if info else {}, body

    def _send(self, message: _Message) -> None:
        message.id = next(self._ids)
        message.sent_at = time.monotonic()
        message.data = f"{PROTOCOL} {self.name} {message.id}\n{json.dumps(message.header)}\n".encode() + message.body
        self._unanswered[message.id] = message.episode._message = message
        self._unsent.append(message)
        may_keep = self._is_buffered and message.sent_at - self._flushed_at < _BUFFER_SECONDS
        if not may_keep or message.is_last or "ticket" not in message.header:
            self._flush()

    def _flush(self) -> None:
        """Send the steps that were kept back. One command for many costs both ends far less than one for each."""
        unsent, self._unsent = self._unsent, []
        for message in unsent:
            message.sent_at = self._flushed_at = time.monotonic()
        for queue, messages in itertools.groupby(unsent, lambda message: message.queue):
            key = queue_key(self._run, queue)
            self._link.send(("RPUSH", key, *(message.data for message in messages)))
            if queue == "starts":
                self._link.send(("EXPIRE", key, QUEUE_SECONDS))

    def _wait(self, is_done: Callable[[], bool], timeout: float | None, told: _Message | None = None) -> None:
        """Wait until `is_done`. One of the waiting threads listens for all. The run's end is raised once for `told`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        has_listened = False
        with self._changed:
            self._flush()
            while not is_done():
                self._raise_refusal()
                if self._ending and has_listened and told and not told.knows_ending:
                    told.knows_ending = True
                    raise RunEndedError(f"run {self._run!r} has ended: {self._ending}")
                left = deadline - time.monotonic()
                if left <= 0 and has_listened:
                    raise TimeoutError
                if self._is_listening:
                    self._changed.wait(max(0, min(left, 0.25)))
                else:
                    self._listen(min(left, 0.25))
                has_listened = True

    def _listen(self, seconds: float) -> None:
        self._link.check_sends()
        self._is_listening = True
        self._changed.release()
        try:
            received = self._link.receive(seconds)
        finally:
            self._changed.acquire()
            self._is_listening = False
            self._changed.notify_all()
        for answer in (answer for answers in received for answer in json.loads(answers)):
            if "ended" in answer:
                self._ending = answer["ended"]
            elif message := self._unanswered.get(answer["id"]):
                self._take(message, answer)
        if time.monotonic() > self._resend_at:
            self._resend_at = time.monotonic() + _RESEND_SECONDS / 4
            self._resend()

    def _take(self, message: _Message, answer: dict[str, Any]) -> None:
        if "waiting" in answer:
            message.waits_for = answer["waiting"]
            message.queue = answer["queue"]
            message.resends = 0
            return
        if "cut" in answer:
            self._start_again(message, answer["cut"])
            return
        del self._unanswered[message.id]
        message.answer = answer
        self._ending = ""
        if "error" in answer and message.is_last:
            self._refusal = answer["error"]

    def _resend(self) -> None:
        """Send overdue messages again, since a connection may have lost them. An actor knows one that it has seen."""
        self._flush()
        now = time.monotonic()
        pause = _RESEND_SECONDS * (1 + len(self._unanswered) // 500)
        overdue = [each for each in self._unanswered.values() if now - each.sent_at > pause]
        if overdue and not self._ending:
            self._ending = self._link.read_ending(queue_key(self._run, "ended"))
        for message in overdue:
            if message.resends == _MOST_RESENDS:
                self._start_again(message, "its actor does not answer")
            else:
                key = queue_key(self._run, message.queue)
                message.sent_at = now
                self._link.send(("LREM", key, 0, message.data), ("RPUSH", key, message.data))
                self._link.send(("EXPIRE", key, QUEUE_SECONDS))
                if message.queue != "starts" and not self._link.trouble:
                    message.resends += 1

    def _start_again(self, message: _Message, cause: str) -> None:
        """Make the rest of an episode one of its own, which is stored but not scored."""
        del self._unanswered[message.id]
        if message.is_last:
            self._warn(f"an episode's last step may be lost, with its reward, since {cause}")
            return
        header = message.header
        if "ticket" in header:
            self._warn(f"an episode is cut, since {cause}: going on from its last observation")
            header = {"info": header.get("info", {}), "spaces": self._spaces, "greedy": message.episode._is_greedy}
            header["continued"] = True
        self._send(_Message(message.episode, header, message.body, "starts", knows_ending=message.knows_ending))

    def _warn(self, text: str) -> None:
        """Log a text at most every 10 s, since many episodes may be cut at once."""
        now = time.monotonic()
        if now > self._quiet_until.get(text, 0) and not self._ending:
            log.warning("%s", text)
            self._quiet_until[text] = now + 10

    def _raise_refusal(self) -> None:
        if refusal := self._refusal:
            self._refusal = ""
            raise RefusedError(f"an episode's last step was refused: {refusal}")

    def _awaited(self, message: _Message) -> str:
        if self._link.trouble:
            return f"Redis, which cannot be used ({self._link.trouble})"
        if message.queue == "starts":
            doubts = "is the run going, with --env remote, and is actor.max_open_episodes not used up?"
            return f"an actor of run {self._run!r} to take the episode: {doubts}"
        return message.waits_for or "its actor, which does not answer"


class Episode:
    """Get one from `Client.start`. Call `action` and `step` in turn, until it `is_over`."""

    _message: _Message

    def __init__(self, client: Client, is_greedy: bool) -> None:
        self.is_over = False
        self._client = client
        self._is_greedy = is_greedy

    def action(self, timeout: float | None = None) -> Any:
        """The action for the last observation. A `TimeoutError` says what it waited for, and you may ask again."""
        if self.is_over:
            raise ValueError("the episode is over: start another")
        if self._message.answer is None:
            try:
                self._client._wait(lambda: self._message.answer is not None or self.is_over, timeout, self._message)
            except RunEndedError:
                raise
            except TimeoutError:
                raise TimeoutError(f"waited {timeout:g} s for {self._client._awaited(self._message)}") from None
        answer = self._message.answer or {"error": "the episode was closed"}
        if "error" in answer:
            self._end()
            raise RefusedError(answer["error"])
        return _decoded(self._client._spaces["action"], answer["action"])

    def step(
        self,
        observation: Any,
        reward: Any,
        terminated: Any = False,
        truncated: Any = False,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Tell what came of the action, without waiting. After a `ValueError`, nothing was sent."""
        if self.is_over:
            raise ValueError("the episode is over: start another")
        answer = self._message.answer or {}
        if "ticket" not in answer:
            raise ValueError("call action() before step()")
        header, body = self._client._encoded(observation, info)
        reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())
        if not abs(reward) <= 1e30:
            raise ValueError(f"the reward is {reward}")
        header |= {"ticket": answer["ticket"], "reward": reward}
        if terminated or truncated:
            header["terminated" if terminated else "truncated"] = True
            self._end()
        with self._client._changed:
            self._client._send(_Message(self, header, body, answer["queue"], is_last=self.is_over))

    def close(self) -> None:
        """Give the episode up. What it has played is stored, and it is not scored."""
        with self._client._changed:
            if not self.is_over:
                self._end()
                last = self._message
                self._client._unanswered.pop(last.id, None)
                queue = (last.answer or {}).get("queue", last.queue)
                if queue == "starts":
                    self._client._link.send(("LREM", queue_key(self._client._run, queue), 0, last.data))
                else:
                    self._client._send(_Message(self, {"close": last.id}, b"", queue))
                    del self._client._unanswered[self._message.id]

    def _end(self) -> None:
        self.is_over = True
        self._client._open.discard(self)


@dataclass
class _Message:
    episode: Episode
    header: dict[str, Any]
    body: bytes
    queue: str
    is_last: bool = False
    id: int = 0
    data: bytes = b""
    sent_at: float = 0.0
    resends: int = 0
    waits_for: str = ""
    knows_ending: bool = False
    answer: dict[str, Any] | None = None


class _Link:
    """One connection that sends and one that receives. A failure that may pass is only noted, as `trouble`."""

    def __init__(self, url: str, answers: str) -> None:
        self.trouble = ""
        self._options: dict[str, Any] = {"socket_timeout": 5, "socket_connect_timeout": 1}
        self._options |= with_owner_login(parse_url(url))  # type: ignore[no-untyped-call]
        self._addresses: list[dict[str, Any]] = [{}]
        """The first is in use. The others are further nodes of a cluster."""
        self._answers = answers
        self._connections: dict[str, Any] = {}
        self._unread = 0
        self._retry_at = 0.0

    def send(self, *commands: tuple[Any, ...]) -> None:
        try:
            if connection := self._connection("sender"):
                for command in commands:
                    connection.send_command(*command, check_health=False)
                    self._unread += 1
        except redis.RedisError as error:
            self._fail("sender", error)
        if self._unread > _MOST_UNREAD:
            self.check_sends()

    def check_sends(self) -> None:
        try:
            while self._unread:
                self._connections["sender"].read_response()
                self._unread -= 1
        except redis.RedisError as error:
            self._fail("sender", error)

    def receive(self, seconds: float) -> list[bytes]:
        try:
            if not (connection := self._connection("receiver")):
                time.sleep(max(0, min(seconds, 0.05)))
                return []
            wait = ("BLMPOP", max(seconds, 0.01)) if seconds > 0 else ("LMPOP",)
            connection.send_command(*wait, 1, self._answers, "LEFT", "COUNT", 256, check_health=False)
            popped = connection.read_response()
            self.trouble = ""
        except redis.RedisError as error:
            self._fail("receiver", error)
            return []
        return list(popped[1]) if popped else []

    def read_ending(self, key: str) -> str:
        """Why the run has ended. Empty if it has not, or if that cannot be found out now."""
        self.check_sends()
        try:
            if connection := self._connection("sender"):
                connection.send_command("HGET", key, "reason", check_health=False)
                return str((connection.read_response() or b"").decode())
        except redis.exceptions.NoPermissionError:  # A user without this right can still play.
            return ""
        except redis.RedisError as error:
            self._fail("sender", error)
        with suppress(KeyError, OSError):
            return ending_note(self._options["path"]).read_text(encoding="utf-8")
        return ""

    def close(self) -> None:
        with suppress(RefusedError):
            self.check_sends()
        while self._connections:
            self._connections.popitem()[1].disconnect()

    def _connection(self, role: str) -> Any:
        if role not in self._connections and time.monotonic() >= self._retry_at:
            options: Any = self._options | self._addresses[0] | {"protocol": 2}
            pool: Any = redis.ConnectionPool(**options, retry=Retry(NoBackoff(), 0))
            connection = pool.make_connection()
            connection.connect()
            with suppress(redis.ResponseError):  # It is no cluster.
                connection.send_command("CLUSTER", "SLOTS")
                nodes = (node for _, _, *members in connection.read_response() for node in members if node[0])
                found = ({"host": host.decode(), "port": port} for host, port, *_ in nodes)
                self._addresses += [address for address in found if address not in self._addresses]
            self._connections[role] = connection
        return self._connections.get(role)

    def _fail(self, role: str, error: redis.RedisError) -> None:
        if connection := self._connections.pop(role, None):
            connection.disconnect()
        if role == "sender":
            self._unread = 0
        kinds = redis.exceptions
        if isinstance(error, kinds.MovedError):
            moved = {"host": error.host or (self._options | self._addresses[0])["host"], "port": error.port}
            self._addresses = [moved, *(address for address in self._addresses if address != moved)]
            return
        passing = kinds.ConnectionError, kinds.TimeoutError, kinds.ClusterDownError, kinds.AskError, kinds.TryAgainError
        is_passing = isinstance(error, (*passing, kinds.ReadOnlyError, kinds.OutOfMemoryError))
        if isinstance(error, kinds.AuthenticationError) or not (is_passing or str(error).startswith(_TEMPORARY)):
            raise RefusedError(f"Redis has refused this client: {error}") from None
        self.trouble = str(error)
        self._retry_at = time.monotonic() + 0.2
        self._addresses.append(self._addresses.pop(0))


def server_notes() -> Path:
    """The folder in which each `apex server` of this user leaves a note with the URL of its private socket."""
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises for a user that has none)
    return Path(os.environ.get("XDG_STATE_HOME") or Path(home, ".local", "state"), "apex", "servers")


def with_owner_login(options: Mapping[str, Any]) -> dict[str, Any]:
    """Let redis-py's options for a plain address, which have no login, reach this user's own `apex server` there."""
    if options.keys() & {"connection_class", "username", "password"}:
        return dict(options)
    return {**options, "connection_class": _OwnerConnection}


class _OwnerConnection(redis.Connection):
    """Changes over to the server's private socket if this user's own `apex server` has answered.

    The password goes only to that socket, and never to a port, on which anyone might be listening.
    """

    def _connect(self) -> socket.socket:
        self.password = None
        public: socket.socket = super()._connect()  # type: ignore[no-untyped-call]
        host, port, *_ = public.getpeername()
        with suppress(OSError):
            for note in server_notes().glob(f"{host}-{port}-*"):
                if private := self._connect_privately(note):
                    public.close()
                    return private
        return public

    def _connect_privately(self, note: Path) -> socket.socket | None:
        """Connect to the socket in a note. None if that is from a server that has ended, or from another machine."""
        private = socket.socket(socket.AF_UNIX)
        private.settimeout(self.socket_timeout)
        with suppress(OSError, ValueError):
            options = parse_url(note.read_text())  # type: ignore[no-untyped-call]
            if Path(options["path"]).parent.lstat().st_uid == os.getuid():
                private.connect(options["path"])
                self.password = options["password"]
                return private
        private.close()
        return None


def _declared(space: Any, *, bounded: bool = False) -> dict[str, Any]:
    """Describe a space as the protocol does. Gymnasium may not be installed, so its classes are known by name."""
    if isinstance(space, dict):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Dict" in kinds:
        return {"type": "Dict", "spaces": {key: _declared(inner, bounded=bounded) for key, inner in space.items()}}
    if "Tuple" in kinds:
        return {"type": "Tuple", "spaces": [_declared(inner, bounded=bounded) for inner in space]}
    if "Discrete" in kinds:
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if "MultiDiscrete" in kinds:
        values = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **values, "dtype": space.dtype.name}
    if "MultiBinary" in kinds:
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if "Box" in kinds:
        bounds = {"low": space.low.tolist(), "high": space.high.tolist()} if bounded else {}
        return {"type": "Box", "shape": list(space.shape), "dtype": space.dtype.name, **bounds}
    if getattr(getattr(space, "dtype", None), "kind", "") in ("U", "S"):
        return {"type": "Text"}
    raise ValueError(f"{space!r} is not a space of fixed size: apex takes Box, Discrete, MultiDiscrete and the like")


def _layout(space: dict[str, Any]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    usual = {"Box": "float32", "MultiBinary": "int8"}.get(space["type"], "int64")
    return tuple(space.get("shape", np.shape(space.get("nvec", 0)))), np.dtype(space.get("dtype", usual))


def _parts(space: dict[str, Any], keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], tuple[int, ...], Any]]:
    """The way to each array of an observation, its shape and its dtype, in the order in which they are sent."""
    if space["type"] in ("Dict", "Tuple"):
        for key, inner in space["spaces"].items() if space["type"] == "Dict" else enumerate(space["spaces"]):
            yield from _parts(inner, (*keys, key))
    elif space["type"] != "Text":
        shape, dtype = _layout(space)
        yield keys, shape, dtype.newbyteorder("<")


def _part_bytes(observation: Any, keys: tuple[Any, ...], shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    what = f"the observation's {'/'.join(map(str, keys))!r}" if keys else "the observation"
    try:
        for key in keys:
            observation = observation[key]
    except (LookupError, TypeError):
        raise ValueError(f"{what} is missing") from None
    given = np.asarray(observation)
    if given.shape != shape:
        raise ValueError(f"{what} has shape {given.shape}, not {shape}")
    if given.dtype.kind not in "biuf" or (given.dtype.kind == "f" and not np.isfinite(given).all()):
        raise ValueError(f"{what} holds a NaN, an infinity, or something that is no number")
    value = given.astype(dtype, copy=False)
    if value is not given and dtype.kind != "f" and not (value == given).all():
        raise ValueError(f"{what} has {given.dtype} values that its space's {dtype.name} cannot hold")
    return value.tobytes()


def _decoded(space: dict[str, Any], action: Any) -> Any:
    if space["type"] == "Discrete":
        return action
    if space["type"] == "Dict":
        return {key: _decoded(inner, action[key]) for key, inner in space["spaces"].items()}
    if space["type"] == "Tuple":
        return tuple(map(_decoded, space["spaces"], action))
    return np.array(action, _layout(space)[1])


def _plain_info(info: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Keep the mask, an intervention, and whatever is one finite number."""
    kept = {}
    for key, value in info.items():
        if not depth and key in ("action_mask", "intervene_action"):
            kept[key] = plain(value)
        elif isinstance(value, Mapping) and depth < 8:
            kept[str(key)] = _plain_info(value, depth + 1)
        elif isinstance(value, (int, float, np.generic, np.ndarray)) and np.size(value) == 1:
            with suppress(TypeError):
                number = np.asarray(value).item()
                if math.isfinite(number):
                    kept[str(key)] = number
    return kept


def plain(value: Any) -> Any:
    """Convert a value to the types that JSON has."""
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(inner) for inner in value]
    return value.tolist() if hasattr(value, "tolist") else value
