import pytest
import torch

from apex.agents.devices import choose_compiler
from apex.config.settings import Settings
from apex.core.scheduler import INLINE, THREADED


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
    settings = Settings.from_values({"network.encoder": encoder})
    compiler = choose_compiler(
        "it", asked, settings, torch.device(device), INLINE if serial else THREADED, lambda: True
    )
    assert ("never" if not compiler else "first" if compiler.wait else "aside") == wanted
