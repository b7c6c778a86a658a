"""Whole runs whose environments are elsewhere."""

import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from apex import client as client_module
from apex.client import Client, RefusedError
from apex.store.connection import Store
from apex.store.server import LocalServer
from tests.support.audit import audit_counting
from tests.support.processes import PACED, QUICK, TOY_ENVS, read_csv, wait_for
from tests.support.servers import free_port
from tests.support.toy_envs import Counting, Gated, episode_length

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "clients.md").read_text()
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from apex.cli import main; main()"


def rollout(apex, env, *arguments, **options):
    program = sys.executable, "-c", WITHOUT_TORCH
    return apex.start("rollout", f"--env={env}", f"--import={TOY_ENVS}", *arguments, program=program, **options)


def test_steps_arrive_once_on_a_cluster_though_a_client_and_an_actor_die(apex, cluster):
    apex.url = cluster.url
    clients = [rollout(apex, "Counting-v0", "--envs=4", PACED) for _ in range(2)]
    actor = apex.start("actor", "--id=0")
    learner = apex.learner("--set=replay.capacity=3e6", "--set=actor.episode_timeout=5", env="remote")
    apex.trains()
    apex.until(lambda status: [client["episodes"] > 0 for client in status["clients"]] == [True, True], "two clients")
    assert "open episodes" in apex.run("status")
    apex.start("actor", "--id=1").says("joined")
    clients[0].popen.kill()
    actor.popen.kill()
    apex.until(lambda status: [actor["id"] for actor in status["actors"]] == [1], "the dead actor to leave")
    cluster.migrate(client_module.queue_key(apex.name, "starts"))
    apex.trains(100)
    clients[1].popen.terminate()
    clients[1].ends(143)
    apex.until(lambda status: "wait for a client" in status["reason"], "the clients to be missed")
    learner.popen.terminate()
    learner.ends(143)

    stored = audit_counting(apex.export(), may_be_cut=True)
    whole = Counter(count for episode, count in stored.items() if count == episode_length(episode))
    reported = Counter(int(row["length"]) for row in read_csv(apex.out / "episodes.csv"))
    assert reported and reported <= whole


@pytest.mark.full
def test_a_client_learns_and_its_greedy_episodes_are_scored_apart(apex):
    settings = "--set=eval.episodes=20", "--set=eval.share=0"  # So that the greedy episodes are the only evaluation.
    train = apex.start("train", "--env=remote", "--steps=1e9", *settings, f"--out={apex.out}")
    train.says("waiting for a client")
    assert "a client to declare its spaces" in apex.status()["reason"]
    player = rollout(apex, "Corridor-v0")
    apex.until(lambda status: (status["mean_return"] or 0) > 0.95, "the corridor to be learnt")
    player.popen.terminate()
    player.ends(143)
    steps = apex.until(lambda status: "wait for a client" in status["reason"], "a pause")["env_steps"]
    rollout(apex, "Corridor-v0", "--greedy", "--episodes=20").ends()
    (row,) = wait_for(lambda: read_csv(apex.out / "evaluations.csv"), "the score")
    assert (float(row["mean_return"]) > 0.7, row["episodes"], apex.status()["env_steps"]) == (True, "20", steps)
    assert "spaces are not the run's" in rollout(apex, "CartPole-v1").ends(2)
    train.popen.terminate()
    train.ends(143)
    score = apex.run("eval", apex.out, "--env=Corridor-v0", f"--import={TOY_ENVS}", "--episodes=20", "--json")
    assert json.loads(score)["mean"] > 0.7


@pytest.mark.full
def test_memory_masks_stacks_and_logged_values_reach_a_client(apex):
    settings = ["env.frame_stack=2", 'env.info_last=["parts/t"]', "r2d2.size=8", "replay.min_size=20"]
    settings += ["replay.samples_per_insert=2", "learner.batch_size=8", "actor.max_open_episodes=5"]
    arguments = ["--env=remote", "--preset=r2d2-small", "--steps=1500", f"--out={apex.out}"]
    train, player = apex.start("train", *arguments, *(f"--set={each}" for each in settings)), rollout(apex, "Gated-v0")
    train.ends()
    assert "failed" not in player.ends() and "cut" not in player.output
    assert "has ended" in rollout(apex, "Gated-v0").ends()
    assert apex.status()["learner_steps"] > 10
    assert {row["info_parts/t"] for row in read_csv(apex.out / "episodes.csv")} == {"5.0"}


@pytest.mark.full
def test_the_documented_client_runs_from_a_copy_with_the_documented_acl(apex, each_server):
    port = free_port()
    with LocalServer({"port": str(port), "bind": "127.0.0.1", "requirepass": "admin"}) as server:
        apex.url, apex.name = f"redis://apex:PASSWORD@127.0.0.1:{port}", "game"
        for page in (PAGE, (ROOT / "docs" / "deployment.md").read_text()):
            rule = re.search(r"ACL SETUSER (.*?)```", page, re.S)[1].replace("\\", "")
            Store(server.url).call("ACL", "SETUSER", *rule.split())
        url = f"redis://player:PASSWORD@127.0.0.1:{port}"
        shutil.copy(client_module.__file__, apex.folder / "copied.py")
        script = re.search(r"```python\n(.*?)```", PAGE, re.S)[1].replace("redis://127.0.0.1:6379", url)
        script = "import sys; sys.modules['apex'] = None\n" + script.replace("apex.client", "copied")
        (apex.folder / "play.py").write_text(script)
        player = apex.start("play.py", program=[sys.executable])
        apex.run("train", "--env=remote", *QUICK, "--steps=1000")
        assert "has ended" in player.ends()
        denied = {entry[entry.index(b"object") + 1] for entry in Store(server.url).call("ACL", "LOG")}
        assert denied <= {b"client|setinfo", b"client|maint_notifications"}  # redis-py does without these.

        assert "enough rights" in apex.run("status", f"--redis={url}", code=1)
        keys = Store(server.url).call("KEYS", "apex:*")
        for key in (key for key in keys if b".clients}" not in key):
            assert Store(server.url).call("ACL", "DRYRUN", "player", "EXPIRE", key, 1) not in ("OK", b"OK")
        spaces = {"observation_space": Counting.observation_space, "action_space": Gated.action_space}
        with pytest.raises(RefusedError, match="permission"), Client(url, run="other", **spaces) as client:
            client.start(np.zeros(3)).action(5)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("node"), reason="there is no Node")
def test_the_javascript_client_plays(apex, own_server):
    apex.url = own_server.url
    player = apex.start(ROOT / "examples" / "client.mjs", own_server.url, apex.name, program=["node"])
    apex.run("train", "--env=remote", *QUICK, "--steps=1500", "--out=run")
    player.ends()
    assert sum(int(row["length"]) for row in read_csv(apex.folder / "run" / "episodes.csv")) > 1000


@pytest.mark.full
def test_a_learner_without_the_simulator_gets_the_spaces_from_an_actor(apex):
    arguments = ["learner", "--env=Gated-v0", *QUICK]
    assert "--spaces-from-actor" in apex.run(*arguments, code=2)
    for steps, extra in ((600, ["--spaces-from-actor"]), (1200, [])):
        learner = apex.start(*arguments, *extra, f"--steps={steps}")
        learner.says("waiting for an actor" if extra else "resumed")
        actor = apex.actor()
        learner.ends()
        actor.ends()
        assert apex.status()["env_steps"] >= steps
