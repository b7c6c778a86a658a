"""Settings that suit what `apex check` has measured."""

from apex.config.settings import Settings
from apex.config.sources import read_preset

_SLOW_STEP = 0.005
_WARM_UP_SECONDS = 60.0
_LEARNER_ITEMS_PER_SECOND = 12_800
"""What one CPU core learns from with the presets for vectors, roughly. With images, the learner then sets the pace."""
_MOST_REPLAY = 4
"""How many times the preset's ratio is still taken to be safe."""


def for_slow_simulator(settings: Settings, *, step_seconds: float) -> dict[str, int]:
    """Fewer environments, a shorter warm-up and a higher ratio, as far as the settings do not have them already.

    Environments that take turns are no faster than one, and their episodes all end late.
    """
    if step_seconds <= _SLOW_STEP:
        return {}
    replay, batch_size, workers = settings.replay, settings.learner.batch_size, settings.env.workers or 1
    steps_per_item = windows.period if (windows := settings.windows()) else 1
    item_seconds = step_seconds * steps_per_item / workers
    usual = Settings.from_values(read_preset(settings.run.preset)).replay
    warm_up = max(min(round(_WARM_UP_SECONDS / item_seconds), usual.min_size // 2), 2 * batch_size)
    ratio = round(min(_LEARNER_ITEMS_PER_SECOND * item_seconds, _MOST_REPLAY * usual.samples_per_insert, batch_size))
    proposed = {
        "actor.envs": workers if workers < settings.actor.envs else None,
        "replay.min_size": warm_up if warm_up < replay.min_size else None,
        "replay.samples_per_insert": ratio if 0 < replay.samples_per_insert < ratio else None,
    }
    return {name: value for name, value in proposed.items() if value}
