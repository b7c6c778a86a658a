"""When and why training last stopped. A run has this in its folder and in Redis, until a learner takes it up again."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from apex.core.files import replace_file
from apex.errors import FormatError, check_format

FORMAT = 1


@dataclass(frozen=True)
class Ending:
    state: Literal["finished", "stopped", "failed"]
    reason: str
    time: float = field(default_factory=time.time)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def from_json(cls, text: bytes | None) -> "Ending | None":
        """It only informs, so one that cannot be read counts as none."""
        with suppress(ValueError, KeyError, TypeError, FormatError):
            stored = json.loads(text or b"")
            check_format("the ending", stored["format"], FORMAT)
            return cls(stored["state"], str(stored["reason"]), float(stored["time"]))
        return None

    @classmethod
    def read(cls, path: Path) -> "Ending | None":
        with suppress(OSError):
            return cls.from_json(path.read_bytes())
        return None

    def write(self, path: Path) -> None:
        with suppress(OSError):  # A full disk may be the very reason.
            replace_file(path, self.to_json().encode(errors="replace") + b"\n")
