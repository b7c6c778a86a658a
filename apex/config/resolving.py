"""From what a command asks for to checked settings. Whatever is wrong with them shows here, before anything starts."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from apex.agents.devices import check_device
from apex.agents.settings import AgentSettings
from apex.config.changes import NETWORK_SHAPING, check_changes, describe_changes
from apex.config.defaults import check_actions, check_hindsight, check_masks, starting_values, suitable_network
from apex.config.memory import estimate_item_bytes
from apex.config.request import Request
from apex.config.settings import Settings, Values, check_shared_sections, matches
from apex.config.sources import read_file, read_preset
from apex.core.lazy import import_extra
from apex.core.migrations import complete_settings
from apex.core.spaces import EnvironmentSpec
from apex.envs.make import probe
from apex.envs.registry import find_spec
from apex.envs.settings import OBJECT_PREFIX, REMOTE
from apex.errors import UsageError
from apex.replay.shard import MAX_SHARDS
from apex.replay.storage import Manifest
from apex.run.checkpoints import load_checkpoint
from apex.run.demo_buffers import demo_files
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.state import read_manifest
from apex.store.connection import Store

log = logging.getLogger(__name__)

_BEFORE_PRESET = ("env.", "atari.", "learner.device")
"""The settings that the choice of a preset follows."""
_IN_ITEMS = ("agent.gamma", "agent.n_step", "agent.reward_*")
"""The settings that are worked into stored returns."""
_Estimate = Callable[[Settings], int]
"""Gives an item's bytes."""


class NoSpacesYetError(UsageError):
    def __init__(self) -> None:
        super().__init__("this needs the environment's spaces, which only a client or an actor knows: name an --env")


@dataclass(frozen=True)
class RunSpec:
    """All that it takes to create a run."""

    settings: Settings
    spaces: EnvironmentSpec
    item_bytes: int
    imports: tuple[str, ...] = ()

    def probed(self) -> str:
        return json.dumps([self.spaces.to_dict(), self.spaces.has_goals, self.item_bytes])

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


def saved_settings(folder: RunFolder) -> Settings | None:
    if not (folder.label() and folder.config.exists()):
        return None
    return Settings.from_values(complete_settings(read_file(folder.config)))


def resolve_in_folder(request: Request, folder: RunFolder | None) -> RunSpec:
    if folder is None or (stored := saved_settings(folder)) is None:
        return resolve(request)
    spec = resolve(request, stored, saved.manifest if (saved := folder.checkpoints.header()) else None)
    stale = [name for name in describe_changes(stored, spec.settings) if matches(name, _IN_ITEMS)]
    if stale and demo_files(folder.demos):
        raise UsageError(
            f"the run's demonstrations were made with the old {stale[0]}, and would stay so: "
            f"remove {folder.demos}, and give --demos again"
        )
    return spec


def resolve_with_server(request: Request, spec: RunSpec, store: Store, name: str, folder: RunFolder) -> RunSpec:
    """Check that the server's run of this name, if it has one, is the folder's. Its settings then come first."""
    store.check_server()
    found = read_manifest(store, name)
    if found is None:
        if folder.label() is None:
            folder.check_owner(None, name)
        return spec
    folder.check_owner(found.id, name)
    if folder.label() is None and found.folder != str(folder.path.resolve()):
        raise UsageError(
            f"{store.address} already has a run named {name!r}, whose folder is {found.folder}: "
            "resume it with that as --out, or choose another --run"
        )
    if saved_settings(folder):
        check_changes(Settings.from_sections(found.settings), spec.settings, request.allowed_changes)
        return spec
    return resolve(request, Settings.from_sections(found.settings), found)


def resolve(request: Request, stored: Settings | None = None, manifest: RunManifest | None = None) -> RunSpec:
    """For a new run, or for resuming one with `stored` settings and perhaps a `manifest`."""
    values = request.values
    preset = read_preset(values["run.preset"]) if "run.preset" in values else {}
    settings, spaces, estimate = _resumed(request, preset, stored, manifest) if stored else _new(request, preset)
    if settings.run.tensorboard:
        import_extra("tensorboard", "tensorboard")
    if settings.learner.device not in ("auto", "cpu"):
        check_device(settings.learner.device)
    network = suitable_network(settings.network, spaces, is_chosen="network.encoder" in values)
    spec = RunSpec(replace(settings, network=network), spaces, estimate(settings), request.imports)
    spec.replay_manifest("check")
    check_hindsight(settings, spaces, is_new=stored is None)
    return spec


