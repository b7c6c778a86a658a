"""Settings that are valid each alone, but not together."""

from typing import Any

from apex.store.errors import UsageError

_NOT_FOR = {
    "dqn": ("dpg.", "r2d2."),
    "r2d2": ("dpg.",),
    "dpg": (
        *("r2d2.", "agent.double", "agent.dueling", "agent.noisy", "agent.noise_sigma", "agent.munchausen"),
        *("agent.acting_quantiles", "agent.cosines", "network.hidden", "actor.noise_every"),
    ),
}
"""The beginnings of the names that an agent does not read."""


def check_together(values: dict[str, Any], defaults: dict[str, Any]) -> None:
    kind = values["agent.kind"]
    for name, value in values.items():
        if name.startswith(_NOT_FOR[kind]) and value != defaults[name]:
            raise UsageError(
                f"{name} does not apply to agent.kind = {kind!r}: leave it out, or choose another agent or preset"
            )
    if kind == "dpg" and values["agent.head"] == "iqn":
        raise UsageError("a critic of dpg has no iqn head: set agent.head to scalar, c51 or qr")
    if values["r2d2.period"] > values["r2d2.length"]:
        raise UsageError(
            f"r2d2.period = {values['r2d2.period']} would skip steps: it may be at most r2d2.length, "
            f"which is {values['r2d2.length']}"
        )
    if 0 < values["replay.samples_per_insert"] < 1e-9:
        raise UsageError("replay.samples_per_insert must be at least 1e-9, or 0 to turn the throttle off")
    if values["agent.v_min"] >= values["agent.v_max"]:
        raise UsageError("agent.v_min must be below agent.v_max")
    if values["actor.throttle_between_episodes"] and values["actor.envs"] > 1:
        raise UsageError("actor.throttle_between_episodes needs actor.envs = 1: several are never all between episodes")
    if both := set(values["env.info_last"]) & set(values["env.info_sum"]):
        raise UsageError(f"{both.pop()!r} is in both env.info_last and env.info_sum, but it has one column")
