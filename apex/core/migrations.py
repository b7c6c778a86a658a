"""Upgrades what earlier versions stored, once, where it is read. All other code sees only today's shape.

A run's manifest, its checkpoints, its config.toml and its run.json share one format number. Each function here takes
parsed data, refuses it if it is from a newer version, and returns it as today's code would have written it. Nothing is
rewritten on disk or in Redis. See docs/format.md.
"""

from copy import deepcopy
from typing import Any

from apex.errors import check_format

FORMAT = 2

Stored = dict[str, Any]

_SWITCHES_OFF = {
    "agent.normalize_rewards": False,
    "network.normalize_observations": False,
    "network.merge_width": 0,
    "replay.hindsight": False,
    "optimizer.weight_decay": 0.0,
    "optimizer.input_decay": 0.0,
    "optimizer.average_over": 0,
    "replay.priority_floor": 0.0,
}
"""Presets turn these on, but did not yet when the first configs of format 1 were written."""

_ABSENT_SETTINGS: Stored = {
    **_SWITCHES_OFF,
    "run.updates": None,
    "run.start_from": None,
    "run.warm_start_updates": 1000,
    "run.tensorboard": False,
    "env.fingerprint": None,
    "env.spaces_from_actor": False,
    "env.kwargs": {},
    "env.wrappers": [],
    "env.frame_stack": 1,
    "env.action_masks": True,
    "env.info_last": [],
    "env.info_sum": [],
    "env.workers": 0,
    "env.seed_limit": None,
    "agent.kind": "dqn",
    "agent.return_size": 5.0,
    "agent.imitate": "interventions",
    "agent.imitation_margin": 0.25,
    "network.options": {},
    "replay.demo_share": 0.5,
    "replay.intervention_capacity": 20_000,
    "replay.hindsight_goals": 4,
    "learner.compile": None,
    "learner.priority_lag": None,
    "learner.publish_half": False,
    "actor.device": "cpu",
    "actor.overlap": None,
    "actor.compile": None,
    "actor.throttle_between_episodes": False,
    "actor.max_open_episodes": 4096,
    "actor.episode_timeout": 60.0,
    "eval.share": 0.2,
    "eval.metric": "return",
    "eval.horizon": None,
}
"""The value that a setting has in a run that was stored without it. Never change a row.

A stored run gets today's default for a setting that is not listed. So a new setting needs a row only if its default
differs from how runs behaved before it.
"""

_ABSENT_SPACES: Stored = {
    "classes": [],
    "parts": [],
    "mask": "",
    "first_action": 0,
    "bounds": None,
    "choices": [],
    "action_parts": [],
    "dropped_wrappers": [],
    "boxes": [],
}


def upgrade_manifest(stored: Stored) -> Stored:
    """Upgrade a run's manifest, whether it is from Redis or from a checkpoint."""
    check_format("the run", stored["format"], FORMAT)
    manifest = deepcopy(stored)
    if manifest["format"] == 1:
        manifest.setdefault("imports", [])
        manifest["spaces"] = deepcopy(_ABSENT_SPACES) | manifest["spaces"]
        for part in manifest["spaces"]["parts"]:
            part.setdefault("keys", [])
    for name, value in deepcopy(_ABSENT_SETTINGS).items():
        section, option = name.split(".")
        manifest["settings"].setdefault(section, {}).setdefault(option, value)
    return manifest


def upgrade_checkpoint(stored: Stored, what: str) -> Stored:
    """Upgrade a checkpoint's description. The manifest in it has a format of its own, and is left as it is.

    The result also says whether the checkpoint is `deliverable` as a run's best. In format 1 it is not, since the
    training returns chose the best, and no evaluation. Its first checkpoints had no checksum of the description.
    """
    check_format(what, stored["format"], FORMAT)
    if stored["format"] == 1:
        return {"description_crc32": None, **stored, "score": None, "deliverable": False}
    return {**stored, "deliverable": True}


def upgrade_config(stored: Stored, what: str) -> Stored:
    """Upgrade a config file's values, which are by their full names, and leave out its `format`.

    A file that apex wrote keeps its meaning, whatever its preset says now. One that a user wrote has no format.
    """
    values = dict(stored)
    version = values.pop("format", FORMAT)
    check_format(what, version, FORMAT)
    if version == 1 and "run.preset" in values:
        return _SWITCHES_OFF | values
    return values


def complete_settings(values: Stored) -> Stored:
    """Add the settings that a run's own config.toml lacks, as `upgrade_manifest` does for its manifest."""
    return deepcopy(_ABSENT_SETTINGS) | values


def upgrade_event(fields: dict[str, bytes], event_id: str, run_created: float) -> dict[str, bytes]:
    """Upgrade an entry of a run's stream. One without a training time gets the age that the run had."""
    if fields.get("time"):
        return fields
    milliseconds = int(event_id.partition("-")[0])
    return fields | {"time": b"%.3f" % (milliseconds / 1000 - run_created)}
