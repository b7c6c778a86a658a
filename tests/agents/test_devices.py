"""Torch's answers are staged here, so these tests say nothing about real cards."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from apex.agents.devices import check_device, choose_device, keeping_torch, set_up_torch
from apex.config.sources import Overrides
from apex.errors import UsageError
from apex.jit import Compiler
from apex.jit.backend import matmul_precision
from apex.jit.tracing import trace
from apex.launch.options import TrainOptions
from apex.launch.planning import plan
from apex.launch.train import _default_actors, prepare

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
OLD_GPU = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be"


@pytest.fixture
def cuda(monkeypatch):
    """Stages one GPU, on which a computation raises `fault`. Returns the list of those that were tried."""

    def stage(fault=None, *, available=True):
        tried, ones = [], torch.ones

        def compute(*shape, device, **options):
            tried.append(device.type)
            if fault:
                raise RuntimeError(fault)
            return ones(*shape, **options)

        monkeypatch.setattr(torch, "ones", compute)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        for name, answer in {"is_available": available, "device_count": 1, "current_device": 0}.items():
            monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
        return tried

    return stage


def test_auto_takes_a_gpu_on_which_a_computation_works(cuda):
    tried = cuda()
    assert (choose_device("auto"), tried) == (torch.device("cuda:0"), ["cuda"])


@pytest.mark.parametrize("fault", ["Found no NVIDIA driver on your system. Please", "No CUDA GPUs are available"])
def test_without_a_gpu_auto_takes_the_cpu_quietly_and_never_mps(cuda, fault, caplog):
    cuda(fault, available=False)
    assert (choose_device("auto").type, check_device("auto"), caplog.text) == ("cpu", "cpu", "")


@pytest.mark.parametrize(
    ("fault", "available", "words"),
    [
        (OLD_DRIVER, False, "12040.*update the NVIDIA driver"),
        (OLD_GPU, True, "no kernel image.*a torch that supports this GPU"),
        ("CUDA error: unknown error", True, "unknown error.*--device cpu"),
    ],
)
def test_a_gpu_that_does_not_work_is_named_with_its_cause_and_remedy(cuda, fault, available, words, caplog):
    cuda(fault, available=available)
    with pytest.raises(UsageError, match=words) as refusal:
        (choose_device if available else check_device)("cuda")
    assert "auto" not in str(refusal.value)
    assert choose_device("auto").type == "cpu"
    assert str(refusal.value).partition("cannot be used")[2] in caplog.text


def test_checking_a_name_computes_nothing_on_a_gpu(cuda):
    tried = cuda()
    assert [check_device(name) for name in ("cuda", "cuda:0", "cpu")] == ["cuda", "cuda", "cpu"]
    for name, words in {"cuda:1": "the last GPU here is cuda:0", "gpu": "not a device"}.items():
        with pytest.raises(UsageError, match=words):
            check_device(name)
    assert tried == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="the child would find a real GPU")
def test_checking_auto_asks_a_child_whether_the_gpu_works(cuda):
    tried = cuda()
    assert (check_device("auto"), tried) == ("cpu", [])


def test_atari_with_a_gpu_gets_a_preset_whose_actors_use_it(monkeypatch):
    monkeypatch.setattr("apex.launch.planning.check_device", lambda name: "cuda")
    monkeypatch.setattr("apex.launch.train.half_the_cores", lambda: 8)
    settings = plan(Overrides.load(assignments=["env.id=ALE/Pong-v5"])).settings
    assert (settings.run.preset, settings.actor.device, _default_actors(settings.actor)) == ("atari-gpu", "auto", 2)
    assert _default_actors(replace(settings.actor, device="cpu")) == 8


def test_train_refuses_an_actors_device_that_is_not_there_before_it_starts(tmp_path):
    with pytest.raises(UsageError, match="'gpu' is not a device"):
        prepare(TrainOptions(overrides=Overrides.load(flags={"actor.device": "gpu"}), out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("backend", [torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul])
def test_a_precision_that_is_set_in_torchs_newer_way_is_kept_and_breaks_nothing(backend, request):
    backend.fp32_precision = "tf32"
    request.addfinalizer(lambda: setattr(backend, "fp32_precision", "none"))
    cpu = torch.device("cpu")
    with keeping_torch(), closing(Compiler("it", cpu)) as compiler:
        set_up_torch(threads=1, seed=0)
        assert compiler.backend.find(trace(lambda x: [x + 1], [torch.ones(1)])[1].graph) is None
    assert backend.fp32_precision == "tf32"
    assert matmul_precision(cpu) == ("highest" if backend is torch.backends.cuda.matmul else "high")


@pytest.mark.parametrize("precision", ["medium", "high", "highest"])
def test_so_is_one_that_is_set_in_the_older_way(precision):
    with keeping_torch():
        torch.set_float32_matmul_precision(precision)
        with keeping_torch():
            set_up_torch(threads=1, seed=0)
        assert torch.get_float32_matmul_precision() == matmul_precision(torch.device("cpu")) == precision
