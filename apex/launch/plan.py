"""From what a command asks for to checked settings. Whatever is wrong with them shows here, before anything starts."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from apex.config.changes import check_changes
from apex.config.settings import Settings, Values
from apex.config.sources import read_assignments, read_file, read_preset
from apex.envs.registry import find_spec, import_extra, make_envs
from apex.experience.spaces import Spaces
from apex.launch.fitting import check_agent, fitting_network, starting_values
from apex.launch.items import item_fields
from apex.launch.machine import choose_device
from apex.launch.memory import estimate_item_bytes
from apex.launch.user_code import import_user_code
from apex.replay.fields import Array
from apex.replay.ids import MAX_SHARDS
from apex.replay.manifest import Manifest
from apex.run.checkpoints import load_checkpoint
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.store.errors import UsageError

_BEFORE_PRESET = ("env.", "atari.", "learner.device", "agent.kind")
"""The settings that the choice of a preset follows."""


@dataclass(frozen=True)
class Request:
    """The settings that a command names itself. They go on top of a preset, or of a stored run's settings."""

    values: Values
    imports: tuple[str, ...]
    allowed_changes: tuple[str, ...]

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
        """Read the settings, and import the code that they and `imports` name."""
        values = (read_file(config) if config else {}) | read_assignments(list(assignments)) | (flags or {})
        if isinstance(env_id := values.get("env.id"), str) and ":" in env_id:
            module, _, values["env.id"] = env_id.rpartition(":")
            imports = [*imports, module]
        if isinstance(source := values.get("run.start_from"), str):
            values["run.start_from"] = str(Path(source).expanduser().resolve())
        import_user_code(imports)
        return cls(values, tuple(imports), tuple(allowed_changes))


@dataclass(frozen=True)
class Plan:
    settings: Settings
    spaces: Spaces
    item_bytes: int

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
            find_spec(settings.env.id)
            spaces, item_bytes = Spaces.from_dict(manifest.spaces), manifest.item_bytes
        else:
            spaces, observation = _probe(settings)
            check_agent(settings.values(), settings.env.id, spaces)
            item_bytes = estimate_item_bytes(settings, spaces, observation)
    else:
        early = {name: value for name, value in values.items() if name.startswith(_BEFORE_PRESET)}
        asked = Settings.from_values(early)
        spaces, observation = _probe(asked)
        combined = starting_values(preset, asked, spaces) | values
        check_agent(combined, asked.env.id, spaces)
        settings = Settings.from_values(combined)
        item_bytes = estimate_item_bytes(settings, spaces, observation)
        if settings.run.start_from:
            load_checkpoint(Path(settings.run.start_from))
    if settings.run.tensorboard:
        import_extra("tensorboard", "tensorboard")
    if settings.learner.device not in ("auto", "cpu"):
        choose_device(settings.learner.device)
    network = fitting_network(settings.network, spaces, is_chosen="network.encoder" in values)
    plan = Plan(replace(settings, network=network), spaces, item_bytes)
    plan.replay_manifest("check")
    return plan


def _shaping(settings: Settings) -> tuple[object, ...]:
    env = settings.env
    return env.id, env.kwargs, env.wrappers, env.frame_stack, env.action_masks, settings.atari


def _probe(settings: Settings) -> tuple[Spaces, Array]:
    with closing(make_envs(settings.env, settings.atari, seeds=[0])) as envs:
        return envs.spaces, envs.observations
