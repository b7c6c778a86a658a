"""What a command asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from apex.config.settings import Settings, Values, matches
from apex.config.sources import read_assignments, read_file
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.envs.isolation import import_user_code
from apex.envs.registry import find_spec, fingerprint
from apex.envs.settings import OBJECT_PREFIX


@dataclass(frozen=True)
class Request:
    """The settings that a command names itself. They go on top of a preset, or of a stored run's settings."""

    values: Values
    imports: tuple[str, ...]
    allowed_changes: tuple[str, ...]
    steps_here: bool = False
    """Whether this process will step environments, and so has a use for the one that shows their spaces."""
    probed: str | None = None
    """`RunSpec.probed`, from a supervisor that has seen the environment."""
    ask_for_spaces: Callable[[Settings], tuple[EnvironmentSpec, Array]] | None = None
    """For an environment that is not on this host. It waits for a client or an actor, and returns what `probe` does."""
    demos: tuple[str, ...] = ()
    clip_actions: bool = False
    """Of those demonstrations."""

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
        if str(given := (flags or {}).get("env.id")).startswith(OBJECT_PREFIX):
            values["env.fingerprint"] = fingerprint(find_spec(str(given)).entry_point)
        if matches("env.id", allowed_changes):
            allowed_changes = [*allowed_changes, "env.fingerprint"]
        if isinstance(source := values.get("run.start_from"), str):
            values["run.start_from"] = str(Path(source).expanduser().resolve())
        return cls(values, tuple(imports), tuple(allowed_changes))
