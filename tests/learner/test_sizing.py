import subprocess
import sys

import pytest
import torch

from apex.config import encoders, preset_names
from apex.config.settings import Settings
from apex.config.sources import read_preset
from apex.core.spaces import EnvironmentSpec
from apex.errors import UsageError
from apex.learner import sizing
from apex.learner.build import build_trainer
from tests.support.agents import VECTORS

CPU = torch.device("cpu")

UNDER_A_CAP = """
import resource
import psutil
import torch._dynamo
from apex.config.settings import Settings
from apex.core.spaces import Bounds, EnvironmentSpec
from apex.learner.build import build_trainer
from apex.errors import UsageError

torch.set_num_threads(1)
cap = psutil.Process().memory_info().vms + (400 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
vectors = EnvironmentSpec((3,), "float32", 2)
levers = EnvironmentSpec((3,), "float32", 1, bounds=Bounds((1,), "float32", (0,), (1,)))
for values, spaces in [
    ({"network.width": 65_536}, vectors),
    ({"network.width": 2048, "network.layers": 64}, vectors),
    ({"agent.kind": "r2d2", "r2d2.size": 65_536}, vectors),
    ({"agent.kind": "dpg", "dpg.critic_layers": [65_536] * 2}, levers),
]:
    try:
        build_trainer(Settings.from_values(values | {"learner.device": "cpu"}), spaces, seed=0)
    except UsageError as error:
        print(list(values)[-1] in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux obeys RLIMIT_AS")
def test_a_network_that_cannot_fit_is_refused_by_name_before_it_takes_memory():
    child = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True)
    assert child.stdout.split() == ["True"] * 4, child.stderr


def test_halving_is_advised_where_it_is_enough(monkeypatch):
    monkeypatch.setattr(sizing, "MAX_PUBLISHED_BYTES", 100_000)
    with pytest.raises(UsageError, match="publish_half"):
        sizing.check_size(Settings.from_values({}), VECTORS, CPU)  # Its weights take 120 KB.
    sizing.check_size(Settings.from_values({"learner.publish_half": True, "eval.share": 0}), VECTORS, CPU)
    with pytest.raises(UsageError, match=r"Redis: lower one of network\.width"):
        sizing.check_size(Settings.from_values({"network.width": 256}), VECTORS, CPU)


@pytest.mark.parametrize("values", [{"network.width": 1024}, {"agent.quantiles": 200}], ids=str)
def test_the_optimizer_and_the_loss_count_towards_memory(values, monkeypatch):
    monkeypatch.setattr(sizing, "free_memory", lambda: 10_000_000)
    sizing.check_size(Settings.from_values({}), VECTORS, CPU)
    with pytest.raises(UsageError, match=r"10\.0 MB are free"):
        sizing.check_size(Settings.from_values(values), VECTORS, CPU)


def test_an_encoder_of_the_users_is_built_once_and_counts_towards_what_is_published(monkeypatch):
    built = []

    def encoder(shape):
        built.append(shape)
        return torch.nn.Sequential(torch.nn.Linear(3, 50_000), torch.nn.Linear(50_000, 1))

    monkeypatch.setitem(encoders._ENCODERS, "wide", encoder)
    monkeypatch.setattr(sizing, "MAX_PUBLISHED_BYTES", 100_000)
    monkeypatch.setattr("apex.learner.build.set_up_torch", lambda **_: None)
    with pytest.raises(UsageError, match=r"network\.options"):
        build_trainer(Settings.from_values({"network.encoder": "wide", "learner.device": "cpu"}), VECTORS, seed=0)
    assert built == [(3,)]


@pytest.mark.parametrize("preset", preset_names())
def test_no_preset_needs_the_meta_device_which_is_slow_to_import(preset):
    settings = Settings.from_values(read_preset(preset))
    atari = EnvironmentSpec((4, 84, 84), "uint8", 18, stacked=True)
    assert not sizing._is_very_wide(settings, VECTORS if settings.network.encoder == "mlp" else atari)
