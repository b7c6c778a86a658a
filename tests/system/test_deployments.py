"""Runs the commands that the Compose file, the Kubernetes manifests and the Slurm script contain.

Container paths move into a scratch folder, the server moves to loopback, and the run is made short.
"""

import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.processes import QUICK, read_csv, wait_for
from tests.support.servers import free_port

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
SHORT = [*QUICK, "--steps=2000"]


def compose():
    text = (ROOT / "docker" / "compose.yaml").read_text()
    text = re.sub(r"\$\{\w+:-([^}]*)}", r"\1", re.sub(r"\$\{REDIS_PASSWORD[^}]*}", "secret", text))
    services = yaml.safe_load(text)["services"]
    assert not any("ports" in service for service in services.values())
    roles = {name: (service["command"], service["environment"]) for name, service in services.items()}
    return roles | {"check": (services["redis"]["healthcheck"]["test"][1:], roles["redis"][1])}


def kubernetes():
    roles = {}
    for manifest in yaml.safe_load_all((ROOT / "docker" / "kubernetes.yaml").read_text()):
        for container in manifest["spec"].get("template", {"spec": {}})["spec"].get("containers", ()):
            variables = {
                e["name"]: e["value"].replace("$(PASSWORD)", "secret") for e in container["env"] if "value" in e
            }
            assert container["resources"]["limits"].keys() >= {"cpu", "memory"}
            roles[container["name"]] = container["args"], variables
            if probe := container.get("readinessProbe"):
                roles["check"] = probe["exec"]["command"], variables
    return roles


def test_each_image_is_built_by_one_service():
    files = [yaml.safe_load(path.read_text())["services"] for path in (ROOT / "docker").glob("compose*.yaml")]
    services = [service for file in files for service in file.values()]
    built = [service["image"] for service in services if "build" in service]
    assert sorted(built) == sorted({service["image"] for service in services})


@pytest.mark.parametrize("read", [compose, kubernetes])
def test_the_containers_commands_make_a_run(apex, read):
    roles, port = read(), free_port()
    (apex.folder / "password").write_text("secret")

    def start(role, *extra):
        command, variables = roles[role]
        command = [
            re.sub(r"=/data", f"={apex.folder}/data", re.sub(r"=/run/secrets.*/", "=", word)) for word in command
        ]
        url = re.sub(r"@[\w.-]+:6379", f"@127.0.0.1:{port}", variables["APEX_REDIS_URL"])
        return apex.start(
            *command[1:], *extra, program=command[:1], PATH=PATH, private=True, **variables | {"APEX_REDIS_URL": url}
        )

    start("check").ends(1)
    start("redis", "--bind=127.0.0.1", f"--port={port}").says("ready")
    start("check").ends()
    followers = [start(role) for role in ("actor", "monitor") if role in roles]
    followers[0].says("waiting for a learner")
    for process in (start("learner", *SHORT), *followers):
        process.ends()
    folders = list((apex.folder / "data").glob("default*"))
    assert len(folders) == len(followers)
    assert all(read_csv(folder / "episodes.csv") for folder in folders)


def test_the_slurm_script_makes_a_run_and_saves_it_when_its_time_is_up(apex):
    stand_ins = {
        "srun": 'echo $$ >step; while [ "$1" != apex ]; do shift; done; exec "$@"',
        "scancel": "kill $(cat step)",
    }
    for name, text in stand_ins.items():
        (apex.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (apex.folder / name).chmod(0o755)
    job = {"SLURMD_NODENAME": "127.0.0.1", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_ON_NODE": "1", "SLURM_JOB_ID": "1"}
    job |= {"APEX_BIND": "127.0.0.1", "APEX_PORT": str(free_port()), "PATH": f"{apex.folder}{os.pathsep}{PATH}"}
    script = apex.start("job", *QUICK, program=[ROOT / "scripts" / "slurm.sh"], private=True, **job)
    wait_for(lambda: read_csv(apex.folder / "job" / "run" / "episodes.csv"), "episodes")
    script.popen.terminate()
    script.ends(143)
    assert (apex.folder / "job" / "redis" / "dump.rdb").exists()
    assert (apex.folder / "job" / "run" / "checkpoints" / "last.safetensors").exists()
