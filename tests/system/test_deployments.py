"""Runs the commands that the Compose file and the Kubernetes manifests contain.

Container paths move into a scratch folder, the server moves to loopback, and the run is made short.
"""

import os
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from tests.support.cli import find_command
from tests.support.processes import QUICK, read_csv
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
def test_each_container_runs_the_command_of_its_role_on_one_server(read, tmp_path):
    (tmp_path / "password").touch()
    roles = read()
    parsed = {}
    for role, (words, _) in roles.items():
        command, arguments = find_command(re.sub("=/run/secrets.*/", f"={tmp_path}/", word) for word in words[1:])
        assert command.name == {"redis": "server", "check": "runs"}.get(role, role)
        parsed[role] = command.make_context("apex", arguments).params

    assert roles.keys() >= {"redis", "check", "learner", "actor"}
    assert parsed["redis"]["password_file"] and parsed["redis"]["bind"] != "127.0.0.1"
    assert parsed["redis"]["folder"].is_relative_to("/data")
    assert parsed["actor"]["actor_id"] is None  # Each replica takes a free one.
    (url,) = {variables["APEX_REDIS_URL"] for role, (_, variables) in roles.items() if role in ("learner", "actor")}
    assert (urlsplit(url).password, urlsplit(url).port) == ("secret", parsed["redis"]["port"])


@pytest.mark.full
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
