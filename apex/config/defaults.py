"""Which preset, agent and encoder suit an environment."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from apex.agents.devices import check_device
from apex.agents.networks.images import SMALLEST_SIDES, convolved, image_shape
from apex.agents.registry import built_in_traits, find_encoder, require_traits
from apex.agents.settings import AgentSettings, NetworkSettings
from apex.agents.traits import Traits
from apex.config.sections import ReplaySettings
from apex.config.settings import Settings, Values, is_read, matches, section_class
from apex.config.sources import read_preset
from apex.config.writing import inline
from apex.core.spaces import EnvironmentSpec
from apex.envs.layers import OBSERVATION_NORMALIZER, REWARD_NORMALIZER
from apex.envs.registry import family
from apex.envs.settings import EnvSettings
from apex.errors import UsageError

log = logging.getLogger(__name__)

_IN_REWARD_UNITS = ("agent.reward_scale", "agent.v_m*", "agent.kappa", "agent.munchausen_tau", "agent.munchausen_clip")
_ROOM_FOR_HINDSIGHT = "needs a replay.capacity of 256 per shard, and a ninth above replay.min_size"


def starting_values(preset: Values, chosen: Values, settings: Settings, spaces: EnvironmentSpec) -> Values:
    """The preset, or else the default one, adapted to the environment and to the `chosen` values that go on top.

    Each rule that changes a setting is logged, with its reason.
    """
    encoder = _natural_network(spaces, settings.network).encoder
    rules: list[_Rule] = []
    if not preset:
        preset, rules = _default_preset(chosen, settings, spaces, encoder)
    kind = str((preset | chosen).get("agent.kind", AgentSettings.kind))
    values = {"network.encoder": encoder} | preset
    rules += _raw_units(preset, chosen)
    if chosen.get("agent.priority") == "loss":
        rules.append(_Rule("an actor's TD error is not on the scale of a loss", {"agent.first_priority": "max"}))
    rules += _for_dropped_wrappers(spaces)
    rules += _for_goals(preset, chosen, spaces, kind)
    for rule in rules:
        changes = {
            name: value
            for name, value in rule.values.items()
            if is_read(name, kind) and name not in chosen and value != _in_effect(name, values)
        }
        if changes:
            log.info("%s: %s", rule.reason, ", ".join(f"{name} = {inline(value)}" for name, value in changes.items()))
        values |= changes
    return {name: value for name, value in values.items() if is_read(name, kind)}


class _Rule(NamedTuple):
    reason: str
    values: Values


def _in_effect(name: str, preset: Values) -> object:
    """The value that a setting has unless one is given."""
    section, _, option = name.partition(".")
    return preset.get(name, getattr(section_class(section), option, None))


def _default_preset(
    chosen: Values, settings: Settings, spaces: EnvironmentSpec, encoder: str
) -> tuple[Values, list[_Rule]]:
    asked = require_traits(str(chosen.get("agent.kind", AgentSettings.kind)))
    able = (traits for traits in (asked, *_by_preference(chosen)) if _takes(traits, spaces))
    situation = family(settings.env.id), encoder, lambda: check_device(settings.learner.device)
    default = next(filter(None, (traits.default_preset(*situation) for traits in able)))
    preset = read_preset(default["run.preset"])
    # An agent and its encoder are what the other rules go by, so they count as a part of the preset.
    preset |= {name: default[name] for name in ("agent.kind", "network.encoder") if name in default}
    rules = [_Rule(f"preset {preset['run.preset']} is adapted to these observations", default)]
    if len(spaces.choices) > 1:
        traits = require_traits(str(preset.get("agent.kind", AgentSettings.kind)))
        rules.append(_Rule("the action has several branches", traits.for_branches))
    if "agent.epsilon" in chosen and "agent.epsilon_ladder" not in preset:
        rules.append(_Rule("the ladder would take the place of agent.epsilon", {"agent.epsilon_ladder": False}))
    return preset, rules


def _by_preference(chosen: Values) -> list[type[Traits]]:
    """The built-in agents. One whose own settings are given comes first."""
    agents, sections = built_in_traits(), {name.partition(".")[0] for name in chosen}
    return [
        agents[name] for name in sorted(agents, key=lambda name: (name not in sections, not agents[name].is_default))
    ]


def _raw_units(preset: Values, chosen: Values) -> Iterator[_Rule]:
    """A preset's normalising gives way to what the user has made for raw numbers."""
    if find_encoder(str(chosen.get("network.encoder", "mlp"))):
        yield _Rule("an encoder of your own gets raw observations", {"network.normalize_observations": False})
    for name, value in chosen.items():
        if matches(name, _IN_REWARD_UNITS) and value != _in_effect(name, preset):
            yield _Rule(f"{name} is given in the rewards' own units", {"agent.normalize_rewards": False})


def _for_dropped_wrappers(spaces: EnvironmentSpec) -> Iterator[_Rule]:
    switches = {OBSERVATION_NORMALIZER: "network.normalize_observations", REWARD_NORMALIZER: "agent.normalize_rewards"}
    for name in spaces.dropped_wrappers:
        log.warning("this run goes without the environment's %s: apex keeps such statistics in its checkpoints", name)
        yield _Rule(f"apex normalises in place of {name}", {switches[name]: True})


