"""Whole runs on a Redis Cluster, on secured servers, and with fleets of actors."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import trustme

from apex.core.migrations import FORMAT
from apex.run.state import Run
from apex.store.connection import Store
from apex.store.server import LocalServer
from tests.support.audit import audit_counting
from tests.support.processes import QUICK, TOY_ENVS, is_gone, wait_for
from tests.support.runs import claim, create_run
from tests.support.servers import free_port


@pytest.mark.full
def test_a_run_goes_on_through_a_migration_a_failover_and_a_lost_shard(apex, cluster):
    apex.url = cluster.url
    learner, actor = apex.learner("--set=replay.capacity=3e6"), apex.actor()
    apex.trains()
    run = Run.open(apex.store(), apex.name)
    shards = run.storage.shards
    assert len({cluster.owner(shard.state_key) for shard in shards}) == len(shards) == 3

    cluster.migrate(run.keys[0])
    cluster.migrate(shards[0].state_key)
    inserted = apex.trains(100)["replay"]["inserted"]
    assert len(np.load(apex.export())["action"]) >= inserted > 800

    primary = cluster.owner(run.keys[0])
    apex.url = cluster.add_replica(primary).url
    cluster.lose(primary)
    apex.trains(100)

    cluster.owner(shards[1].state_key).call("DEL", *shards[1].keys)
    learner.says("resumed run")
    apex.trains(100)
    for process in (actor, learner):
        process.signal(signal.SIGTERM)
        process.ends(143)
    assert all(state.next > state.oldest for state in (shard.state() for shard in shards))


def test_the_documented_acl_is_enough_and_no_more_over_tls_without_config(apex, each_server):
    rule = re.search(
        r"ACL SETUSER (.*?)\n```", Path(__file__).parents[2].joinpath("docs/deployment.md").read_text(), re.S
    )
    words = rule[1].replace("\\\n", " ").replace("'", "").split()
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := apex.folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := apex.folder / "server.pem")
    config = {
        "tls-port": port,
        "bind": "127.0.0.1",
        "tls-cert-file": pem,
        "tls-key-file": pem,
        "tls-auth-clients": "no",
    }
    with LocalServer({name: str(value) for name, value in config.items()} | {"requirepass": "admin"}) as server:
        admin = Store(server.url)
        admin.call("ACL", "SETUSER", *words)
        admin.call("CONFIG", "RESETSTAT")
        apex.url = f"rediss://apex:PASSWORD@127.0.0.1:{port}"
        assert "ssl_ca_certs" in apex.run("runs", code=1)
        apex.url += f"?ssl_ca_certs={ca}"
        small = ["--steps=2000", "--set=replay.capacity=500", "--set=eval.every=1000", "--set=eval.episodes=1"]
        output = apex.run("train", "--serial", *QUICK, *small, "--out=run")
        assert "PASSWORD" not in output + "".join(path.read_text() for path in apex.folder.glob("run/*.[jt]*"))
        apex.run("rm", apex.name, "--yes")
        used = set(re.findall(r"cmdstat_([^:]+)", admin.call("INFO", "commandstats").decode()))
        # ZREM forgets a writer after a day, and the other is for clusters.
        for_clients = {"rpush", "lpop", "blmpop", "lindex", "lrem", "ltrim", "expire"}
        assert {word[1:] for word in words if word.startswith("+")} - used == {"zrem", "cluster|slots"} | for_clients
        admin.call("ACL", "SETUSER", "apex", "-scan")
        assert "enough rights" in apex.run("runs", code=1)


@pytest.mark.full
def test_actors_take_free_ids_and_a_fleet_is_supervised(apex):
    learner = apex.learner("--set=replay.capacity=3e6")
    fleet, lone = apex.actor(1, "--count=2"), apex.start("actor", f"--import={TOY_ENVS}")
    apex.until(lambda status: [actor["id"] for actor in status["actors"]] == [0, 1, 2], "three actors")
    killed = fleet.descendant("--id=2")
    killed.kill()
    fleet.says("restarting it")

    def have_weights(status):
        actors = [actor for actor in status["actors"] if f"process {killed.pid} " not in actor["process"]]
        return sum(actor["weight_age_updates"] is not None for actor in actors) == 3

    apex.until(have_weights, "all to act on weights")
    children = fleet.descendants()
    for process in (fleet, lone, learner):
        process.signal(signal.SIGTERM)
        process.ends(143)
    wait_for(lambda: all(map(is_gone, children)), "the fleet's processes to end")
    audit_counting(apex.export())


def test_an_actor_of_another_format_or_with_other_spaces_is_refused(apex, store):
    run = create_run(store, apex.name)
    lease, stored = claim(run, "learner"), json.loads(run.manifest.to_json())
    other_spaces = stored | {"spaces": stored["spaces"] | {"actions": 5}}
    lease.publish(run.manifest.state() | {"manifest": json.dumps(other_spaces)})
    assert "actions 2, not 5" in apex.run("actor", code=2)
    lease.publish({"manifest": json.dumps(stored | {"format": FORMAT + 1})})
    assert f"has format {FORMAT + 1}, and this apex reads up to {FORMAT}" in apex.run("actor", code=1)
