from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest

from apex.config.sections import AtariSettings, EnvSettings
from apex.envs.isolation import import_user_code, isolate_global_state
from apex.envs.make import make_envs
from apex.envs.native import NativeEnv
from apex.envs.steering import Steering, obey
from apex.errors import FormatError, UsageError
from apex.run import steering as stored
from apex.run.steering import Command, SteeringFile
from tests.support import level_envs

HARDER = Command("call", "harder", [], {"by": 10})


@pytest.fixture(autouse=True)
def levels():
    with isolate_global_state():
        import_user_code([level_envs.__file__])
        yield


def open_envs(steering, workers=0):
    return closing(
        make_envs(EnvSettings("Levels-v0", workers=workers), AtariSettings(), seeds=[0, 1], steering=steering)
    )


def returns(envs):
    return [episode.score for _ in range(5) for episode in envs.step(np.zeros(2, int)).episodes]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_environment_obeys_each_command_once_also_when_it_is_built_again(workers):
    steering = Steering(["harder", "breaks"], [HARDER])
    with open_envs(steering, workers) as envs:
        assert returns(envs) == [-11, -11]
        steering.commands.extend([HARDER, Command("set", "breaks", [True])])
        assert returns(envs) + returns(envs) == [-11, -11, -21, -21]
        assert list(envs.step(np.array([1, 1])).failures) == [0, 1]
        assert returns(envs) == [-21, -21]
        if workers:
            envs._pool._workers[0].process.kill()
            assert list(envs.step(np.zeros(2, int)).failures) == [0]
            assert returns(envs) == [-21, -21]
    with open_envs(Steering()) as envs:
        assert returns(envs) == [-1, -1]


def test_a_mistyped_name_is_refused_before_any_command_has_it():
    with (
        pytest.raises(UsageError, match="no 'levle' to steer: the nearest valid name is 'level'"),
        open_envs(Steering(["levle"])),
    ):
        pass


def test_a_command_reaches_each_environment_of_a_batch_behind_its_wrappers():
    batch = gymnasium.vector.SyncVectorEnv([partial(gymnasium.make, "Levels-v0")] * 3)
    obey(NativeEnv(gymnasium.wrappers.vector.RecordEpisodeStatistics(batch)), Command("set", "level", [7]))
    assert [env.unwrapped.level for env in batch.envs] == [7, 7, 7]
    obey(NativeEnv(batch), Command("set", "level", [[1, 2]]))
    batch.envs[0].unwrapped.level.pop()
    assert batch.envs[1].unwrapped.level == [1, 2]
    with pytest.raises(RuntimeError, match=r"'harder' raised TypeError.*steering\.jsonl"):
        obey(NativeEnv(batch), Command("call", "harder", [1, 2]))


def test_the_file_keeps_its_commands_through_a_torn_line_and_skips_a_setting_that_changes_nothing(tmp_path):
    path = tmp_path / "steering.jsonl"
    level = Command("set", "level", [2])
    for command in (level, level, HARDER, Command("set", "level", [np.int64(2)])):
        SteeringFile(path).append(command)
        path.write_bytes(path.read_bytes() + b'{"format": 1, "ki')
    assert SteeringFile(path).read() == [level, HARDER, level]
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(FormatError, match="line 4"):
        SteeringFile(path).read()


def test_only_data_is_taken_and_only_so_much(tmp_path, monkeypatch):
    file = SteeringFile(tmp_path / "steering.jsonl")
    with pytest.raises(UsageError, match="only numbers, texts, lists and dicts"):
        file.append(Command("set", "level", [print]))
    with pytest.raises(UsageError, match="keys must be texts"):
        file.append(Command("set", "level", [[{0: 1}]]))
    with pytest.raises(UsageError, match="1 MiB"):
        file.append(Command("set", "level", ["x" * stored.MAX_BYTES]))
    monkeypatch.setattr(stored, "MAX_COMMANDS", 1)
    file.append(HARDER)
    with pytest.raises(UsageError, match="send fewer"):
        file.append(HARDER)
    assert file.read() == [HARDER]
