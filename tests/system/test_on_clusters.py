"""`--on ray` and `--on slurm`, on a real Ray and a real Slurm of two nodes."""

import json
import os
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import apex
from apex.run.connecting import RunAddress
from apex.run.folder import RunFolder
from apex.run.status import look_up_status
from tests.support import level_envs
from tests.support.nodes import LIFETIME, Network, start_ray, start_slurm
from tests.support.processes import ENDLESS, PACED, QUICK, QUICK_SETTINGS, TOY_ENVS, read_csv, wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(LIFETIME)]

TRAIN = [sys.executable, "-m", "apex", "train", "--out=../run", "--env=my_envs:Counting-v0", *QUICK, *ENDLESS, PACED]
ON_SLURM = ["--on=slurm", "--on-option=nodes=2"]
SCRIPT = f"""
import sys
import apex

def make():
    import my_envs
    return my_envs.Counting(pause=2e-3)

steps = 0
for _ in range(2):
    results = apex.train(
        make, on=sys.argv[1], out="../run", settings={QUICK_SETTINGS | {"eval.share": 0}}, steps=10**9,
        callback=lambda progress: progress.env_steps > steps + 500 and progress.learner_steps > 0,
    )
    print("result:", results.reason, results.env_steps > steps + 500)
    steps = results.env_steps
"""
SEEDS_SCRIPT = f"""
import math
import sys
import apex

def curriculum(progress):
    if not math.isnan(progress.score):
        progress.set_attr("level", 2)
    return progress.score == -2

seeds = apex.train(
    "Levels-v0", imports=["my_levels.py"], on=sys.argv[1], out="../run", seeds=2, steps=10**9,
    settings={QUICK_SETTINGS | {"env.kwargs.pause": 5e-3, "actor.envs": 2}}, steer=["level"], callback=curriculum,
)
print("result:", [(each.folder.name, each.score) for each in seeds])
"""


@pytest.fixture
def network(tmp_path):
    """The user's code is in `project`, which only the login node has."""
    (tmp_path / "project").mkdir()
    shutil.copy(TOY_ENVS, tmp_path / "project" / "my_envs.py")
    (tmp_path / "project" / "script.py").write_text(SCRIPT)
    with closing(Network(tmp_path)) as network:
        yield network


def add_node(network, name):
    node = network.add(name)
    node.run("mount", "-t", "tmpfs", "none", network.folder / "project")
    return node


@pytest.fixture
def ray(network):
    pytest.importorskip("ray")
    start_ray(network, network.login)
    start_ray(network, add_node(network, "n2"))
    return network


@pytest.fixture
def slurm(network):
    pytest.importorskip("submitit")
    start_slurm(network, [add_node(network, "n1"), add_node(network, "n2")])
    return network


def train(network, *options):
    return network.login.start(*TRAIN, *options, folder=network.folder / "project")


def live_status(network):
    return json.loads(network.login.run(sys.executable, "-m", "apex", "status", "run", "--json"))


def wait_for_actors(network, command, hosts):
    """Wait until the run has trained actors on just these hosts, and return its status."""

    def look():
        assert command is None or command.is_running, command.output
        if (network.folder / "run" / "run.json").exists() and (network.folder / "run" / ".redis-url").exists():
            status = live_status(network)
            acting = [actor["process"].split()[-1] for actor in status["actors"] if actor["weight_age_seconds"]]
            return status if sorted(acting) == hosts else None
        return None

    return wait_for(look, f"actors on {hosts}", timeout=240)


def check_the_password(network, command):
    note = network.folder / "run" / ".redis-url"
    url = urlsplit(note.read_text())
    assert note.stat().st_mode & 0o077 == 0
    without_password = f"--redis=redis://{url.hostname}:{url.port}"
    assert "refused the login" in network.nodes[-1].start(sys.executable, "-m", "apex", "runs", without_password).ends(
        1
    )
    shown = [command.output, *(line for node in network.nodes for line in node.processes().values())]
    files = [path for root in (note.parent, network.scratch / "ray") for path in root.rglob("*") if path.is_file()]
    shown += [path.read_text(errors="replace") for path in files if path != note and "checkpoints" not in path.parts]
    assert not any(url.password in text for text in shown)


