"""The episodes that clients have open with one actor, and what each message does to them."""

import heapq
import json
import logging
import math
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from apex.client import plain
from apex.config.sections import ActorSettings, EnvSettings
from apex.core.arrays import Array
from apex.core.spaces import MASK, EnvironmentSpec
from apex.core.steps import Episode, check_reward
from apex.envs.convert import executed_action, observe
from apex.envs.vector import EpisodeStatistics, check_no_late_mask
from apex.remote.wire import STARTS, Declaration, Mailbox, Message, read_envelope

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 10.0
_MOST_LISTED = 100
_MOST_RECEIPTS = 4096
_SECONDS_LISTED = 10.0
"""For a client that has no open episode."""


@dataclass(eq=False)
class OpenEpisode:
    env_id: int
    declaration: Declaration
    observation: Array
    statistics: EpisodeStatistics
    is_greedy: bool
    is_whole: bool
    """Otherwise it has been cut, here or at another actor, and has no score."""
    action: Array | None = None
    """The last that it was given, as the policy numbers it."""
    asked: tuple[str, int] = ("", 0)
    """The client and the id of its last message."""
    heard_at: float = 0.0
    answer: dict[str, Any] = field(default_factory=dict)
    """To that message. Empty while it waits for its action."""
    has_stepped: bool = False


class Arrival(NamedTuple):
    """A step that counts. Its episode holds the observation that it led to."""

    episode: OpenEpisode
    reward: float
    is_last: bool
    terminated: bool
    executed: Array | None
    score: Episode | None


