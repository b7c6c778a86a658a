"""Getting a server, from a conda channel that the test makes."""

import hashlib
import io
import json
import sys
import tarfile
import time

import pytest

from apex.store.installer import find_server
from tests.support.processes import QUICK, wait_for

FIND = "-c", "from apex.store.installer import find_server; print('found', find_server())"
BARE = "import sys; sys.prefix = '/nowhere'; "


@pytest.fixture
def bare(tmp_path):
    """The variables of a machine without a server. Its channel's package runs this machine's own."""
    index = {"name": "redis-server", "version": "8.0.0", "build": "0", "build_number": 0, "depends": []}
    script = f'#!/bin/sh\nexec "{find_server()}" "$@"\n'
    paths = [{"_path": "bin/redis-server", "path_type": "hardlink"}]
    files = {"info/index.json": json.dumps(index), "bin/redis-server": script}
    files["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1})
    (folder := tmp_path / "channel" / "noarch").mkdir(parents=True)
    with tarfile.open(package := folder / "redis-server-8.0.0-0.tar.bz2", "w:bz2") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode, entry.mtime = len(text), 0o755, time.time()
            archive.addfile(entry, io.BytesIO(text.encode()))
    record = index | {"subdir": "noarch", "sha256": hashlib.sha256(package.read_bytes()).hexdigest()}
    (folder / "repodata.json").write_text(
        json.dumps({"info": {"subdir": "noarch"}, "packages": {package.name: record}})
    )
    (tools := tmp_path / "tools").mkdir()
    for tool in ("sleep", "rm"):
        (tools / tool).symlink_to(f"/bin/{tool}")
    variables = {"PATH": str(tools), "XDG_CACHE_HOME": str(tmp_path / "cache"), "APEX_NO_INSTALL": ""}
    return variables | {"APEX_CONDA_CHANNEL": folder.parent.as_uri()}


def finding(apex, variables):
    return apex.start(FIND[0], BARE + FIND[1], program=[sys.executable], **variables)


def test_two_that_start_together_install_once_over_the_remains_of_a_killed_one(apex, bare, tmp_path):
    (remains := tmp_path / "cache/apex/servers/.redis-7-or-later.partial/prefix/bin").mkdir(parents=True)
    (remains / "redis-server").write_text("torn")
    outputs = [process.ends() for process in [finding(apex, bare) for _ in range(2)]]
    folder = tmp_path / "cache/apex/servers/redis-7-or-later"
    assert all(f"found {folder}/bin/redis-server" in output for output in outputs)
    assert "".join(outputs).count(f"into {folder}") == 1
    assert "installing" not in finding(apex, bare | {"APEX_NO_INSTALL": "1"}).ends()
    assert sorted(path.name for path in folder.parent.iterdir()) == [".redis-7-or-later.lock", "redis-7-or-later"]


def test_one_that_is_killed_midway_holds_up_no_other(apex, bare):
    first = finding(apex, bare)
    installer = wait_for(lambda: first.descendant("apex.store.installer") or not first.is_running, "the installer")
    first.popen.kill()
    if installer is not True:
        installer.kill()
    assert "found" in finding(apex, bare).ends()


def test_without_a_channel_or_leave_it_says_what_to_install(apex, bare, tmp_path):
    for change, cause in (
        ({"APEX_CONDA_CHANNEL": (tmp_path / "gone").as_uri()}, "installing one from"),
        ({"APEX_NO_INSTALL": "1"}, "APEX_NO_INSTALL forbids"),
    ):
        last_line = finding(apex, bare | change).ends(1).splitlines()[-1]
        assert cause in last_line and "install redis" in last_line
    assert not list(tmp_path.glob("cache/apex/servers/[!.]*"))


@pytest.mark.full
def test_train_installs_a_server_and_uses_it(apex, bare):
    program = sys.executable, "-c", BARE + "from apex.cli import main; main()"
    assert "installing redis-server" in apex.run("train", *QUICK, "--steps=300", program=program, private=True, **bare)