def check_that_nothing_was_lost(network):
    """Returns the status that the folder's replay has."""
    folder = network.folder / "run"
    saved = look_up_status(RunAddress.find(None, None, folder))
    assert saved["episodes"] == len(read_csv(folder / "episodes.csv")) > 0
    assert saved["replay"]["inserted"] == saved["env_steps"]
    assert saved["learner_steps"] == RunFolder(folder).checkpoints.load("last").counters.learner_steps > 0
    assert not [*folder.rglob("*.pkl"), *folder.glob(".redis-url")]
    return saved


def interrupt(command, number):
    command.descendant("train").send_signal(number)


def test_on_ray_the_actor_of_a_lost_node_is_replaced_and_moves_to_a_new_one(ray):
    command = train(ray, "--on=ray")
    wait_for_actors(ray, command, ["login", "n2"])
    check_the_password(ray, command)
    ray.nodes[-1].lose_power()
    wait_for_actors(ray, command, ["login", "login"])
    assert "lost 10.77.0.2/" in command.output
    start_ray(ray, add_node(ray, "n3"))
    steps = wait_for_actors(ray, command, ["login", "n3"])["env_steps"]
    interrupt(command, signal.SIGTERM)
    command.ends(143)
    ray.wait_until_nothing_is_left()
    assert look_up_status(RunAddress.find(None, None, ray.folder / "run"))["env_steps"] >= steps


def test_on_ray_without_a_cluster_none_is_started(network):
    pytest.importorskip("ray")
    assert "cannot join a Ray cluster" in train(network, "--on=ray").ends(2)
    assert not any("raylet" in line for line in network.login.processes().values())


def test_on_ray_a_command_that_is_killed_leaves_nothing_running(ray):
    command = train(ray, "--on=ray")
    wait_for_actors(ray, command, ["login", "n2"])
    interrupt(command, signal.SIGKILL)
    ray.wait_until_nothing_is_left()
    assert (ray.folder / "run" / "replay.aof").exists()


@pytest.mark.parametrize("on", ["ray", "slurm"])
def test_a_scripts_function_trains_and_resumes_and_its_callback_stops_it(request, on):
    network = request.getfixturevalue(on)
    output = network.login.start(sys.executable, "script.py", on, folder=network.folder / "project").ends(timeout=400)
    assert output.count("result: the callback stopped it True") == 2
    network.wait_until_nothing_is_left()
    check_that_nothing_was_lost(network)


@pytest.mark.parametrize("on", ["ray", "slurm"])
def test_several_seeds_train_and_each_is_steered(request, on):
    network = request.getfixturevalue(on)
    project = network.folder / "project"
    shutil.copy(level_envs.__file__, project / "my_levels.py")
    (project / "seeds.py").write_text(SEEDS_SCRIPT)
    output = network.login.start(sys.executable, "seeds.py", on, folder=project).ends(timeout=600)
    assert "result: [('seed-0', -2.0), ('seed-1', -2.0)]" in output
    network.wait_until_nothing_is_left()


def test_on_slurm_a_cancelled_job_loses_nothing(slurm):
    command = train(slurm, *ON_SLURM)
    steps = wait_for_actors(slurm, command, ["n1", "n2"])["env_steps"]
    check_the_password(slurm, command)
    assert "Slurm job 1 has the run" in train(slurm, *ON_SLURM).ends(2)
    slurm.login.run("scancel", "1")
    assert "Slurm job 1 was cancelled. Its run is saved" in command.ends(1)
    slurm.wait_until_nothing_is_left()
    assert check_that_nothing_was_lost(slurm)["env_steps"] >= steps


