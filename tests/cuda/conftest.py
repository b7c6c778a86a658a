import logging

import pytest

from apex.agents.devices import keeping_torch


@pytest.fixture(autouse=True)
def own_torch_settings(caplog):
    caplog.set_level(logging.INFO, "apex")
    with keeping_torch():
        yield
