"""Applies the rules of defaults.toml, which choose a preset and adapt it to the environment."""

import logging
import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any

from apex.config.agents import AgentSettings, NetworkSettings, find_agent_spec
from apex.config.encoders import find_encoder, natural_encoder
from apex.config.schema import Tag
from apex.config.sections import ReplaySettings
from apex.config.settings import Values, dotted, is_read, matches, section_class, tags_of
from apex.config.sources import inline, normalised, read_preset
from apex.core.spaces import EnvironmentSpec

log = logging.getLogger(__name__)

ROOM_FOR_HINDSIGHT = "needs a replay.capacity of 256 per shard, and a ninth above replay.min_size"

Facts = dict[str, Any]
"""What the conditions of rules go by. The head of defaults.toml lists them."""


@dataclass(frozen=True)
class Rule:
    reason: str
    """Names the rule in the log, and in the output of `apex config`."""
    when: Facts = field(default_factory=dict)
    unless: Facts = field(default_factory=dict)
    preset: str | None = None
    set: dict[str, Values] = field(default_factory=dict)

    def fires(self, facts: Facts) -> bool:
        if any(_holds(facts.get(name), wanted) for name, wanted in self.unless.items()):
            return False
        return all(_holds(facts.get(name), wanted) for name, wanted in self.when.items())

    def values(self, facts: Facts) -> Values:
        """What the rule sets. A value such as "$images" stands for the fact of that name."""
        values = normalised(dotted(self.set))
        return {name: facts[value[1:]] if str(value).startswith("$") else value for name, value in values.items()}


@cache
def rules() -> list[Rule]:
    table = tomllib.loads((resources.files(__package__) / "defaults.toml").read_text(encoding="utf-8"))
    return [Rule(**row) for row in table["rule"]]


def default_values(
    given: Values, spaces: EnvironmentSpec, *, family: str, device: str
) -> tuple[Values, dict[str, str]]:
    """The values that go under the `given` ones, and where each comes from. Rules that change any are logged."""
    is_named = "run.preset" in given
    preset = read_preset(given["run.preset"]) if is_named else {}
    facts = _facts(given, preset, spaces) | {"family": family, "device": device}
    fired = []
    if not is_named:
        fired.append(next(rule for rule in rules() if rule.preset and rule.fires(facts)))
        preset = read_preset(fired[0].preset)
    kind = _kind(preset | given)
    facts |= _preset_facts(given, preset) | _hindsight_facts(given, preset, spaces)
    fired += [rule for rule in rules() if not rule.preset and rule.fires(facts)]

    values = {name: value for name, value in preset.items() if is_read(name, kind)}
    sources = dict.fromkeys(values, f"preset {preset['run.preset']}")
    for rule in fired:
        reason = rule.reason.format_map(facts)
        changes = {
            name: value
            for name, value in rule.values(facts).items()
            if is_read(name, kind) and name not in given and value != _in_effect(name, values)
        }
        if changes:
            log.info("%s: %s", reason, ", ".join(f"{name} = {inline(value)}" for name, value in changes.items()))
        values |= changes
        sources |= dict.fromkeys(changes, f"rule: {reason}")
        if rule.preset:
            sources["run.preset"] = f"rule: {reason}"
    return values, sources


def has_room_for_hindsight(capacity: int, min_size: int, shards: int) -> bool:
    return capacity >= 256 * shards and min_size <= 0.9 * capacity


def _holds(fact: Any, wanted: str | bool) -> bool:
    if isinstance(wanted, bool):
        return bool(fact) == wanted
    entries = fact if isinstance(fact, list) else [fact]
    return any(matches(str(entry), [wanted]) for entry in entries)


def _kind(values: Values) -> str:
    return str(values.get("agent.kind", AgentSettings.kind))


def _in_effect(name: str, values: Values) -> object:
    """The value that a setting has among these, or else its default."""
    section, _, option = name.partition(".")
    return values.get(name, getattr(section_class(section), option, None))


def _facts(given: Values, preset: Values, spaces: EnvironmentSpec) -> Facts:
    """The facts that are known before a default preset is chosen."""
    kind = _kind(preset | given)
    return given | {
        "agent": kind if find_agent_spec(kind).is_built_in else "own",
        "actions": type(spaces.action_space()).__name__,
        "branches": len(spaces.choices) > 1,
        "images": natural_encoder(spaces, NetworkSettings()),
        "dropped_wrappers": list(spaces.dropped_wrappers),
        "given": list(given),
        "own_encoder": "network.encoder" in given and find_encoder(str(given["network.encoder"])) is not None,
    }


def _preset_facts(given: Values, preset: Values) -> Facts:
    changed = [name for name, value in given.items() if value != _in_effect(name, preset)]
    return {
        "default_preset": "run.preset" not in given,
        "in_preset": list(preset),
        "reward_units": next((name for name in changed if Tag.REWARD_UNITS in tags_of(name)), None),
    }


def _hindsight_facts(given: Values, preset: Values, spaces: EnvironmentSpec) -> Facts:
    """Whether the run has hindsight, and the preset's sizes grown for it. Too small a replay rules it out."""
    is_possible = spaces.has_goals and not find_agent_spec(_kind(preset | given)).learns_from_sequences
    if not given.get("replay.hindsight", is_possible):
        return {}

    def size(option: str, values: Values, default: int) -> int:
        value = values.get(f"replay.{option}")  # One that is not valid is refused later, with its cause.
        return int(value) if isinstance(value, int | float) and 0 < value < 2**63 else default

    items_per_step = 1 + size("hindsight_goals", given, ReplaySettings.hindsight_goals)
    preset_min_size = size("min_size", preset, ReplaySettings.min_size)
    capacity = size("capacity", given, items_per_step * size("capacity", preset, ReplaySettings.capacity))
    min_size = size("min_size", given, min(items_per_step * preset_min_size, max(preset_min_size, capacity // 2)))
    if "replay.hindsight" not in given and not has_room_for_hindsight(capacity, min_size, size("shards", given, 1)):
        log.warning("this run has no hindsight, which %s", ROOM_FOR_HINDSIGHT)
        return {}
    return {"hindsight": True, "hindsight_capacity": capacity, "hindsight_min_size": min_size}
