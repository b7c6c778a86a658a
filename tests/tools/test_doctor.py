import re
from importlib import metadata

import pytest
import torch

from apex.config.sources import Overrides
from apex.launch.planning import plan
from apex.tools import compare_update, doctor


def findings(url=None, device="auto"):
    return {finding.topic: finding for finding in doctor.check_machine(url, device)}


def program(folder, name, output):
    (folder / name).write_text(f"#!/bin/sh\necho '{output}'\n")
    (folder / name).chmod(0o755)


def test_a_missing_compiler_only_slows_a_machine_down(url):
    found = findings(url, "cpu")
    assert {topic for topic in found if found[topic].verdict != "ok"} <= {"compiler", "driver"}
    assert found["compiler"].verdict == "slow" and "install g++" in str(found["compiler"])
    assert (
        "answers at unix://" in found["server"].text and f"torch {metadata.version('torch')}" in found["versions"].text
    )


def test_each_fault_comes_with_its_remedy_and_no_password(tmp_path, monkeypatch):
    program(tmp_path, "nvidia-smi", "550.54.15, NVIDIA A10, 23028 MiB")
    (tmp_path / "apex").touch()
    for name, value in {"PATH": tmp_path, "XDG_CACHE_HOME": tmp_path, "CXX": "/bin/false"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(doctor.metadata, "requires", lambda _: ["numpy>=99", "absent; extra == 'dev'"])
    monkeypatch.setattr("apex.agents.devices._fault", lambda _: "The NVIDIA driver on your system is too old")
    report = "\n".join(map(str, findings(f"unix://:hunter2@{tmp_path}/none.sock").values()))
    for wanted in (
        r"FAILED versions .*\n.* pip install 'numpy>=99'\n",
        r"FAILED server .*apex server",
        r"slow   compiler .* lacks C\+\+20",
        r"slow   cache .*\n.* XDG_CACHE_HOME",
        r"FAILED driver +NVIDIA 550.54.15 for NVIDIA A10, .* CUDA 13.0\n.* driver to 580",
        r"FAILED device .* update the NVIDIA driver",
    ):
        assert re.search(wanted, report), report
    assert "hunter2" not in report


def test_the_comparison_notices_an_update_that_never_refreshes_its_target(monkeypatch):
    spec = plan(Overrides.load(assignments=[*doctor.CASES["dqn"].settings, "learner.device=cpu"]))
    monkeypatch.setattr(compare_update, "_updates_per_second", lambda *_: 0)
    assert compare_update.compare(spec).difference < 1e-3
    monkeypatch.setattr(
        compare_update.Trainer, "compile", lambda self, _: setattr(self, "_update_target", lambda: None)
    )
    assert compare_update.compare(spec).difference > doctor._TOLERANCE


def test_a_proof_keeps_to_its_time():
    first, *others = doctor.prove("cpu", seconds=0.05)
    assert (first.verdict, first.text) == ("FAILED", "it did not finish in time")
    assert others and all("no time left" in finding.text for finding in others)


def test_a_step_that_fails_is_a_finding_with_its_cause(monkeypatch):
    monkeypatch.setattr(doctor, "CASES", {"odd": doctor.Case(("agent.n_step=0",), 10, is_compared=False)})
    (finding,) = doctor.prove("cpu")
    assert (finding.verdict, finding.topic) == ("FAILED", "odd run") and "agent.n_step" in finding.text


def test_the_command_fails_for_a_device_that_is_not_there_and_proves_nothing(apex):
    report = apex.run("doctor", "--device=cuda:99", "--prove", code=1)
    assert "these checks failed: device" in report and "dqn" not in report


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name, case in doctor.CASES.items() if case.on_cpu])
def test_the_cpu_is_proved(name, compiler, monkeypatch):
    monkeypatch.setattr(doctor, "CASES", {name: doctor.CASES[name]})
    found = list(doctor.prove("cpu", seconds=800))  # The other tests keep the cores busy.
    assert found[-1].topic == f"{name} run" and all(finding.verdict == "ok" for finding in found), found