def _new(request: Request, preset: Values) -> tuple[Settings, EnvironmentSpec, _Estimate]:
    chosen = _inherited_values(request.values, preset) | request.values
    early = Settings.from_values({name: value for name, value in chosen.items() if name.startswith(_BEFORE_PRESET)})
    spaces, estimate = _probe(request, early, None)
    check_masks(early.env, spaces)
    values = starting_values(preset, chosen, early, spaces) | chosen
    check_actions(str(values.get("agent.kind", AgentSettings.kind)), early.env.id, spaces)
    return Settings.from_values(values), spaces, estimate


def _resumed(
    request: Request, preset: Values, stored: Settings, manifest: RunManifest | None
) -> tuple[Settings, EnvironmentSpec, _Estimate]:
    """The manifest saves building an environment, whose simulator a live actor may be using."""

    def checked() -> Settings:
        before = Settings.from_values(stored.values())
        other_preset = {} if preset.get("run.preset") == before.run.preset else preset
        after = Settings.from_values(before.values() | other_preset | request.values)
        after = _with_same_object(before, after, request.allowed_changes)
        check_changes(before, after, request.allowed_changes)
        return after

    settings = checked()
    if manifest and _shaping(Settings.from_sections(manifest.settings)) == _shaping(settings):
        request.import_code()
        if not is_elsewhere(request, settings):
            find_spec(settings.env.id)
        spaces, estimate = EnvironmentSpec.from_dict(manifest.spaces), _constant(manifest.item_bytes)
    else:
        spaces, estimate = _probe(request, settings, EnvironmentSpec.from_dict(manifest.spaces) if manifest else None)
    check_actions(settings.agent.kind, settings.env.id, spaces)
    return checked(), spaces, estimate  # Only now is the code there that checks a user's agent's own settings.


def _with_same_object(before: Settings, after: Settings, allowed: tuple[str, ...]) -> Settings:
    """Refuse another function of the same name. A run that has no fingerprint goes on without one."""
    if before.env.fingerprint is None:
        return replace(after, env=replace(after.env, fingerprint=None))
    is_other = before.env.id == after.env.id and before.env.fingerprint != after.env.fingerprint
    if is_other and not matches("env.fingerprint", allowed):
        raise UsageError(
            f"this run was trained on another {before.env.id.removeprefix(OBJECT_PREFIX)} than the one given as env: "
            "its code, a value that it reads, or Python's version differs. Start a new run with another `out`, or if "
            'it makes the same environment, add allow_change=["env.fingerprint"]'
        )
    return after


def is_elsewhere(request: Request, settings: Settings) -> bool:
    """Whether this host does without the environment."""
    return settings.env.id == REMOTE or (settings.env.spaces_from_actor and not request.steps_here)


def _constant(item_bytes: int) -> _Estimate:
    return lambda _: item_bytes


def _shaping(settings: Settings) -> tuple[object, ...]:
    env = settings.env
    return env.id, env.kwargs, env.wrappers, env.frame_stack, env.action_masks, settings.atari


def _inherited_values(values: Values, preset: Values) -> Values:
    """The settings that make the network that of `run.start_from`, unless another agent is asked for."""
    if not isinstance(path := values.get("run.start_from"), str):
        return {}
    source = Settings.from_sections(load_checkpoint(Path(path)).manifest.settings)
    kind = source.agent.kind
    if values.get("agent.kind", preset.get("agent.kind", AgentSettings.kind) if preset else kind) != kind:
        return {}
    patterns = (*NETWORK_SHAPING, "agent.v_m*", *(f"{kind}.{each}" for each in source.traits.inherited_settings))
    log.info("the agent's and the network's settings are those of %s, unless they are given", path)
    return {name: value for name, value in source.values().items() if matches(name, patterns)}


def _probe(request: Request, settings: Settings, stored: EnvironmentSpec | None) -> tuple[EnvironmentSpec, _Estimate]:
    """The spaces, and the way to estimate an item's bytes. The user's code is imported afterwards, if not before."""
    if request.probed:
        request.import_code()
        described, has_goals, item_bytes = json.loads(request.probed)
        return replace(EnvironmentSpec.from_dict(described), has_goals=has_goals), _constant(item_bytes)
    if request.steps_here:
        request.import_code()
    if is_elsewhere(request, settings):
        check_shared_sections(request.values)  # Now, and not after a wait.
        if request.ask_for_spaces is None:
            raise NoSpacesYetError
        spaces, observations = request.ask_for_spaces(settings)
    else:
        imports = () if request.steps_here else request.imports
        spaces, observations = probe(settings.env, settings.atari, imports=imports, stored=stored)
    request.import_code()
    spaces = spaces.with_boxes_that_hold(observations)
    return spaces, lambda final: estimate_item_bytes(final, spaces, observations)
