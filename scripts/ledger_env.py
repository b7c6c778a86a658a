"""CartPole that writes down every step, so that the replay can be audited against what really happened."""

import os
import secrets
import signal
from pathlib import Path

import gymnasium
import numpy as np

ENTRY = np.dtype([("episode", "<i8"), ("obs", "<f4", 4), ("action", "i1"), ("next_obs", "<f4", 4), ("end", "i1")])
TERMINATED, TRUNCATED = 1, 2
HOME = Path.cwd()


class Ledger(gymnasium.Wrapper):
    """A step is in the file before the actor hears of it, so no kill can come between the two."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._file = (HOME / f"ledger-{os.getpid()}-{secrets.token_hex(4)}.bin").open("ab", buffering=0)
        self._order = HOME / f"misbehave-{os.getpid()}"

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        # The seed is ignored, since apex replays one to try for a shared simulator, and no two steps may look alike.
        self._obs, info = self.env.reset()
        self._episode = secrets.randbits(62)
        return self._obs, info

    def step(self, action: int) -> tuple:
        if self._order.exists():
            self._misbehave()
        obs, reward, terminated, truncated, info = self.env.step(action)
        end = TERMINATED if terminated else TRUNCATED * truncated
        self._file.write(np.array((self._episode, self._obs, action, obs, end), ENTRY).tobytes())
        self._obs = obs
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        self._file.close()

    def _misbehave(self) -> None:
        self._order.unlink()
        os.chdir("/")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(1, b"engine: lost the world\n")
        raise SystemExit(3)


def make() -> Ledger:
    return Ledger()


gymnasium.register("Ledger-v0", make)
