"""Starts the program of `apex.launch.host`, and carries bytes to and from it.

Ray is sent this module by value, so it imports nothing of apex. A node without apex can then say so.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

_SECONDS_TO_END = 15.0


class Pipe:
    """The program runs under `prefix`, such as an `srun` command, with these further `variables` in its environment."""

    def __init__(self, prefix: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            [*prefix, sys.executable, "-P", "-m", "apex.launch.host"],
            bufsize=0,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops its roles in order.
        )

    def read(self) -> bytes:
        """Wait for output. It is empty once the program has ended."""
        assert self._process.stdout
        output = self._process.stdout.read(1 << 16)
        if not output:
            self._process.stdout.close()
        return output

    def write(self, data: bytes) -> None:
        """Send input. If the program has ended, `read` is the one to tell."""
        assert self._process.stdin
        unsent = memoryview(data)
        with suppress(OSError, ValueError):
            while unsent:
                unsent = unsent[self._process.stdin.write(unsent) :]

    def close(self) -> None:
        """End the input, at which the program stops its roles and exits. It is killed if it does not."""
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