class OpenEpisodes:
    """Keeps the episodes' state between messages.

    Each action goes out with a ticket, and a step counts only if it brings that back. So none counts twice.
    """

    def __init__(
        self, mailbox: Mailbox, spaces: EnvironmentSpec, env: EnvSettings, actor: ActorSettings, *, is_raw: bool
    ) -> None:
        """`is_raw` says that the network gets observations as they come, without normalising them."""
        self.asking: dict[int, OpenEpisode] = {}
        """Those that wait for an action, by id, oldest first."""
        self.waiting_for = ""
        """What the ones that are held back wait for."""
        self.error: str | None = None
        self._mailbox = mailbox
        self._spaces = spaces
        self._env = env
        self._episode_timeout = actor.episode_timeout
        self._is_raw = is_raw
        self._free = list(range(actor.max_open_episodes))
        self._by_message: dict[tuple[str, int], OpenEpisode] = {}
        """The one that has been silent longest comes first."""
        self._by_ticket: dict[str, OpenEpisode] = {}
        self._paused: dict[str, OpenEpisode] = {}
        """Those that were cut for their silence, by ticket, oldest first. Each keeps its id until that is needed."""
        self._receipts: dict[tuple[str, int], None] = {}
        """The newest messages that have begun or ended an episode, in case one is sent again."""
        self._tickets = int(secrets.token_hex(7), 16) << 40
        self._steps = Counter[str]()
        self._heard_at: dict[str, float] = {}
        """Both are by client."""
        self._arrivals: list[Arrival] = []
        self._cut: list[OpenEpisode] = []
        self._declared = lru_cache(64)(lambda text: Declaration(json.loads(text)))
        self._differences = lru_cache(64)(self._compare)
        self._warned_at = -math.inf

    def give(self, env_id: int, action: Array) -> None:
        """Answer an episode that is asking. The answer goes out with the next `exchange`."""
        episode = self.asking.pop(env_id)
        client, message = episode.asked
        self._tickets += 1
        ticket = f"{self._tickets:x}"
        own = self._spaces.for_env(action.tolist())
        episode.action = action
        episode.answer = {
            "id": message,
            "action": own if type(own) is int else plain(own),
            "ticket": ticket,
            "queue": self._mailbox.queue,
        }
        self._by_ticket[ticket] = episode
        self._mailbox.answer(client, episode.answer)

    def exchange(self, seconds: float) -> tuple[list[Arrival], list[OpenEpisode]]:
        """Send the answers, and wait for messages. Returns the steps that have come, and the episodes that were cut."""
        received = self._mailbox.exchange(seconds=seconds, starts=len(self._free) + len(self._paused))
        now = time.monotonic()
        self._arrivals = []
        self._cut = []
        for message in map(read_envelope, received):
            if message:
                self._take(message, now)
            else:
                self._note_error("a message was dropped, since it does not begin with the protocol, a client and an id")
        silent = self._cut_silent(now)
        for episode in (*self._cut, *(arrival.episode for arrival in self._arrivals if arrival.is_last)):
            heapq.heappush(self._free, episode.env_id)  # Only now, so that no id has two episodes in one step.
        return self._arrivals, self._cut + silent

    def has_exploring_episode(self) -> bool:
        return not all(episode.is_greedy for episode in self._by_message.values())

    def clients(self) -> dict[str, dict[str, Any]]:
        """List the clients for `apex status`, and forget those that have left."""
        now = time.monotonic()
        episodes = Counter(client for client, _ in self._by_message)
        for name, heard_at in list(self._heard_at.items()):
            if name not in episodes and now - heard_at >= _SECONDS_LISTED:
                del self._heard_at[name], self._steps[name]
        newest = sorted(self._heard_at.items(), key=lambda each: -each[1])[:_MOST_LISTED]
        return {
            name: {"episodes": episodes[name], "steps": self._steps[name], "seconds_silent": round(now - heard_at, 1)}
            for name, heard_at in newest
        }

    def close(self, stop_reason: str) -> None:
        """Tell the clients why the run has ended, or else that they should find another actor."""
        if stop_reason:
            for client in self._heard_at:
                self._mailbox.answer(client, {"ended": stop_reason})
        else:
            for client, message in self._by_message:
                self._mailbox.answer(client, {"id": message, "cut": "its actor has stopped"})
        self._mailbox.send()

    def _take(self, message: Message, now: float) -> None:
        """Act on one message. One that is refused ends its episode, and harms no other."""
        client = message.client
        self._heard_at[client] = now
        episode = self._by_message.get((client, message.id))
        if episode:  # The message was sent again.
            self._hear(episode, message, now)
            reason = {"waiting": self.waiting_for or "its actor", "queue": self._mailbox.queue}
            self._mailbox.answer(client, episode.answer or {"id": message.id, **reason})
            return
        if (client, message.id) in self._receipts:
            self._mailbox.answer(client, {"id": message.id})
            return
        try:
            header, body = message.opened()
            if "close" in header:
                if episode := self._by_message.get((client, header["close"])):
                    self._give_up(episode)
            elif "ticket" not in header:
                self._start(message, header, body, now)
            elif episode := self._holder(header["ticket"], client, now):
                self._step(episode, message, header, body, now)
            else:
                self._answer_unknown_ticket(message)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            self._mailbox.answer(client, {"id": message.id, "error": str(error)[:1000]})
            self._note_error(f"client {client} was refused: {error}")
            if episode:
                self._give_up(episode)

    def _holder(self, ticket: str, client: str, now: float) -> OpenEpisode | None:
        """Find the client's episode that holds this ticket. One that was cut for its silence goes on, unscored."""
        episode = self._by_ticket.get(ticket) or self._paused.get(ticket)
        if not episode or episode.asked[0] != client:
            return None
        if self._paused.pop(ticket, None):
            self._warn(
                f"client {client} paused for {now - episode.heard_at:,.0f} s, so its episode is stored but not scored: "
                "to allow such pauses, raise actor.episode_timeout"
            )
            episode.is_whole = False
            self._by_ticket[ticket] = self._by_message[episode.asked] = episode
        return episode

    def _answer_unknown_ticket(self, message: Message) -> None:
        cause = f"it paused for over actor.episode_timeout = {self._episode_timeout:g} s"
        is_stored = any(episode.asked == (message.client, message.id) for episode in self._paused.values())
        if not is_stored:
            cause = f"its ticket is unknown: its actor was restarted, or {cause} and lost its slot"
            self._note_error(f"a step of client {message.client} may be lost, since {cause}")
        self._mailbox.answer(message.client, {"id": message.id, "cut": cause})

    def _cut_silent(self, now: float) -> list[OpenEpisode]:
        """Cut the episodes that have been silent for too long. Returns those that may yet bring a step."""
        paused = []
        while self._by_message:
            oldest = next(iter(self._by_message.values()))
            if now - oldest.heard_at <= self._episode_timeout:
                break
            if ticket := oldest.answer.get("ticket"):
                self._forget(oldest)
                self._paused[ticket] = oldest
                paused.append(oldest)
            else:
                self._give_up(oldest)
        return paused

    def _start(self, message: Message, header: dict[str, Any], body: memoryview, now: float) -> None:
        if "spaces" not in header:
            raise ValueError("the header needs spaces to start an episode, or a ticket to go on with one")
        declaration = self._declared(json.dumps(header["spaces"]))
        if differences := self._differences(declaration, MASK in header["info"]):
            raise ValueError(f"this client's spaces are not the run's: it has {differences}")
        raw = declaration.observation(body, is_raw=self._is_raw)
        observation = observe(self._spaces, raw, header["info"], None).copy()
        if not self._free and self._paused:
            self._free.append(self._paused.pop(next(iter(self._paused))).env_id)
        if not self._free:
            self._mailbox.answer(message.client, {"id": message.id, "waiting": "a free slot", "queue": STARTS})
            return
        is_greedy = _switch(header, "greedy")
        is_whole = not _switch(header, "continued")
        env_id = heapq.heappop(self._free)
        episode = OpenEpisode(env_id, declaration, observation, EpisodeStatistics(self._env), is_greedy, is_whole)
        self._hear(episode, message, now)
        self.asking[env_id] = episode

    def _compare(self, declaration: Declaration, has_mask: bool) -> str:
        declared = declaration.spaces(self._env, {MASK: None} if has_mask else {})
        return declared.differences(self._spaces.to_dict())

    def _step(
        self, episode: OpenEpisode, message: Message, header: dict[str, Any], body: memoryview, now: float
    ) -> None:
        info = header["info"]
        terminated = _switch(header, "terminated")
        is_last = terminated or _switch(header, "truncated")
        if type(header.get("reward")) not in (int, float):
            raise ValueError("the header needs a reward, which is a number")
        reward = check_reward(float(header["reward"]))
        check_no_late_mask(self._spaces, self._env, info)
        raw = episode.declaration.observation(body, is_raw=self._is_raw)
        observation = observe(self._spaces, raw, info, episode.observation, is_last=is_last)
        executed = executed_action(self._spaces, info, episode.observation)
        episode.statistics.add(reward, info, is_intervention=executed is not None)
        score = episode.statistics.episode(episode.env_id, info) if is_last and episode.is_whole else None
        episode.observation = observation
        self._steps[message.client] += 1
        if not episode.has_stepped:  # A resent copy of its start may still be waiting for a free slot.
            self._keep_receipt(episode.asked)
            episode.has_stepped = True
        if is_last:
            self._forget(episode)
            self._mailbox.answer(message.client, {"id": message.id})
            self._keep_receipt((message.client, message.id))
        else:
            del self._by_ticket[episode.answer["ticket"]]
            episode.answer = {}
            self.asking[episode.env_id] = episode
            self._hear(episode, message, now)
        self._arrivals.append(Arrival(episode, reward, is_last, terminated, executed, score))

    def _keep_receipt(self, message: tuple[str, int]) -> None:
        self._receipts[message] = None
        if len(self._receipts) > _MOST_RECEIPTS:
            del self._receipts[next(iter(self._receipts))]

    def _hear(self, episode: OpenEpisode, message: Message, now: float) -> None:
        self._by_message.pop(episode.asked, None)
        episode.asked = message.client, message.id
        episode.heard_at = now
        self._by_message[episode.asked] = episode

    def _give_up(self, episode: OpenEpisode) -> None:
        self._forget(episode)
        self._cut.append(episode)

    def _forget(self, episode: OpenEpisode) -> None:
        del self._by_message[episode.asked]
        self._by_ticket.pop(episode.answer.get("ticket", ""), None)
        self.asking.pop(episode.env_id, None)

    def _note_error(self, text: str) -> None:
        self.error = text[:500]
        self._warn(self.error)

    def _warn(self, text: str) -> None:
        if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            log.warning("%s", text)
            self._warned_at = time.monotonic()


def _switch(header: dict[str, Any], name: str) -> bool:
    value = header.get(name, False)
    if value not in (True, False):
        raise ValueError(f"{name} must be true or false")
    return bool(value)
