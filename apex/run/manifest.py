"""What a run is: its identity, its settings and its environment's spaces."""

import hashlib
import json
import shlex
from dataclasses import asdict, dataclass
from typing import Any

from apex.errors import FormatError, check_format

FORMAT = 1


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

    @property
    def revision(self) -> str:
        return hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:16]

    def command(self, *words: str) -> str:
        """An apex command for this run, with the user's code that it needs, quoted for a shell."""
        return shlex.join(["apex", *words, *(word for module in self.imports for word in ("--import", module))])

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    def state(self) -> dict[str, str]:
        """The fields by which a learner makes this the run's manifest."""
        return {"manifest": self.to_json(), "revision": self.revision}

    @classmethod
    def from_json(cls, text: str | bytes) -> "RunManifest":
        try:
            stored = json.loads(text)
            check_format("the run", stored["format"], FORMAT)
            identity = str(stored["id"]), float(stored["created"]), str(stored["folder"])
            shape = dict(stored["settings"]), dict(stored["spaces"]), int(stored["item_bytes"])
            return cls(*identity, *shape, tuple(map(str, stored.get("imports", ()))))
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"the run's manifest is damaged: {error!r}") from None
