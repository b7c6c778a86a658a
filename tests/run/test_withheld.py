"""A secret among the environment's arguments stays with the run's owner."""

import logging
import shutil
import stat

import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import apex
from apex.envs import wrappers
from apex.errors import ApexError, UsageError
from apex.run.checkpoints import load_checkpoint
from apex.run.withheld import redact
from tests.support.processes import QUICK

KEY, NEW_KEY, PIN, TOKEN = "sesame-open-1", "sesame-open-2", 918273645546, "sesame-for-the-wrapper"
SMALL = {name: int(value) for name, value in (each.removeprefix("--set=").split("=") for each in QUICK)}


class Guarded(CartPoleEnv):
    def __init__(self, word, more):
        if word not in (KEY, NEW_KEY) or more != {"pin": PIN}:
            raise RuntimeError(f"the service refuses {word}")
        super().__init__()


def uploading(env, to):
    assert to == TOKEN
    return env


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Guarded-v0", gymnasium.envs.registration.EnvSpec("Guarded-v0", Guarded))
    monkeypatch.setitem(wrappers._WRAPPERS, "Uploading", uploading)


def exposed(folder):
    """The files that hold a secret, and that another user can read."""
    readable = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & stat.S_IROTH)
    return [path.name for path in readable if holds_a_secret(path.read_bytes())]


def holds_a_secret(content):
    return b"sesame" in content or str(PIN).encode() in content


def test_no_checkpoint_log_or_readable_file_holds_one_and_the_run_still_works(tmp_path, caplog):
    caplog.set_level(logging.INFO, "apex")
    out, repeat = tmp_path / "run", {"name": "ActionRepeat", "times": 2}
    settings = SMALL | {"env.kwargs": {"word": KEY, "more": {"pin": PIN}}, "eval.episodes": 2}
    settings["env.wrappers"] = [repeat, {"name": "Uploading", "to": TOKEN}]
    apex.train("Guarded-v0", settings=settings, steps=300, out=out, serial=True)
    rotated = {"out": out, "serial": True, "steps": 600, "settings": {"env.kwargs.word": NEW_KEY}}
    with pytest.raises(UsageError, match=r"--allow-change env\.kwargs") as refusal:
        apex.train(**rotated)
    assert apex.train(**rotated, allow_change=["env.kwargs"]).env_steps >= 600
    assert NEW_KEY in (out / "changes.csv").read_text()
    assert exposed(out) == []
    assert "changing env.kwargs" in caplog.text and not holds_a_secret(f"{caplog.text}{refusal.value}".encode())
    checkpoints = list((out / "checkpoints").glob("*.safetensors"))
    assert checkpoints and not any(holds_a_secret(path.read_bytes()) for path in checkpoints)
    assert len(apex.evaluate(out, episodes=2).returns) == 2

    passed_on = shutil.copytree(out / "checkpoints", tmp_path / "elsewhere" / "checkpoints").parent
    assert load_checkpoint(passed_on).manifest.settings["env"]["wrappers"][0] == repeat
    assert apex.load_policy(passed_on, as_trained=True).act(CartPoleEnv().reset()[0]) in (0, 1)
    with pytest.raises(UsageError, match=r"does not hold env\.kwargs\.word"):
        apex.evaluate(passed_on, episodes=1)


@pytest.mark.parametrize("kwargs", [{"word": "sesame-wrong", "more": {}}, {"word": KEY, "mistyped": PIN}])
def test_an_environment_that_cannot_be_built_does_not_tell_one(kwargs, tmp_path):
    with pytest.raises(ApexError, match="could not be built") as failure:
        apex.train("Guarded-v0", settings={"env.kwargs": kwargs}, out=tmp_path, serial=True)
    assert not holds_a_secret(str(failure.value).encode())


def test_a_message_names_the_argument_in_place_of_its_value():
    kwargs, layers = {"login": {"word": "a\\b-secret"}, "town": 1}, [{"name": "Uploading", "to": TOKEN}]
    message = f"401 for {kwargs['login']} in town 1, and Uploading to {TOKEN}"
    expected = "401 for {'word': '<env.kwargs.login>'} in town 1, and Uploading to <Uploading.to>"
    assert redact(message, kwargs, layers) == expected
