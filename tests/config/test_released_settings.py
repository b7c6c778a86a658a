"""The settings that the released commit chose for an environment, a preset and flags."""

import tomllib
from fnmatch import fnmatch

import pytest

from apex.config.sources import saved_settings
from apex.envs.isolation import import_user_code
from apex.launch.planning import plan
from apex.run.folder import RunFolder
from tests.support.released import DATA, RELEASED, STORED_AGENT, STORED_ENVS, request_of

DELIBERATE_CHANGES = [
    # A setting that is given its own default no longer turns normalising off.
    ("kappa-at-its-default", "agent.normalize_rewards", True),
    # Large images outside Atari have larger values.
    ("camera", "agent.return_size", 50),
    ("camera", "agent.imitation_margin", 2.5),
]
"""Rows of (case, setting, today's value). The case is the name of a file in `settings`, and may have wildcards."""

PRESET_CHANGES = {
    "control": {"actor.max_block_age": 1, "actor.noise_every": 32},
    "sac": {"actor.max_block_age": 1, "replay.alpha": 0.4, "replay.beta": 0, "replay.final_beta": 0},
    "dpg": {"actor.max_block_age": 1},
}

CASES = sorted(RELEASED.glob("settings/*.toml"))


@pytest.fixture(autouse=True, scope="module")
def stored_code():
    import_user_code([STORED_ENVS, STORED_AGENT])


def command_of(case):
    return case.read_text().splitlines()[0].removeprefix("# apex config")


def released_values(path):
    """Read without apex, so that a fault in its reader cannot hide."""
    sections = tomllib.loads(path.read_text())
    del sections["format"]
    sections.pop("versions", None)
    values = {f"{section}.{name}": value for section, table in sections.items() for name, value in table.items()}
    return {name: None if value == "none" else value for name, value in values.items()}


def differences(released, settings):
    """For each setting that differs, its released value and today's."""
    today = settings.values()
    return {name: (value, today[name]) for name, value in released.items() if today[name] != value}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_a_command_gets_the_settings_that_it_got_in_the_release(case):
    expected = released_values(case)
    expected |= {name: value for cases, name, value in DELIBERATE_CHANGES if fnmatch(case.stem, cases)}
    settings = plan(request_of(command_of(case))).settings
    expected |= PRESET_CHANGES.get(settings.run.preset, {})
    # These are now left to the actors and the throttle. With a quick simulator, they come to what they were.
    if_quick = {
        "actor.envs": settings.usual_envs,
        "actor.pull_every": 256,
        "env.workers": 0,
        "replay.samples_per_insert": settings.replay.least_ratio,
    }
    today = settings.values()
    expected |= {name: None for name, value in if_quick.items() if today[name] is None and expected[name] == value}

    assert differences(expected, settings) == {}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_a_config_that_the_release_printed_keeps_its_values(case):
    assert differences(released_values(case), plan(request_of(f"--config '{case}'")).settings) == {}


@pytest.mark.parametrize("config", sorted(DATA.rglob("run/config.toml")), ids=lambda config: config.parts[-3])
def test_the_config_of_a_stored_run_keeps_its_values(config):
    assert differences(released_values(config), saved_settings(RunFolder(config.parent))) == {}
