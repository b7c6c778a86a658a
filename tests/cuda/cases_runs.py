"""Whole runs, the ranks of a learner and the doctor, on the simulated device."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import apex
from apex.actor.build import open_actor
from apex.agents import distributed
from apex.agents.devices import set_up_torch
from apex.config.agents import OptimizerSettings
from apex.config.sources import Overrides
from apex.core.scheduler import INLINE
from apex.core.signals import Stop
from apex.errors import ApexError
from apex.launch.planning import plan
from apex.learner.build import open_learner
from apex.run.checkpoints import load_checkpoint
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.tools import compare_update, doctor
from tests.support.agents import VECTORS, make_agent, random_batch, update
from tests.support.simulated_cuda.streams import watching

SMALL = {
    "network.hidden": 16,
    "replay.min_size": 32,
    "replay.capacity": 2048,
    "replay.samples_per_insert": 1,
    "learner.batch_size": 4,
    "learner.threads": 1,
    "learner.device": "cuda:1",
    "actor.device": "cuda:1",
    "actor.envs": 4,
    "actor.threads": 1,
    "actor.flush": 16,
    "actor.pull_every": 16,
}


def test_pong_gets_the_gpu_preset_and_trains_by_replays_while_threads_bring_its_batches(store, name, tmp_path, caplog):
    spec = plan(Overrides.load(flags=SMALL | {"env.id": "ALE/Pong-v5", "run.updates": 24}))
    assert spec.settings.run.preset == "atari-gpu"
    with (
        watching() as activity,
        open_learner(spec, store, name, RunFolder(tmp_path), Stop()) as learner,
        open_actor(Run.open(store, name), 0, Stop(), scheduler=INLINE) as actor,
    ):
        while learner.updater.steps < 24:
            actor.step()
            learner.step()
    assert (activity.captures, activity.replays) == (1, 20)
    assert "the update is replayed as a CUDA graph" in caplog.text
    assert load_checkpoint(tmp_path, "last").counters.learner_steps == 24

    frames = np.random.default_rng(0).integers(256, size=spec.spaces.shape, dtype=np.uint8)
    on_cpu, on_device = (apex.load_policy(tmp_path, device=device, as_trained=True) for device in ("cpu", "cuda:1"))
    assert on_cpu.act(frames) == on_device.act(frames)


def test_a_serial_run_repeats_and_leaves_its_callers_settings_as_they_were(tmp_path):
    def settings_of_torch():
        precision = torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.fp32_precision
        return precision, torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()

    before, settings = settings_of_torch(), SMALL | {"run.updates": 12, "eval.share": 0}
    with watching() as activity:
        for out in ("first", "second"):
            apex.train("MinAtar/Breakout-v1", serial=True, settings=settings, out=tmp_path / out)
    assert activity.launches and not activity.unrepeatable and not activity.tuned
    first, second = (load_checkpoint(tmp_path / out, "last") for out in ("first", "second"))
    assert first.counters.learner_steps == 12
    np.testing.assert_equal(first.tensors, second.tensors)
    assert settings_of_torch() == before


def test_an_actor_tunes_no_convolution_since_its_batches_can_have_any_size():
    set_up_torch(threads=1, seed=0)
    with watching() as activity:
        torch.nn.Conv2d(1, 1, 3, device="cuda")(torch.ones(5, 1, 4, 4, device="cuda"))
    assert activity.launches and not activity.tuned


def test_tf32_is_used_unless_the_caller_has_chosen_a_precision():
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    set_up_torch(threads=1, seed=0)
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    torch.backends.cuda.matmul.fp32_precision = "none"
    set_up_torch(threads=1, seed=0)
    assert (torch.backends.cuda.matmul.fp32_precision, torch.get_float32_matmul_precision()) == ("tf32", "high")


@pytest.mark.parametrize("dies", ["before the exchange", "within the exchange"])
def test_a_rank_that_dies_is_an_error_that_leaves_the_weights_whole(dies, monkeypatch):
    """NCCL is staged here, after its source in torch: only a blocking `wait` raises, and it may miss a dead rank."""

    def fail():
        raise RuntimeError("the peer has gone")

    def all_reduce(tensor, operation=None, async_op=False):
        if tensor.is_cpu:
            return fail() if dies == "before the exchange" else None
        assert dies == "within the exchange", "NCCL would wait until its timeout"
        tensor.fill_(torch.nan)
        blocks = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        return SimpleNamespace(wait=fail if blocks else lambda: True) if async_op else None

    trainer = make_agent(device="cuda:1").make_trainer(OptimizerSettings())
    before = trainer.state()
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "0")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    distributed.join_ranks(on_gpus=True, timeout=None)
    with pytest.raises(ApexError, match=r"another rank .* \(the peer has gone\)"):
        update(trainer, random_batch(VECTORS, 4), step=1)
    np.testing.assert_equal(trainer.state(), before)


@pytest.fixture
def prove_r2d2(monkeypatch, caplog):
    """The doctor's finding on the update of R2D2. Its child's work is done in this process, which has the device."""

    def run_here(function, assignments, deadline):
        return compare_update.compare(plan(Overrides.load(assignments=assignments))), caplog.text

    case = doctor.CASES["r2d2"]
    monkeypatch.setattr(doctor, "CASES", {"r2d2": case._replace(steps=0)})
    monkeypatch.setattr(doctor, "_in_child", run_here)
    monkeypatch.setattr(compare_update, "_UPDATES", 6)
    monkeypatch.setattr(compare_update, "_BLOCKS", 8)
    monkeypatch.setattr(compare_update, "_updates_per_second", lambda *_: 0)
    return lambda: next(doctor.prove("cuda:1"))


def test_the_doctor_is_content_with_r2d2_since_it_is_replayed(prove_r2d2):
    finding = prove_r2d2()
    assert finding.verdict == "ok", finding


def test_the_doctor_notices_an_update_that_is_not_replayed_even_if_nothing_says_so(prove_r2d2, monkeypatch):
    monkeypatch.setattr("apex.jit.function.CompiledFunction._on_device", lambda self, function: function)
    finding = prove_r2d2()
    assert finding.verdict == "slow" and "is not replayed as a CUDA graph" in finding.remedy
