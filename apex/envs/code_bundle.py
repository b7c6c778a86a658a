"""How the user's code travels to the processes that apex starts."""

import dataclasses
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any, Self

import cloudpickle

from apex.envs.isolation import boundary, import_user_code
from apex.errors import UsageError


@dataclasses.dataclass(frozen=True)
class CodeBundle:
    """Modules to import, and optionally one pickled object, which may hold what a script or a notebook has defined.

    A bundle goes only by the channel from a process to its own child. It is never stored, on disk or in Redis.
    """

    imports: tuple[str, ...] = ()
    pickled: bytes | None = None
    path: tuple[str, ...] = ()
    """The sender's `sys.path`, where the modules that the pickle names are found."""
    seed: int | None = None
    """For the imports, as in `import_user_code`."""

    @classmethod
    def of(cls, value: object, imports: Sequence[str] = ()) -> Self:
        """Pickle `value`. If it cannot be, raise a `UsageError` that holds only the cause."""
        pickled = io.BytesIO()
        try:
            _Pickler(pickled).dump(value)
        except Exception as error:  # The user's objects may raise anything.
            raise UsageError(f"{type(error).__name__}: {error}") from None
        return cls(tuple(imports), pickled.getvalue(), tuple(sys.path))

    def load(self) -> Any:
        """Import the modules, and return the object, if there is one."""
        if self.path:
            sys.path[:] = self.path
        import_user_code(self.imports, seed=self.seed)
        if self.pickled is None:
            return None
        with boundary.in_user_code():
            return pickle.loads(self.pickled)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends `dataclasses.MISSING` by name. A dataclass that is sent by value would take a copy of it for a default."""

    def reducer_override(self, value: Any) -> Any:
        return (getattr, (dataclasses, "MISSING")) if value is dataclasses.MISSING else super().reducer_override(value)