def test_on_slurm_a_lost_nodes_actor_is_replaced_and_a_killed_command_ends_the_job(slurm):
    command = train(slurm, *ON_SLURM)
    wait_for_actors(slurm, command, ["n1", "n2"])
    slurm.nodes[-1].lose_power()
    wait_for_actors(slurm, command, ["n1", "n1"])
    assert "lost n2" in command.output
    interrupt(command, signal.SIGKILL)
    slurm.wait_until_nothing_is_left()
    assert slurm.login.run("squeue", "--noheader", "--states=running,pending") == ""


def test_on_slurm_a_job_whose_first_node_is_lost_goes_on_from_its_last_save(slurm):
    command = train(slurm, "--on=slurm", "--save-every=1")
    wait_for_actors(slurm, command, ["n1"])
    wait_for((slurm.folder / "run" / "replay.aof").exists, "a save")
    slurm.nodes[1].lose_power()
    wait_for(lambda: "hosts for actors: n2" in command.output or not command.is_running, "a new start", timeout=400)
    wait_for_actors(slurm, command, ["n2"])
    assert command.output.count("created run") == 1
    interrupt(command, signal.SIGINT)
    command.ends(130)
    slurm.wait_until_nothing_is_left()


def test_on_slurm_a_job_is_requeued_at_its_time_limit_until_the_runs_own_is_reached(slurm):
    output = train(slurm, *ON_SLURM, "--on-option=time=2", "--time-limit=100", "--set=eval.share=0").ends(timeout=800)
    assert "goes back into the queue" in output
    slurm.wait_until_nothing_is_left()
    assert check_that_nothing_was_lost(slurm)["reason"] == "the time limit of 100 s is reached"


def test_on_slurm_a_detached_job_with_one_robot_has_one_actor_and_its_run_resumes_anywhere(slurm):
    submission = train(slurm, *ON_SLURM, "--detach", "--set=actor.envs=1")
    submission.ends()
    wait_for_actors(slurm, None, ["n1"])
    monitor = slurm.login.start(sys.executable, "-m", "apex", "monitor", "run")
    monitor.says("steps")
    slurm.login.run("scancel", "1")
    monitor.ends()
    slurm.wait_until_nothing_is_left()
    steps = look_up_status(RunAddress.find(None, None, slurm.folder / "run"))["env_steps"]
    assert f"a replay of {steps:,} items" in train(slurm, f"--steps={steps + 200}", "--set=eval.share=0").ends()


def test_on_slurm_a_node_that_is_cut_off_ends_its_actor_before_another_takes_its_place(slurm):
    command = train(slurm, *ON_SLURM)
    wait_for_actors(slurm, command, ["n1", "n2"])
    slurm.nodes[-1].run("ip", "link", "set", "eth0", "down")
    wait_for_actors(slurm, command, ["n1", "n1"])
    assert not any("apex" in line.split() for line in slurm.nodes[-1].processes().values())


def test_on_slurm_a_node_with_another_apex_is_named_before_anything_trains(slurm):
    presets = Path(apex.__file__).parent / "config" / "presets"
    slurm.nodes[-1].run("mount", "--bind", os.devnull, presets / "rainbow.toml")
    assert "error: cannot start actors on n2: it has apex with source" in train(slurm, *ON_SLURM).ends(1)
    assert not (slurm.folder / "run" / "run.json").exists()
    slurm.wait_until_nothing_is_left()


def test_on_slurm_the_errors_of_sbatch_and_of_the_job_come_back(slurm):
    assert "invalid partition" in train(slurm, "--on=slurm", "--on-option=partition=none").ends(2)
    assert "unexpected keyword argument 'colour'" in train(slurm, "--on=slurm", "--set=env.kwargs.colour=3").ends(2)
    slurm.wait_until_nothing_is_left()
