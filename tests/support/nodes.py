"""Several hosts on one machine, on a network that has no way out, and a real Ray or Slurm on them.

Each node has its own network, process and mount namespaces, and a name that does not resolve. It ends with all its
processes when the test does, or after `LIFETIME` seconds.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import Process, is_gone, wait_for

LIFETIME = 900
NAMESPACES = ["--net", "--pid", "--mount", "--uts"]
SLURM = Path(sys.prefix, "servers", "slurm", "usr")


class Node:
    def __init__(self, network, name, address):
        self.name, self.address = name, address
        self._network = network
        self.scratch = Path(tempfile.mkdtemp(prefix="n", dir=network.scratch))
        own_tmpdir = f"mount --bind {self.scratch} {network.variables['TMPDIR']}"
        script = f"hostname {name} && {own_tmpdir} && ip link set lo up && echo && read -t {LIFETIME}"
        command = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-c", script]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline()
        (self.init,) = psutil.Process(self._holder.pid).children()

    def start(self, *command, folder=None, **variables):
        folder = folder or self._network.folder
        enter = ["nsenter", f"--target={self.init.pid}", *NAMESPACES, "env", f"--chdir={folder}"]
        environment = self._network.variables | variables
        log = self._network.logs / f"{self.name}-{Path(command[0]).name}-{secrets.token_hex(2)}.log"
        return Process([*enter, *command], folder, environment, log)

    def run(self, *command, **options):
        return self.start(*command, **options).ends().strip()

    def processes(self):
        """The command line of each of its processes."""
        found = {}
        namespace = Path(f"/proc/{self.init.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace and not is_gone(process):
                    found[process] = " ".join(process.cmdline())
        return found

    def leftovers(self):
        """What apex has running here, or lying in the temporary folder."""
        words = ("-m apex", "apex.core.process", "redis-server", "ray::Pipe", "submitit", "srun")
        running = [line for line in self.processes().values() if any(word in line for word in words)]
        return running + [path for path in self.scratch.glob("apex-*") if "apex-user" not in path.name]

    def lose_power(self):
        """Its link goes first, so that no peer is told of a closed connection."""
        self.run("ip", "link", "set", "eth0", "down")
        self.close()

    def close(self):
        self._holder.kill()
        self._holder.communicate()
        wait_for(lambda: is_gone(self.init), f"{self.name} to end")


class Network:
    """`login` holds the bridge that joins the nodes. No node has a default route."""

    def __init__(self, folder):
        if not shutil.which("ip") or os.geteuid() or subprocess.run(["unshare", *NAMESPACES, "true"]).returncode:
            pytest.skip("it takes root and iproute2 to make the nodes' namespaces")
        self.folder = folder
        self.logs = folder / ".logs"
        self.logs.mkdir()
        self.scratch = Path(tempfile.mkdtemp(dir="/tmp"))  # Short, since it holds sockets.
        self.variables = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        self.variables |= {"HOME": str(self.scratch), "RAY_TMPDIR": str(self.scratch), "RAY_USAGE_STATS_ENABLED": "0"}
        self.variables["TMPDIR"] = tempfile.mkdtemp(dir=self.scratch)
        self.login = Node(self, "login", "10.77.0.1")
        self.nodes = [self.login]
        self.login.run("sh", "-ec", f"ip link add eth0 type bridge; {_bring_up(self.login)}")

    def add(self, name):
        node = Node(self, name, f"10.77.0.{len(self.nodes) + 1}")
        self.nodes.append(node)
        # The pair is made from outside the process namespaces, where the new node's number means something.
        pair = f"ip link add to-{name} up master eth0 type veth peer name eth0 netns {node.init.pid}"
        subprocess.run(["nsenter", f"--target={self.login.init.pid}", "--net", *pair.split()], check=True)
        node.run("sh", "-ec", _bring_up(node))
        return node

    def wait_until_nothing_is_left(self):
        def leftovers():
            return [found for node in self.nodes if not is_gone(node.init) for found in node.leftovers()]

        with suppress(AssertionError):
            wait_for(lambda: not leftovers(), "apex to be gone", timeout=60)
        assert not leftovers(), leftovers()

    def close(self):
        for node in self.nodes:
            node.close()
        shutil.rmtree(self.scratch)
        for log in sorted(self.logs.iterdir(), key=os.path.getmtime):
            if (text := log.read_text()) and not text.startswith("{"):
                print(f"--- {log.name}\n{text[-4000:]}")


def _bring_up(node):
    return f"ip address add {node.address}/24 dev eth0; ip link set eth0 up"


def start_ray(network, node, cpus=1):
    """The login node is the head, and must come first."""
    ray = Path(sys.executable).with_name("ray")
    network.variables.setdefault("RAY_AUTH_MODE", "token")
    network.variables.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    role = ["--head", "--port=7470", "--include-dashboard=false"]
    if node is not network.login:
        role = [f"--address={network.login.address}:7470"]
    size = [f"--num-cpus={cpus}", "--object-store-memory=100000000"]
    options = ["--block", "--disable-usage-stats", f"--node-ip-address={node.address}", *role, *size]
    daemon = node.start(ray, "start", *options, folder="/", PYTHONUNBUFFERED="1", RAY_raylet_start_wait_time_s="200")
    wait_for(lambda: "runtime started" in daemon.output or not daemon.is_running, "Ray", timeout=240)
    assert daemon.is_running, daemon.output


def start_slurm(network, nodes):
    """The login node is the controller."""
    if not SLURM.exists():
        pytest.skip("Slurm is not there: scripts/fetch-slurm.sh fetches it")
    home, login = network.scratch, network.login
    (plugins,) = SLURM.glob("lib/*/slurm-wlm")
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"login({login.address})",
        "SlurmUser": "root",
        "PluginDir": plugins,
        "PlugStackConfig": os.devnull,
        "AuthInfo": f"socket={home}/munge.sock,cred_expire=15",  # A requeued job waits for as long.
        "StateSaveLocation": home / "state",
        "SlurmctldPidFile": home / "controller.pid",
        "SlurmdPidFile": home / "%n.pid",
        "SlurmdSpoolDir": home / "spool-%n",
        "SlurmdParameters": "config_overrides",
        "SlurmdTimeout": 30,
        "SchedulerParameters": "sched_interval=2,batch_sched_delay=0",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [f"NodeName={node.name} NodeAddr={node.address} CPUs=2 RealMemory=4000" for node in nodes]
    (home / "slurm.conf").write_text("\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES", ""]))
    (home / "munge.key").write_bytes(secrets.token_bytes(128))
    network.variables |= {
        "SLURM_CONF": str(home / "slurm.conf"),
        "PATH": os.pathsep.join([str(SLURM / "bin"), str(SLURM / "sbin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": f"{plugins}{os.pathsep}{plugins.parent}",
    }
    files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
    login.start("munged", "--foreground", "--force", f"--socket={home}/munge.sock", *files)
    wait_for((home / "munge.sock").exists, "munge")
    login.start("slurmctld", "-D")
    for node in nodes:
        node.start("slurmd", "-D", "-N", node.name, "-d", SLURM / "sbin" / "slurmstepd")
    wait_for(lambda: login.run("sinfo", "--noheader", "--format=%T %D") == f"idle {len(nodes)}", "idle nodes")
