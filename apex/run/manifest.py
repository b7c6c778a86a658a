"""What a run is: its identity, its settings and its environment's spaces."""

import hashlib
import json
import shlex
from dataclasses import asdict, dataclass, field
from typing import Any

from apex.core.migrations import FORMAT, upgrade_manifest
from apex.errors import FormatError


@dataclass(frozen=True)
class RunManifest:
    id: str
    """Unique to the run, and the same in Redis, in its folder and in its checkpoints."""
    created: float
    """Unix time, by the server's clock."""
    folder: str
    """Where its learner writes."""
    settings: dict[str, Any]
    spaces: dict[str, Any]
    item_bytes: int
    """An estimate of what an item costs the server."""
    imports: tuple[str, ...] = ()
    """What its learner was given as `--import`. It is only ever shown, in the commands that apex advises."""
    revision: str = field(init=False, compare=False)
    """A hash of the settings as their learner wrote them, by which others notice that they have changed."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "revision", _revision(self.settings))

    def command(self, *words: str) -> str:
        """Write an apex command for this run, with the user's code that it needs, quoted for a shell."""
        return shlex.join(["apex", *words, *(word for module in self.imports for word in ("--import", module))])

    def to_json(self) -> str:
        stored = {"format": FORMAT, **asdict(self)}
        del stored["revision"]  # A checkpoint must not hold a hash of the secrets that it withholds.
        return json.dumps(stored)

    def state(self) -> dict[str, str]:
        """The fields by which a learner makes this the run's manifest."""
        return {"manifest": self.to_json(), "revision": _revision(self.settings)}

    @classmethod
    def from_json(cls, text: str | bytes) -> "RunManifest":
        """Read a manifest of any format, and upgrade it."""
        try:
            stored = json.loads(text)
            upgraded = upgrade_manifest(stored)
            manifest = cls(
                id=str(upgraded["id"]),
                created=float(upgraded["created"]),
                folder=str(upgraded["folder"]),
                settings=dict(upgraded["settings"]),
                spaces=dict(upgraded["spaces"]),
                item_bytes=int(upgraded["item_bytes"]),
                imports=tuple(map(str, upgraded["imports"])),
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FormatError(f"the run's manifest is damaged: {error!r}") from None
        object.__setattr__(manifest, "revision", _revision(stored["settings"]))
        return manifest


def _revision(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
