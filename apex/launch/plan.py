"""From what a command asks for to checked settings. Whatever is wrong with them shows here, before anything starts."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from apex.config.changes import check_changes
from apex.config.settings import Settings, Values
from apex.config.sources import read_assignments, read_file, read_preset
from apex.envs.probing import probe
from apex.envs.registry import find_spec, import_extra
from apex.envs.user_code import import_user_code
from apex.experience.spaces import Spaces
from apex.launch.fitting import check_agent, fitting_network, starting_values
from apex.launch.items import item_fields
from apex.launch.machine import check_device
from apex.launch.memory import estimate_item_bytes
from apex.replay.ids import MAX_SHARDS
from apex.replay.manifest import Manifest
from apex.run.checkpoints import load_checkpoint
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.store.errors import UsageError

_BEFORE_PRESET = ("env.", "atari.", "learner.device", "agent.kind")
"""The settings that the choice of a preset follows."""
_INHERITED = (
    *("network.*", "agent.head", "agent.dueling", "agent.noisy", "agent.quantiles", "agent.cosines", "agent.atoms"),
    *("agent.v_min", "agent.v_max", "dpg.*_layers", "r2d2.core", "r2d2.size", "r2d2.sees_reward"),
)
"""What a run takes from the one whose weights it starts from, unless it is given."""


@dataclass(frozen=True)
class Request:
    """The settings that a command names itself. They go on top of a preset, or of a stored run's settings."""

    values: Values
    imports: tuple[str, ...]
    allowed_changes: tuple[str, ...]
    steps_here: bool = False
    """Whether this process will step environments, and so has a use for the one that shows their spaces."""
    probed: str | None = None
    """`Plan.probed`, from a supervisor that has seen the environment."""

    def import_code(self) -> None:
        import_user_code(self.imports, seed=0 if self.steps_here else None)

    @classmethod
    def load(
        cls,
        *,
        config: Path | None = None,
        assignments: Sequence[str] = (),
        flags: Values | None = None,
        imports: Sequence[str] = (),
        allowed_changes: Sequence[str] = (),
    ) -> "Request":
        values = (read_file(config) if config else {}) | read_assignments(list(assignments)) | (flags or {})
        if isinstance(env_id := values.get("env.id"), str) and ":" in env_id:
            module, _, values["env.id"] = env_id.rpartition(":")
            imports = [*imports, module]
        if isinstance(source := values.get("run.start_from"), str):
            values["run.start_from"] = str(Path(source).expanduser().resolve())
        return cls(values, tuple(imports), tuple(allowed_changes))


@dataclass(frozen=True)
class Plan:
    settings: Settings
    spaces: Spaces
    item_bytes: int
    imports: tuple[str, ...] = ()

    def probed(self) -> str:
        return json.dumps([self.spaces.to_dict(), self.item_bytes])

    def replay_manifest(self, name: str, primaries: int = 1) -> Manifest:
        replay = self.settings.replay
        fields = item_fields(self.settings, self.spaces)
        shards = replay.shards or min(primaries, MAX_SHARDS, replay.capacity)
        manifest = Manifest.new(name, fields, capacity=replay.capacity, alpha=replay.alpha, shards=shards)
        if replay.min_size > manifest.assured_size:
            raise UsageError(
                f"replay.min_size = {replay.min_size:,} might never be reached: whole blocks are evicted, so with "
                f"replay.capacity = {replay.capacity:,} it may be at most {manifest.assured_size:,}"
            )
        return manifest


def saved_settings(folder: RunFolder) -> Settings | None:
    return Settings.from_values(read_file(folder.config)) if folder.label() and folder.config.exists() else None


def plan_in_folder(request: Request, folder: RunFolder | None) -> Plan:
    if folder is None or (stored := saved_settings(folder)) is None:
        return make_plan(request)
    return make_plan(request, stored, folder.checkpoints.manifest())


def make_plan(request: Request, stored: Settings | None = None, manifest: RunManifest | None = None) -> Plan:
    """Plan a new run, or the resumption of one with `stored` settings.

    Its `manifest` saves building an environment, whose simulator a live actor may be using.
    """
    values = request.values
    preset = read_preset(values["run.preset"]) if "run.preset" in values else {}
    if stored:
        settings = Settings.from_values(
            stored.values() | ({} if preset.get("run.preset") == stored.run.preset else preset) | values
        )
        check_changes(stored, settings, request.allowed_changes)
        if manifest and _shaping(Settings.from_sections(manifest.settings)) == _shaping(settings):
            request.import_code()
            find_spec(settings.env.id)
            spaces, item_bytes = Spaces.from_dict(manifest.spaces), manifest.item_bytes
        else:
            spaces, estimate = _probe(request, settings, Spaces.from_dict(manifest.spaces) if manifest else None)
            check_agent(settings.values(), settings.env.id, spaces)
            item_bytes = estimate(settings)
    else:
        source = _source_values(values, preset)
        early = {name: value for name, value in (source | values).items() if name.startswith(_BEFORE_PRESET)}
        asked = Settings.from_values(early)
        spaces, estimate = _probe(request, asked, None)
        combined = starting_values(preset, asked, spaces) | source | values
        check_agent(combined, asked.env.id, spaces)
        settings = Settings.from_values(combined)
        item_bytes = estimate(settings)
    if settings.run.tensorboard:
        import_extra("tensorboard", "tensorboard")
    if settings.learner.device not in ("auto", "cpu"):
        check_device(settings.learner.device)
    network = fitting_network(settings.network, spaces, is_chosen="network.encoder" in values)
    plan = Plan(replace(settings, network=network), spaces, item_bytes, request.imports)
    plan.replay_manifest("check")
    return plan


def _shaping(settings: Settings) -> tuple[object, ...]:
    env = settings.env
    return env.id, env.kwargs, env.wrappers, env.frame_stack, env.action_masks, settings.atari


def _source_values(values: Values, preset: Values) -> Values:
    """The settings that make the network that of `run.start_from`, unless another agent is asked for."""
    if not isinstance(path := values.get("run.start_from"), str):
        return {}
    source = Settings.from_sections(load_checkpoint(Path(path)).manifest.settings).values()
    kind = source["agent.kind"]
    if values.get("agent.kind", preset.get("agent.kind", "dqn") if preset else kind) != kind:
        return {}
    inherited = {name: source[name] for name in source if any(fnmatchcase(name, each) for each in _INHERITED)}
    return inherited | {"agent.kind": kind}


def _probe(request: Request, settings: Settings, stored: Spaces | None) -> tuple[Spaces, Callable[[Settings], int]]:
    """The spaces, and the way to estimate an item's bytes. The user's code is imported afterwards, if not before."""
    if request.probed:
        request.import_code()
        described, item_bytes = json.loads(request.probed)
        return Spaces.from_dict(described), lambda _: item_bytes
    if request.steps_here:
        request.import_code()
    spaces, observations = probe(
        settings.env, settings.atari, imports=() if request.steps_here else request.imports, stored=stored
    )
    request.import_code()
    return spaces, lambda final: estimate_item_bytes(final, spaces, observations)
