"""The cluster's launcher: where it puts actors, on hosts that are only scripts, and then with a real host's program."""

import json
import queue
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from apex.config.sections import ActorSettings
from apex.envs.isolation import CodeBundle, import_user_code
from apex.errors import ApexError
from apex.launch import cluster
from apex.launch.carrying import CarriedCode
from apex.launch.cluster import ClusterLauncher
from apex.launch.host import encode
from apex.launch.pipe import Pipe
from apex.launch.roles import RoleSpec
from apex.launch.supervisor import SupervisedRole
from apex.launch.train import _room_for_actors
from apex.launch.versions import versions
from apex.run.connecting import RunAddress
from apex.run.state import LiveRole
from tests.support.processes import wait_for

ACTOR = RoleSpec.at(RunAddress("unix:///nowhere/redis.sock", "run"), "actor")
ON_CPU = ActorSettings()


class ScriptedHost:
    def __init__(self, cores=8, memory=64 << 30, **other_versions):
        self.received = []
        self.actors = {}
        self._output = queue.SimpleQueue()
        hello = encode("hello", versions=versions() | other_versions, hostname="elsewhere", cores=cores, memory=memory)
        self._output.put(hello)
        self.read = self._output.get

    def write(self, data):
        message = json.loads(data)
        self.received.append(message["apex"])
        if message["apex"] == "prepare":
            self._output.put(encode("ready"))
        elif message["apex"] == "start":
            self.actors[message["id"]] = RoleSpec.from_json(message["spec"])
        elif message["apex"] == "stop":
            del self.actors[message["id"]]
            self._output.put(encode("exit", id=message["id"], exit=[143]))

    def close(self):
        self._output.put(b"")


class Hosts(dict):
    shares_files = False

    def hosts(self):
        return list(self)

    def connect(self, host):
        return self[host]


class Fleet:
    """Does what `apex train` does with a launcher."""

    def __init__(self, hosts, actors=None, url="redis://:secret@head", acting=ON_CPU):
        self.hosts = hosts
        self.launcher = ClusterLauncher(
            hosts, url, CarriedCode.pack(CodeBundle()), actors=actors, room=partial(_room_for_actors, acting)
        )
        self.actors = []
        self.heartbeats = {}

    def step(self):
        self.launcher.update({name: LiveRole("", heartbeat) for name, heartbeat in self.heartbeats.items()})
        for actor_id in range(len(self.actors), self.launcher.actors_due):
            self.actors.append(SupervisedRole(self.launcher, replace(ACTOR, actor_id=actor_id), CodeBundle()))
        for actor in self.actors:
            actor.keep_running()

    def settles_at(self, **wanted):
        """`wanted` has, for each host, what each of its actors was told of how many share that host."""

        def told():
            self.step()
            return {name: [spec.actors_on_host for spec in self.hosts[name].actors.values()] for name in wanted}

        wait_for(lambda: told() == wanted, wanted, timeout=30)


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(cluster, "_SECONDS_BETWEEN_SEARCHES", 0)
    fleets = []

    def start(hosts, **options):
        fleets.append(Fleet(Hosts(hosts), **options))
        fleets[-1].launcher.wait_for_hosts(lambda: False)
        return fleets[-1]

    yield start
    for fleet in fleets:
        fleet.launcher.close()


@pytest.mark.parametrize(
    ("actors", "on_a", "on_b"), [(None, [1], [1]), (1, [1], []), (5, [3, 3, 3], [2, 2]), (4, [2, 2], [2, 2])]
)
def test_each_host_gets_one_actor_or_its_share_of_those_asked_for(start, actors, on_a, on_b):
    fleet = start({"a": ScriptedHost(), "b": ScriptedHost()}, actors=actors)
    fleet.settles_at(a=on_a, b=on_b)
    assert {spec.url for spec in fleet.hosts["a"].actors.values()} == {"redis://:secret@head"}


def test_an_actor_that_wants_neighbours_gets_as_many_as_its_hosts_cores_and_memory_allow(start):
    fleet = start({"a": ScriptedHost(cores=6), "b": ScriptedHost(memory=2 << 30), "c": ScriptedHost()})
    fleet.settles_at(a=[1], b=[1], c=[1])
    fleet.heartbeats = {"actor 0": {"wants_neighbours": True}, "actor 1": {"wants_neighbours": True}, "actor 2": {}}
    fleet.settles_at(a=[1, 3, 3], b=[1, 2], c=[1])


