"""Solves CartPole across six network namespaces, with delay and through a partition, and audits the replay.

    python -m scripts.network [--delay-ms 20]

Three hosts are the primaries of a cluster, one is the learner, and two run actors. All of them lie inside a
namespace that this script makes for itself, with no way out. It needs Linux, `ip` and /dev/net/tun.
"""

import argparse
import ctypes
import fcntl
import os
import queue
import select
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from scripts import ledger_env
from scripts.faults import audit
from tests.support.cluster import Cluster, Member
from tests.support.processes import Commands, wait_for

T = TypeVar("T")

_CLONE_NEWNET, _TUNSETIFF, _TUN_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1001
_INSIDE = "APEX_OWN_NETWORK"
PARTITION_SECONDS = 15


def plug_in(address: str) -> int:
    """Give this thread's network an interface. Returns the file through which its packets pass."""
    wire = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(wire, _TUNSETIFF, struct.pack("16sH22x", b"wire", _TUN_WITHOUT_HEADER))
    for command in ("link set lo up", f"address add {address}/24 dev wire", "link set wire mtu 9000 up"):
        subprocess.run(["ip", *command.split()], check=True)
    return wire


class Host:
    """A thread in a network of its own. The processes that it starts are in that network too."""

    def __init__(self, address: str, site: str) -> None:
        self.address, self.site = address, site
        self._thread = ThreadPoolExecutor(1)
        if self.run(partial(ctypes.CDLL(None).unshare, _CLONE_NEWNET)):
            sys.exit("cannot make a network namespace")
        self.wire = self.run(partial(plug_in, address))

    def run(self, work: Callable[[], T]) -> T:
        return self._thread.submit(work).result()


class Switch:
    """Delays each packet between two sites, and drops those that would enter or leave `cut_off`."""

    def __init__(self, hosts: list[Host], delay: float) -> None:
        self.cut_off: set[Host] = set()
        self._hosts = {socket.inet_aton(host.address): host for host in hosts}
        self._delay = delay
        self._delayed: queue.SimpleQueue[tuple[float, int, bytes]] = queue.SimpleQueue()
        for work in (self._receive, self._deliver):
            threading.Thread(target=work, daemon=True).start()

    def _receive(self) -> None:
        senders = {host.wire: host for host in self._hosts.values()}
        while True:
            for wire in select.select(list(senders), [], [])[0]:
                packet, sender = os.read(wire, 65536), senders[wire]
                receiver = self._hosts.get(packet[16:20]) if packet[0] >> 4 == 4 else None
                if receiver is None or (sender in self.cut_off) != (receiver in self.cut_off):
                    continue
                if sender.site == receiver.site:
                    os.write(receiver.wire, packet)
                else:
                    self._delayed.put((time.monotonic() + self._delay, receiver.wire, packet))

    def _deliver(self) -> None:
        while True:
            due, wire, packet = self._delayed.get()
            time.sleep(max(0, due - time.monotonic()))
            with suppress(OSError):
                os.write(wire, packet)


def run(apex: Commands, switch: Switch, servers: list[Host], learner_host: Host, actor_hosts: list[Host]) -> None:
    started, code = time.monotonic(), f"--import={ledger_env.__file__}"
    settings = [
        "--env=Ledger-v0",
        "--steps=2e6",
        "--stop-at-return=475",
        "--time-limit=10m",
        "--set=replay.capacity=3e6",
    ]
    # With a round trip this long, each must carry more, and the throttle must allow more to be on its way.
    settings += ["--set=actor.flush=256", "--set=replay.slack=1024"]
    roles = [learner_host.run(partial(apex.start, "learner", code, *settings))]
    roles += [host.run(partial(apex.start, "actor", code)) for host in actor_hosts]
    wait_for(lambda: apex.status()["env_steps"] > 10_000, "the run to get going", timeout=300)
    switch.cut_off = {servers[2], actor_hosts[1]}
    print(
        f"cut a primary and an actor off for {PARTITION_SECONDS} s, after {time.monotonic() - started:.0f} s",
        flush=True,
    )
    time.sleep(PARTITION_SECONDS)
    switch.cut_off = set()
    wait_for(lambda: not roles[0].is_running, "the run to end", timeout=660)
    assert all("waiting for Redis" in role.ends() for role in roles), "a role never felt the partition"
    status = apex.status()
    assert "the score reached" in status["reason"], status["reason"]
    print(f"{status['reason']}, after {status['env_steps']:,} steps and {time.monotonic() - started:.0f} s")
    print(f"audit passed: {audit(apex, has_clients=False)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay-ms", type=float, default=20, help="each way, between any two sites")
    arguments = parser.parse_args()
    if _INSIDE not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", "--map-root-user", *sys.orig_argv], os.environ | {_INSIDE: "1"})
    sites = ["servers"] * 4 + ["learner", "first actors", "second actors"]
    hosts = [Host(f"10.0.0.{number}", site) for number, site in enumerate(sites, 1)]
    console, servers, learner_host, actor_hosts = hosts[0], hosts[1:4], hosts[4], hosts[5:]
    switch = Switch(hosts, arguments.delay_ms / 1000)

    def start_server(index: int) -> Member:
        return servers[index].run(partial(Member, servers[index].address, **{"protected-mode": "no"}))

    with closing(Cluster(3, start_server)) as cluster, tempfile.TemporaryDirectory() as folder:
        apex = Commands(Path(folder), cluster.url, "network")
        try:
            console.run(partial(run, apex, switch, servers, learner_host, actor_hosts))
        except BaseException:
            print(*(process.output for process in apex.started), sep="\n")
            raise
        finally:
            apex.kill_all()


if __name__ == "__main__":
    main()
