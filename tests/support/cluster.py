"""A real Redis Cluster on loopback."""

from contextlib import closing, suppress

from apex.errors import UnreachableError
from apex.store.connection import Store
from apex.store.server import LocalServer
from tests.support.processes import wait_for
from tests.support.servers import free_port

SLOTS = 16384


class Member:
    def __init__(self, host="127.0.0.1", **config):
        self.host, self.port, self.bus = host, free_port(), free_port()
        self.url = f"redis://{host}:{self.port}"
        config = {"port": self.port, "bind": host, "cluster-enabled": "yes", "cluster-port": self.bus, **config}
        config = {"cluster-node-timeout": 3000, "repl-diskless-sync-delay": 0, **config}
        self.server = LocalServer({name: str(value) for name, value in config.items()})
        self.server.wait_until_ready()
        self.id = self.call("CLUSTER", "MYID").decode()

    def call(self, *command):
        """On this very node, through its private socket."""
        with closing(Store(self.server.url)) as store:
            return store.call(*command)

    def slots(self):
        ranges = self.call("CLUSTER", "SLOTS")
        return [range(first, last + 1) for first, last, owner, *_ in ranges if owner[2].decode() == self.id]

    def sees(self, members):
        known = self.call("CLUSTER", "NODES").decode()
        return b"cluster_state:ok" in self.call("CLUSTER", "INFO") and all(other.id in known for other in members)


class Cluster:
    def __init__(self, primaries=3, start=lambda index: Member()):
        self.members = [start(index) for index in range(primaries)]
        self.url = self.members[0].url
        for index, member in enumerate(self.members):
            member.call("CLUSTER", "ADDSLOTSRANGE", SLOTS * index // primaries, SLOTS * (index + 1) // primaries - 1)
            member.call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for member in self.members[1:]:
            self._introduce(member)
        self._settle()

    def slot(self, key):
        return self.members[-1].call("CLUSTER", "KEYSLOT", key)

    def owner(self, key):
        slot = self.slot(key)
        return next(member for member in self.members if any(slot in slots for slots in member.slots()))

    def add_replica(self, primary):
        self.members.append(replica := Member())
        self._introduce(replica)
        self._settle()
        replica.call("CLUSTER", "REPLICATE", primary.id)
        wait_for(lambda: b"master_link_status:up" in replica.call("INFO", "replication"), "the replica to catch up")
        for member in self.members:
            wait_for(lambda member=member: member.call("CLUSTER", "REPLICAS", primary.id), "all to know the replica")
        return replica

    def migrate(self, key, between_keys=lambda: None):
        """Move a key's slot to another primary, one key at a time, as `redis-cli --cluster reshard` does."""
        slot, source = self.slot(key), self.owner(key)
        target = next(member for member in self.members if member is not source)
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 1):
            source.call("MIGRATE", target.host, target.port, keys[0], 0, 30_000)
            between_keys()
        for member in (target, source):
            member.call("CLUSTER", "SETSLOT", slot, "NODE", target.id)

    def lose(self, member):
        self.members.remove(member)
        with suppress(UnreachableError):  # Success is a closed connection.
            member.call("SHUTDOWN", "NOSAVE")
        member.server.close()

    def close(self):
        for member in self.members:
            member.server.close()

    def _introduce(self, member):
        for other in self.members:
            if other is not member:
                other.call("CLUSTER", "MEET", member.host, member.port, member.bus)

    def _settle(self):
        wait_for(lambda: all(member.sees(self.members) for member in self.members), "the cluster to form")