@pytest.mark.parametrize(("device", "actors"), [("cpu", 4), ("auto", 2)])
def test_neighbours_leave_each_other_their_threads_and_few_share_a_gpu(start, device, actors):
    fleet = start({"a": ScriptedHost(cores=16)}, acting=ActorSettings(device=device, threads=4))
    fleet.heartbeats = {"actor 0": {"wants_neighbours": True}}
    fleet.settles_at(a=[1] + [actors] * (actors - 1))


def test_a_lost_hosts_actor_starts_on_another_and_moves_on_when_a_host_joins(start, caplog):
    fleet = start({"a": ScriptedHost(), "b": ScriptedHost()})
    fleet.settles_at(a=[1], b=[1])
    fleet.hosts.pop("b").close()
    fleet.settles_at(a=[1, 2])
    assert "actor 1 on b failed: its host was lost" in caplog.text
    fleet.hosts["c"] = ScriptedHost()
    fleet.settles_at(a=[1], c=[1])
    assert len(fleet.actors) == 2 and caplog.text.count("failed") == 1


def test_a_silent_host_is_given_up_and_its_actor_waits_for_the_next(start, monkeypatch, caplog):
    fleet = start({"a": ScriptedHost()})
    fleet.settles_at(a=[1])
    del fleet.hosts["a"]
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "_SECONDS_OF_SILENCE", 0.01)
        wait_for(lambda: fleet.step() or "lost a: it has been silent" in caplog.text, "the loss")
    wait_for(lambda: fleet.step() or fleet.actors[0].exit is None, "the restart")
    fleet.hosts["b"] = ScriptedHost()
    fleet.settles_at(b=[1])


def test_every_host_with_other_versions_is_named_and_is_sent_nothing(start):
    hosts = {"a": ScriptedHost(torch="1.0"), "b": ScriptedHost(), "c": ScriptedHost(Python="2.7", apex="0.1")}
    with pytest.raises(ApexError, match=r"on a: it has torch 1.0, but .*; nor on c: it has Python 2.7, apex 0.1, but"):
        start(hosts)
    assert hosts["a"].received == hosts["c"].received == []


def test_a_host_that_joins_later_with_other_versions_costs_one_warning(start, caplog):
    fleet = start({"a": ScriptedHost()})
    fleet.hosts["b"] = ScriptedHost(numpy="1.0")
    wait_for(lambda: fleet.step() or "cannot use b: it has numpy 1.0" in caplog.text, "the warning")
    fleet.settles_at(a=[1], b=[])


def test_a_host_without_apex_or_without_a_way_to_the_server_says_so(start, tmp_path):
    without_apex = Pipe(["sh", "-c", f'exec {sys.executable} -IS "$2" "$3" "$4"', "sh"])
    causes = r"on a: .*No module named 'apex'.*; nor on b: cannot reach Redis at unix://"
    with pytest.raises(ApexError, match=causes) as raised:
        start({"a": without_apex, "b": Pipe()}, url=f"unix://{tmp_path}/none.sock?password=hunter2")
    assert "hunter2" not in str(raised.value)


def test_a_real_host_runs_the_carried_code_and_gives_its_output_and_its_error(
    start, url, tmp_path, monkeypatch, capsys
):
    project, scratch = tmp_path / "project", tmp_path / "scratch"
    project.mkdir()
    scratch.mkdir()
    (project / "greeting.txt").write_text("hello from a file")
    source = "import os\nif 'ON_HOST' in os.environ:\n    print(open('greeting.txt').read())\n    import not_installed"
    (project / "hosted_sim.py").write_text(source)
    with monkeypatch.context() as patch:
        patch.chdir(project)
        patch.setattr(sys, "path", list(sys.path))
        import_user_code(["hosted_sim"])
        carried = CarriedCode.pack(CodeBundle(("hosted_sim",)))
    del sys.modules["hosted_sim"]
    shutil.rmtree(project)
    hosts = Hosts(a=Pipe(variables={"ON_HOST": "1", "TMPDIR": str(scratch)}))
    with closing(ClusterLauncher(hosts, url, carried, actors=1, room=None)) as launcher:
        launcher.wait_for_hosts(lambda: False)
        actor = SupervisedRole(launcher, replace(ACTOR, actor_id=0), CodeBundle())
        with pytest.raises(ApexError, match=r"^actor 0 on a: cannot import 'hosted_sim'.* named 'not_installed'"):
            wait_for(actor.keep_running, "the failure")
        assert list(scratch.iterdir())
    assert "[a] hello from a file" in capsys.readouterr().err
    assert not list(scratch.iterdir())
