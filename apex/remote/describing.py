"""How a new run learns its spaces on a host without the simulator: from a client, or from an actor."""

import json
import logging
import math
import secrets
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from apex.config.sections import REMOTE
from apex.config.settings import Settings
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.envs.convert import observe
from apex.envs.make import probe
from apex.errors import ApexError, StoppedError, StoreError
from apex.remote.wire import Declaration, Mailbox, read_envelope
from apex.run.connecting import RunAddress
from apex.run.state import probe_key, read_manifest, server_time
from apex.store.connection import Store

log = logging.getLogger(__name__)

Described = tuple[EnvironmentSpec, Array]
"""As `probe` returns it."""
_FOR_PLANNING = ("has_goals", "is_native", "native_envs")
"""What a learner needs to know of the spaces, besides what is stored."""


def wait_for_spaces(address: RunAddress, stop: threading.Event, settings: Settings) -> Described:
    """Wait until a client has declared the spaces, or an actor has described them. A run that exists has its own."""
    name = address.name
    token = secrets.token_hex(8)
    if settings.env.id == REMOTE:
        wanted = "a client to declare its spaces"
        question = ""
        deadline = math.inf
    else:
        wanted = f"an actor to describe {settings.env.id}"
        sections = settings.sections()
        question = json.dumps([token, {"env": sections["env"], "atari": sections["atari"]}])
        deadline = time.monotonic() + address.wait
    with closing(address.connect(stop)) as store:
        if manifest := read_manifest(store, name):
            spaces = EnvironmentSpec.from_dict(manifest.spaces)
            return spaces, np.zeros_like(spaces.empty(1))
        log.info("waiting for %s, in run %r at %s", wanted, name, store.address)
        try:
            while True:
                found = _from_actor(store, name, token) if question else _from_client(store, name, settings)
                if found:
                    return found
                now = server_time(store, name)
                store.call("HSET", probe_key(name), "waiting_for", wanted, "time", now, "question", question)
                if stop.wait(0.1):
                    raise StoppedError(f"stopped while waiting for {wanted}")
                if time.monotonic() >= deadline:
                    raise ApexError(f"gave up waiting for {wanted}")
        finally:
            with suppress(StoreError):
                store.call("UNLINK", probe_key(name))


def describe_if_asked(store: Store, *, name: str, actor: int) -> None:
    """Answer a learner's question about the spaces, if there is a new one. The environment is kept for the run."""
    question, answered = store.call("HMGET", probe_key(name), "question", "answered")
    if not question:
        return
    token, sections = json.loads(question)
    if answered == token.encode():
        return
    settings = Settings.from_sections(sections)
    spaces, observations = probe(settings.env, settings.atari, actor=actor)
    described = json.dumps([spaces.to_dict(), {name: getattr(spaces, name) for name in _FOR_PLANNING}])
    store.call("HSET", probe_key(name), "answered", token, "spaces", described, "seen", observations.tobytes())
    log.info("described %s to the learner", settings.env.id)


def _from_actor(store: Store, name: str, token: str) -> Described | None:
    answered, described, seen = store.call("HMGET", probe_key(name), "answered", "spaces", "seen")
    if answered != token.encode():
        return None
    stored, for_planning = json.loads(described)
    spaces = replace(EnvironmentSpec.from_dict(stored), **for_planning)
    return spaces, np.frombuffer(seen, spaces.empty(0).dtype).reshape(-1, *spaces.shape)


def _from_client(store: Store, name: str, settings: Settings) -> Described | None:
    """Take the spaces from the first sound start of an episode, which is left for an actor."""
    mailbox = Mailbox(store, name)
    while (data := mailbox.first_start()) is not None:
        if message := read_envelope(data):
            try:
                header, body = message.opened()
                declaration = Declaration(header.get("spaces"))
                spaces = declaration.spaces(settings.env, header["info"])
                return spaces, observe(spaces, declaration.observation(body), header["info"], None)[None]
            except (ValueError, TypeError) as error:
                log.warning("client %s was refused: %s", message.client, error)
                mailbox.answer(message.client, {"id": message.id, "error": str(error)[:1000]})
                mailbox.send()
        mailbox.remove_start(data)
    return None
