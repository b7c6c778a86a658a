"""A learner of two processes, over Gloo."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from apex.learner.ranks import Ranks
from apex.run.folder import RunFolder
from tests.support.processes import ENDLESS, QUICK, TOY_ENVS
from tests.support.rank_probe import KINDS, train
from tests.support.servers import free_port

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def meeting(rank, port):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), **LOOPBACK}


def test_two_ranks_stay_identical_and_match_one_rank_on_the_same_data(apex):
    port, root = free_port(), str(Path(__file__).parents[2])
    probe = [sys.executable, "-m", "tests.support.rank_probe"]
    ranks = [apex.start(str(apex.folder), program=probe, PYTHONPATH=root, **meeting(rank, port)) for rank in (0, 1)]
    alone = {kind: train(Ranks(), kind=kind) for kind in KINDS}
    alone["several"] = alone["dqn"]
    for rank in ranks:
        rank.ends()
    for kind in ("calibrated", "several", *KINDS):
        first, second = (dict(np.load(apex.folder / f"{kind}-{rank}.npz")) for rank in (0, 1))
        np.testing.assert_equal(first, second)
        for name, tensor in alone.get(kind, {}).items():
            np.testing.assert_allclose(first[name], tensor, atol=1e-5)


@pytest.mark.full
def test_two_ranks_under_torchrun_learn_and_keep_the_ratio_of_the_whole_batch(apex):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    arguments = [f"--import={TOY_ENVS}", "--env=Corridor-v0", "--steps=150000", "--stop-at-return=0.95"]
    learner, actor = apex.start("learner", *arguments, program=[*torchrun, "-m", "apex"], **LOOPBACK), apex.actor()
    assert "the score reached" in learner.ends()
    actor.ends()
    status = apex.status()
    assert status["replay"]["sampled"] == 128 * status["learner_steps"]
    assert status["replay"]["sampled"] / 16 == pytest.approx(status["replay"]["inserted"] - 1000, abs=700)


@pytest.mark.full
def test_ranks_restore_a_lost_run_and_none_hangs_when_another_is_killed(apex, own_server):
    apex.url, port = own_server.url, free_port()
    arguments = ["learner", *QUICK, *ENDLESS]
    (first, second), _ = [apex.start(*arguments, **meeting(rank, port)) for rank in (0, 1)], apex.actor()
    apex.trains()
    own_server.restart(empty=True)
    first.says("with an empty replay")
    apex.trains()
    os.kill(second.popen.pid, signal.SIGKILL)
    assert "another rank of the learner has failed" in first.ends(1)


@pytest.mark.full
def test_an_error_in_the_middle_of_an_update_is_shown_and_ends_every_rank(apex):
    (apex.folder / "faulty.py").write_text(
        "import os, apex, torch\n"
        "class Faulty(torch.nn.Linear):\n"
        "    def forward(self, inputs):\n"
        "        assert not (self.training and os.environ.get('RANK') == '0'), 'out of luck'\n"
        "        return super().forward(inputs)\n"
        "apex.register_encoder('faulty', lambda shape: Faulty(shape[0], 4))\n"
    )
    port, arguments = free_port(), ["learner", *QUICK, "--import=faulty.py", "--set=network.encoder=faulty"]
    first, second = (apex.start(*arguments, **meeting(rank, port)) for rank in (0, 1))
    apex.actor(0, "--import=faulty.py")
    assert "AssertionError: out of luck" in first.ends(1)
    assert "another rank of the learner has failed" in second.ends(1)


@pytest.mark.full
@pytest.mark.parametrize("signalled", [0, 1])
def test_a_signal_to_any_rank_stops_all_with_a_checkpoint_of_the_last_update(apex, signalled):
    port = free_port()
    ranks = [apex.start("learner", *QUICK, *ENDLESS, **meeting(rank, port)) for rank in (0, 1)]
    apex.actor()
    seen = apex.trains()["learner_steps"]
    ranks[signalled].signal(signal.SIGTERM)
    ranks[0].ends(143)
    ranks[1].ends(143 if signalled == 1 else 0)  # Rank 0 speaks for the run, and dismisses the others.
    last = RunFolder(apex.out).checkpoints.load("last")
    assert seen <= last.counters.learner_steps == last.tensors["optimizer.0.step"] == apex.status()["learner_steps"]