def _for_goals(preset: Values, chosen: Values, spaces: EnvironmentSpec, kind: str) -> Iterator[_Rule]:
    """The preset's sizes go on counting played steps. Hindsight gives way to sizes that do not suit it."""
    if not chosen.get("replay.hindsight", spaces.has_goals and not require_traits(kind).learns_from_sequences):
        return

    def number(name: str, source: Values) -> int:
        value = source.get(f"replay.{name}")
        return int(
            value if isinstance(value, int | float) and 0 < value < 2**63 else getattr(ReplaySettings, name) or 1
        )

    items_per_step = 1 + number("hindsight_goals", chosen)
    preset_min_size = number("min_size", preset)
    sizes = {"replay.capacity": items_per_step * number("capacity", preset)}
    capacity = number("capacity", sizes | chosen)
    sizes["replay.min_size"] = min(items_per_step * preset_min_size, max(preset_min_size, capacity // 2))
    has_room = _has_room_for_hindsight(capacity, number("min_size", sizes | chosen), number("shards", chosen))
    if has_room or "replay.hindsight" in chosen:
        yield _Rule("the environment has goals", {"replay.hindsight": True} | sizes)
    else:
        log.warning("this run has no hindsight, which %s", _ROOM_FOR_HINDSIGHT)


def _has_room_for_hindsight(capacity: int, min_size: int, shards: int) -> bool:
    return capacity >= 256 * shards and min_size <= 0.9 * capacity


def check_hindsight(settings: Settings, spaces: EnvironmentSpec, *, is_new: bool) -> None:
    """Stored spaces do not tell whether there are goals."""
    if not (replay := settings.replay).hindsight:
        return
    if settings.traits.learns_from_sequences:
        raise UsageError(f"replay.hindsight needs transitions, and {settings.agent.kind} learns from sequences")
    if is_new and not spaces.has_goals:
        raise UsageError(
            "replay.hindsight needs an environment with compute_reward, which gives the rewards that are paid. Its "
            "observation must be a Dict with an achieved_goal and a desired_goal of one shape, not stacked. "
            "A client's is out of an actor's reach"
        )
    if not _has_room_for_hindsight(replay.capacity, replay.min_size, replay.shards or 1):
        raise UsageError(f"replay.hindsight {_ROOM_FOR_HINDSIGHT}")


def check_masks(env: EnvSettings, spaces: EnvironmentSpec) -> None:
    """Refuse a wrapper that would play an action which the mask forbids."""
    for entry in env.wrappers if spaces.mask else ():
        if entry["name"] in ("MaxAndSkipObservation", "StickyAction"):
            raise UsageError(
                f"{entry['name']} would repeat an action that the mask has since forbidden: use ActionRepeat, "
                "which stops there, or set env.action_masks=false if the environment takes any action"
            )


def check_actions(kind: str, env_id: str, spaces: EnvironmentSpec) -> None:
    if not _takes(traits := require_traits(kind), spaces):
        space = type(spaces.action_space()).__name__
        problem = f"{env_id} has {space} actions, which the {kind} agent cannot take"
        if not traits.__module__.startswith("apex.agents."):
            raise UsageError(f"{problem}: if it can, give its class `action_spaces = (gymnasium.spaces.{space},)`")
        able = " or ".join(name for name, traits in built_in_traits().items() if _takes(traits, spaces))
        raise UsageError(
            f"{problem}: choose a --preset or agent.kind for {able}"
            + ", or the DiscretizeBoxes wrapper" * bool(spaces.bounds)
        )


def _takes(traits: type[Traits], spaces: EnvironmentSpec) -> bool:
    return isinstance(spaces.action_space(), tuple(traits.action_spaces))


def _natural_network(spaces: EnvironmentSpec, network: NetworkSettings) -> NetworkSettings:
    images = [image_shape(part, network) for part in spaces.inputs.values() if part.is_image]
    side = max((min(image[1:]) for image in images if image), default=0)
    return replace(network, encoder="small" if side > 32 else "minatar" if side >= 3 else "mlp")


def suitable_network(network: NetworkSettings, spaces: EnvironmentSpec, *, is_chosen: bool) -> NetworkSettings:
    """A preset's encoder gives way to one that fits, so that any agent runs on any environment."""
    if find_encoder(network.encoder) is None and network.options:
        raise UsageError(f"network.options are for an encoder of your own, not for {network.encoder}")
    if network.encoder == "mlp" and not network.layers and network.width != NetworkSettings.width:
        log.warning("network.width does nothing with network.layers = 0: see the agent's own settings")
    if network.encoder not in SMALLEST_SIDES or convolved(spaces, network):
        return network
    natural = _natural_network(spaces, network)
    shapes = ", ".join(str(part.shape) for part in spaces.leaves)
    problem = f"the {network.encoder} encoder cannot take observations of shape {shapes}"
    if is_chosen:
        raise UsageError(f"{problem}: try --set network.encoder={natural.encoder}")
    log.warning("%s, so this run uses %s", problem, natural.encoder)
    return natural
