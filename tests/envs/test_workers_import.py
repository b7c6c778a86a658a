import sys

import gymnasium
import numpy as np
import pytest

from apex.config.sections import AtariSettings, EnvSettings
from apex.envs.isolation import import_user_code, isolate_global_state
from apex.envs.make import make_envs
from apex.errors import UsageError

WRAPS_ANOTHER = """
import gymnasium
gymnasium.register("Inner-v0", entry_point="gymnasium.envs.classic_control:CartPoleEnv")
gymnasium.register("Mine-v0", entry_point=lambda: gymnasium.make("Inner-v0"))
"""
HOLDS_A_LOCK = """
import threading, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
link = threading.Lock()
gymnasium.register("Mine-v0", entry_point=lambda: link and CartPoleEnv())
"""
TIMED = EnvSettings(id="Mine-v0", step_timeout=30)


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_registrations", None)
    for name in ("Inner-v0", "Mine-v0"):
        gymnasium.registry.pop(name, None)


@pytest.mark.parametrize("source", [WRAPS_ANOTHER, HOLDS_A_LOCK], ids=["wraps another", "holds a lock"])
def test_a_worker_builds_whatever_its_parent_has_imported(source, tmp_path):
    (module := tmp_path / "my_registrations.py").write_text(source)
    with isolate_global_state():
        import_user_code([str(module)])
        envs = make_envs(TIMED, AtariSettings(), seeds=[0, 1], timed=True)
        assert envs.step(np.zeros(2, int)).rewards.tolist() == [1, 1]
        envs.close()


def test_what_can_be_neither_sent_nor_imported_is_refused():
    exec(HOLDS_A_LOCK, {})
    with pytest.raises(UsageError, match=r"Mine-v0 cannot be sent to a worker .*--import"):
        make_envs(TIMED, AtariSettings(), seeds=[0], timed=True)
