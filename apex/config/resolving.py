"""From what a command asks for to the checked spec of a run. Whatever is wrong shows here, before anything starts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from apex.config.agents import BUILT_IN_AGENTS, AgentSettings, NetworkSettings, find_agent_spec
from apex.config.defaults import ROOM_FOR_HINDSIGHT, default_values, has_room_for_hindsight
from apex.config.encoders import SMALLEST_SIDES, convolved, find_encoder, natural_encoder
from apex.config.memory import estimate_item_bytes
from apex.config.schema import Tag
from apex.config.sections import OBJECT_PREFIX, EnvSettings
from apex.config.settings import Settings, Values, check_changes, matches, tags_of
from apex.config.sources import Overrides, read_preset
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.errors import UsageError
from apex.replay.shard import MAX_SHARDS
from apex.replay.storage import Manifest
from apex.run.manifest import RunManifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvInfo:
    """What has been found out about the environment, and about the machine that learns from it."""

    spaces: EnvironmentSpec
    observations: Array | None = None
    """Consecutive ones, from which an item's size is estimated."""
    item_bytes: int = 0
    """A stored run's estimate, which holds if there are no observations."""
    family: str = "other"
    device: str = "cpu"
    """The type of the learner's device."""


@dataclass(frozen=True)
class RunSpec:
    """All that it takes to create a run, or to resume one."""

    settings: Settings
    spaces: EnvironmentSpec
    item_bytes: int
    """An estimate of what an item costs the server."""
    imports: tuple[str, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Where each setting came from, by its name. Those at their plain default are left out."""

    def to_dict(self) -> dict[str, Any]:
        """The spec in JSON's types, for the process that runs it."""
        return {
            "settings": self.settings.sections(),
            "spaces": self.spaces.to_dict(),
            "item_bytes": self.item_bytes,
            "imports": list(self.imports),
            "sources": dict(self.sources),
        }

    @classmethod
    def from_dict(cls, sent: Mapping[str, Any]) -> "RunSpec":
        """The inverse of `to_dict`. Import the user's code first, since it defines the settings of their agent."""
        settings = Settings.from_sections(sent["settings"])
        spaces = EnvironmentSpec.from_dict(sent["spaces"])
        return cls(settings, spaces, sent["item_bytes"], tuple(sent["imports"]), sent.get("sources", {}))

    @classmethod
    def from_manifest(cls, manifest: RunManifest) -> "RunSpec":
        return cls.from_dict(vars(manifest))

    def replay_manifest(self, name: str, primaries: int = 1) -> Manifest:
        replay = self.settings.replay
        fields = self.settings.item_fields(self.spaces)
        shards = replay.shards or min(primaries, MAX_SHARDS, replay.capacity)
        manifest = Manifest.new(name, fields, capacity=replay.capacity, alpha=replay.alpha, shards=shards)
        if replay.min_size > manifest.assured_size:
            raise UsageError(
                f"replay.min_size = {replay.min_size:,} might never be reached: whole blocks are evicted, so with "
                f"replay.capacity = {replay.capacity:,} it may be at most {manifest.assured_size:,}"
            )
        return manifest


def resolve(
    overrides: Overrides, env: EnvInfo, stored: Settings | None = None, *, start_from: Settings | None = None
) -> RunSpec:
    """Decide every setting of a run. It touches nothing outside its arguments, but it logs what it decides.

    A run with `stored` settings is resumed. For a new one, `start_from` has the settings of `run.start_from`.
    """
    if stored:
        settings = resumed_settings(overrides, stored)
        sources = dict.fromkeys(settings.values(), "stored run")
        sources |= dict.fromkeys(_other_preset(overrides, stored), f"preset {settings.run.preset}")
        _check_actions(settings.agent.kind, settings.env.id, env.spaces)
    else:
        settings, sources = _new_settings(overrides, env, start_from)
    if env.spaces.is_native or settings.env.native:
        changes = _native_values(settings, env.spaces, overrides.values)
        settings = Settings.from_values(settings.values() | changes)
        sources |= dict.fromkeys(changes, "the simulator is natively vectorised")
    sources |= overrides.sources
    network = _fitting_network(settings.network, env.spaces, is_given="network.encoder" in overrides.values)
    if network != settings.network:
        sources["network.encoder"] = f"{settings.network.encoder} cannot take the observation"
    settings = replace(settings, network=network)
    item_bytes = env.item_bytes
    if env.observations is not None:
        item_bytes = estimate_item_bytes(settings, env.spaces, env.observations)
    spec = RunSpec(settings, env.spaces, item_bytes, overrides.imports, sources)
    spec.replay_manifest("check")
    if settings.replay.hindsight:
        _check_hindsight(settings, has_goals=env.spaces.has_goals or stored is not None)  # Stored spaces do not tell.
    return spec


def probe_settings(overrides: Overrides) -> Settings:
    """The settings with which a new run's environment is probed. No preset has a say in them, since it follows."""
    values = overrides.values
    if "run.preset" in values:
        read_preset(values["run.preset"])  # A mistyped name is refused before a slow probe.
    early = ("env.*", "atari.*", "learner.device")
    return Settings.from_values({name: value for name, value in values.items() if matches(name, early)})


def resumed_settings(overrides: Overrides, stored: Settings) -> Settings:
    """The stored settings with the overrides on top. Raises `UsageError` for a change that is not allowed."""
    before = Settings.from_values(stored.values())  # The code of a user's agent may have been imported since.
    after = Settings.from_values(before.values() | _other_preset(overrides, before) | overrides.values)
    if "replay.min_size" in overrides.values and "replay.warm_up_seconds" not in overrides.values:
        after = replace(after, replay=replace(after.replay, warm_up_seconds=None))  # As in a new run, it holds exactly.
    if before.env.fingerprint is None:  # A run that has no fingerprint goes on without one.
        after = replace(after, env=replace(after.env, fingerprint=None))
    is_other_object = before.env.id == after.env.id and before.env.fingerprint != after.env.fingerprint
    if is_other_object and not matches("env.fingerprint", overrides.allowed_changes):
        raise UsageError(
            f"this run was trained on another {before.env.id.removeprefix(OBJECT_PREFIX)} than the one given as env: "
            "its code, a value that it reads, or Python's version differs. Start a new run with another `out`, or if "
            'it makes the same environment, add allow_change=["env.fingerprint"]'
        )
    check_changes(before, after, overrides.allowed_changes)
    return after


def _other_preset(overrides: Overrides, stored: Settings) -> Values:
    """The preset that a resume names, unless the run began with it."""
    name = overrides.values.get("run.preset", stored.run.preset)
    return {} if name == stored.run.preset else read_preset(name)


def _new_settings(overrides: Overrides, env: EnvInfo, start_from: Settings | None) -> tuple[Settings, dict[str, str]]:
    """From the bottom: the preset, the rules, the network of `start_from`, and the overrides."""
    env_settings = probe_settings(overrides).env
    _check_wrappers(env_settings, env.spaces)
    inherited = _inherited_values(overrides.values, start_from) if start_from else {}
    given = inherited | overrides.values
    defaults, sources = default_values(given, env.spaces, family=env.family, device=env.device)
    values = defaults | given
    _check_actions(str(values.get("agent.kind", AgentSettings.kind)), env_settings.id, env.spaces)
    return Settings.from_values(values), sources | dict.fromkeys(inherited, "--start-from")


def _native_values(settings: Settings, spaces: EnvironmentSpec, given: Values) -> Values:
    """The settings that follow from one simulator's stepping all of an actor's environments."""
    name = settings.env.id
    envs = spaces.native_envs or settings.usual_envs
    if given.get("actor.envs") and settings.actor.envs != envs:
        raise UsageError(
            f"actor.envs = {settings.actor.envs:,}, but {name} is built with {envs:,} environments: "
            "leave actor.envs out, or build it with that many"
        )
    if settings.actor.overlap or (settings.env.workers or 0) > 1:
        raise UsageError(
            f"{name} steps all its environments at once, so actor.overlap and env.workers cannot divide them: "
            "leave those out, and add actors for more simulators"
        )
    log.info("%s is natively vectorised, so an actor steps its %s environments in one call", name, f"{envs:,}")
    values = {"env.native": True, "env.workers": settings.env.workers or 0, "actor.envs": envs, "actor.overlap": False}
    # An actor cannot flush within a step, and the throttle's slack grows with a flush.
    return values if "actor.flush" in given else values | {"actor.flush": max(settings.actor.flush, envs)}


def _inherited_values(given: Values, source: Settings) -> Values:
    """The settings that make the network that of `source`, unless another agent is asked for."""
    kind = source.agent.kind
    asked = kind
    if "run.preset" in given:
        asked = read_preset(given["run.preset"]).get("agent.kind", AgentSettings.kind)
    if given.get("agent.kind", asked) != kind:
        return {}
    log.info("the agent's and the network's settings are those of %s, unless they are given", given["run.start_from"])
    # Nothing tells which of its own settings shape the network of a user's agent, so all go along.
    own = [] if source.agent_spec.is_built_in else [f"{kind}.*"]
    return {
        name: value for name, value in source.values().items() if Tag.INHERITED in tags_of(name) or matches(name, own)
    }


def _check_wrappers(env: EnvSettings, spaces: EnvironmentSpec) -> None:
    """Refuse a wrapper that would play an action which the mask forbids, and warn of those that are dropped."""
    for entry in env.wrappers:
        if spaces.mask and entry["name"] in ("MaxAndSkipObservation", "StickyAction"):
            raise UsageError(
                f"{entry['name']} would repeat an action that the mask has since forbidden: use ActionRepeat, "
                "which stops there, or set env.action_masks=false if the environment takes any action"
            )
    for name in spaces.dropped_wrappers:
        log.warning("this run goes without the environment's %s: apex keeps such statistics in its checkpoints", name)


def _check_actions(kind: str, env_id: str, spaces: EnvironmentSpec) -> None:
    agent_spec = find_agent_spec(kind)
    if agent_spec.takes_actions(spaces):
        return
    space = "both discrete and continuous" if spaces.mixed_choices else type(spaces.action_space()).__name__
    problem = f"{env_id} has {space} actions, which the {kind} agent cannot take"
    if not (agent_spec.is_built_in or spaces.mixed_choices):
        raise UsageError(f"{problem}: if it can, give its class `action_spaces = (gymnasium.spaces.{space},)`")
    able = [name for name, each in BUILT_IN_AGENTS.items() if each.takes_actions(spaces)]
    remedy = f"choose a --preset or agent.kind for {' or '.join(able)}"
    if spaces.bounds:
        remedy += ", or the DiscretizeBoxes wrapper"
    raise UsageError(f"{problem}: {remedy}")


def _check_hindsight(settings: Settings, *, has_goals: bool) -> None:
    if settings.agent_spec.learns_from_sequences:
        raise UsageError(f"replay.hindsight needs transitions, and {settings.agent.kind} learns from sequences")
    if not has_goals:
        raise UsageError(
            "replay.hindsight needs an environment with compute_reward, which gives the rewards that are paid. Its "
            "observation must be a Dict with an achieved_goal and a desired_goal of one shape, not stacked. "
            "A client's is out of an actor's reach, and so is that of a VectorEnv"
        )
    replay = settings.replay
    if not has_room_for_hindsight(replay.capacity, replay.min_size, replay.shards or 1):
        raise UsageError(f"replay.hindsight {ROOM_FOR_HINDSIGHT}")


def _fitting_network(network: NetworkSettings, spaces: EnvironmentSpec, *, is_given: bool) -> NetworkSettings:
    """Replace a preset's encoder that cannot take the observation, so that any preset runs on any environment."""
    if find_encoder(network.encoder):
        return network
    if network.options:
        raise UsageError(f"network.options are for an encoder of your own, not for {network.encoder}")
    if network.encoder == "mlp" and not network.layers and network.width != NetworkSettings.width:
        log.warning("network.width does nothing with network.layers = 0: see the agent's own settings")
    if network.encoder not in SMALLEST_SIDES or convolved(spaces, network):
        return network
    natural = natural_encoder(spaces, network)
    shapes = ", ".join(str(part.shape) for part in spaces.leaves)
    problem = f"the {network.encoder} encoder cannot take observations of shape {shapes}"
    if is_given:
        raise UsageError(f"{problem}: try --set network.encoder={natural}")
    log.warning("%s, so this run uses %s", problem, natural)
    return replace(network, encoder=natural)
