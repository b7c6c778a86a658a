import pytest
import torch

from apex.actor.compiling import compiling
from apex.config.settings import Settings


class Part:
    compiler = None

    def compile(self, compiler):
        self.compiler = compiler


@pytest.mark.parametrize(
    ("asked", "serial", "encoder", "device", "wanted"),
    [
        (None, False, "mlp", "cpu", "aside"),
        (None, False, "nature", "cuda", "aside"),
        (None, False, "nature", "cpu", "never"),
        (None, False, "mlp", "mps", "never"),
        (None, True, "mlp", "cpu", "never"),
        (True, True, "nature", "cpu", "first"),
        (False, False, "mlp", "cuda", "never"),
    ],
)
def test_it_compiles_where_it_pays_and_a_serial_run_never_switches_by_chance(asked, serial, encoder, device, wanted):
    settings, part = Settings.from_values({"network.encoder": encoder}), Part()
    with compiling("it", [part], settings, torch.device(device), asked=asked, wait=lambda: True, serial=serial):
        assert ("never" if not part.compiler else "first" if part.compiler.wait else "aside") == wanted
