"""What a process needs in order to run the user's code."""

from collections.abc import Iterator
from contextlib import contextmanager

from apex.core.files import anchored
from apex.envs.boundary import boundary
from apex.envs.closing import idle_envs
from apex.envs.user_code import remembering_imports
from apex.envs.watchdog import watchdog


@contextmanager
def hosting() -> Iterator[None]:
    """Around a whole command. Its environments are closed at its end, and the process is then as it was found."""
    with anchored(), boundary.drawn(), watchdog.on_duty(), idle_envs.kept(), remembering_imports():
        yield
