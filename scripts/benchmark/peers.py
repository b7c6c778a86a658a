"""Installs each peer from PyPI into an environment of its own, and runs its worker from `workers/` there."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

PEERS = {
    "cpprb": ["cpprb>=11,<12"],
    "reverb": ["dm-reverb[tensorflow]==0.14.0", "numpy<2"],
    "sb3": ["stable-baselines3>=2.7,<3", "torch==2.13.0", "box2d", "pygame-ce", "gymnasium[mujoco]"],
    "sbx": ["sbx-rl>=0.28,<0.29", "torch==2.13.0", "box2d", "pygame-ce", "gymnasium[mujoco]"],
    "torchrl": ["torchrl>=0.15,<0.16", "torch==2.14.1", "redis[hiredis]"],
}
_HOME = Path(sys.prefix, "peers")


def install(peer: str) -> Path:
    """Returns the environment's interpreter."""
    folder = _HOME / peer
    python, done = folder / "bin" / "python", folder / "installed.txt"
    if not done.exists() or done.read_text() != str(PEERS[peer]):
        print(f"installing {peer} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        if subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[peer]], check=False).returncode:
            sys.exit(f"{peer} could not be installed. Reverb needs Linux on x86-64, and Python 3.11")
        done.write_text(str(PEERS[peer]))
    return python


class Worker:
    """Takes one request per line of JSON, and is idle between requests."""

    def __init__(self, peer: str, *arguments: object) -> None:
        command: list[str | Path] = [
            install(peer),
            Path(__file__).parent / "workers" / f"{peer}_worker.py",
            *map(str, arguments),
        ]
        if peer == "reverb":  # Its server listens on every interface, so it gets a network with loopback alone.
            command = ["unshare", "--net", "--map-root-user", *command]
        variables = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"), "TF_CPP_MIN_LOG_LEVEL": "3"}
        self._peer = peer
        self._log = _HOME / peer / "worker.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        self.version: str = self._answer()

    def ask(self, *request: object) -> Any:
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        return self._answer()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _answer(self) -> Any:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"the worker of {self._peer} failed: see {self._log}")
        return json.loads(line)
