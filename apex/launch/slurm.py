"""Slurm's commands, and the nodes of the present job as the hosts of a run's actors."""

import os
import signal
import subprocess

from apex.errors import ApexError
from apex.launch.cluster import Connection
from apex.launch.pipe import Pipe

_SECONDS_TO_ANSWER = 60


def slurm(*command: str, ends_this_job: bool = False) -> str:
    """Run a command of Slurm, and return its output. Raises `ApexError` with its complaint.

    One that `ends_this_job` is among the job's processes, so its success may terminate it before it has exited.
    """
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER, check=False
        )
    except subprocess.TimeoutExpired:
        raise ApexError(f"`{' '.join(command)}` gave no answer within {_SECONDS_TO_ANSWER} s") from None
    if done.returncode and not (ends_this_job and done.returncode == -signal.SIGTERM):
        raise ApexError(f"`{' '.join(command)}` failed: {done.stderr.strip() or f'status {done.returncode}'}")
    return done.stdout.strip()


class SlurmAllocation:
    """Reaches each node through a job step of its own, so that the loss of one leaves the others running."""

    shares_files = True

    def __init__(self) -> None:
        self._nodes = slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()

    def address(self) -> str:
        """Ask a node, and another one if possible, where a step comes from. This node's name need not resolve."""
        others = [node for node in self._nodes if node != os.environ["SLURMD_NODENAME"]]
        return slurm(*_step_on((others or self._nodes)[0]), "printenv", "SLURM_LAUNCH_NODE_IPADDR").splitlines()[-1]

    def hosts(self) -> list[str]:
        return self._nodes

    def connect(self, host: str) -> Connection:
        return Pipe(_step_on(host))


def _step_on(node: str) -> list[str]:
    placement = [f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--overlap", "--whole"]
    return ["srun", *placement, "--job-name=actors", "--export=ALL", "--mpi=none", "--quiet"]
