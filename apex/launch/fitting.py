"""Which preset, agent and encoder suit an environment."""

import logging
from dataclasses import replace

from apex.agents.images import SMALLEST_SIDES, convolved, image_shape
from apex.agents.registry import find_encoder
from apex.agents.settings import NetworkSettings
from apex.config.settings import Settings, Values
from apex.config.sources import read_preset
from apex.envs.registry import family
from apex.experience.spaces import Spaces
from apex.launch.machine import check_device
from apex.store.errors import UsageError

log = logging.getLogger(__name__)


def starting_values(preset: Values, settings: Settings, spaces: Spaces) -> Values:
    """The preset, or else the default one. Where it names no encoder, that follows the observations."""
    encoder = _natural_network(spaces, settings.network).encoder
    return {"network.encoder": encoder} | (preset or _default_preset(settings, spaces, encoder))


def _default_preset(settings: Settings, spaces: Spaces, encoder: str) -> Values:
    kind = settings.agent.kind
    if family(settings.env.id) == "atari" and kind == "r2d2":
        return read_preset("r2d2")
    if spaces.bounds or kind == "r2d2":
        return read_preset("dpg" if spaces.bounds else "r2d2-small")
    if family(settings.env.id) == "atari":
        return read_preset("rainbow-iqn" if check_device(settings.learner.device) == "cuda" else "atari-cpu")
    if family(settings.env.id) == "minatar":
        return read_preset("minatar")
    # Both of these predict quantiles, which suit rewards of any size and sign.
    if encoder == "small":
        return read_preset("atari-cpu") | {"agent.reward_clip": None}
    return read_preset("control") | {"network.encoder": encoder}


def check_agent(values: Values, env_id: str, spaces: Spaces) -> None:
    """`values` are a new run's, with those of its preset."""
    kind = values.get("agent.kind", "dqn")
    if spaces.bounds and kind != "dpg":
        raise UsageError(
            f"{env_id} has Box actions, which the {kind} agent cannot take: use --preset dpg or apex-dpg, "
            "or the DiscretizeAction wrapper"
        )
    if kind == "dpg" and not spaces.bounds:
        raise UsageError(
            f"{env_id} has Discrete actions, and the dpg agent is for a Box: choose another --env or --preset"
        )


def _natural_network(spaces: Spaces, network: NetworkSettings) -> NetworkSettings:
    images = [image_shape(part, network) for part in spaces.inputs.values() if part.is_image]
    side = max((min(image[1:]) for image in images if image), default=0)
    return replace(network, encoder="small" if side > 32 else "minatar" if side >= 3 else "mlp")


def fitting_network(network: NetworkSettings, spaces: Spaces, *, is_chosen: bool) -> NetworkSettings:
    """A preset's encoder gives way to one that fits, so that any agent runs on any environment."""
    if find_encoder(network.encoder) is None and network.options:
        raise UsageError(f"network.options are for an encoder of your own, not for {network.encoder}")
    if network.encoder == "mlp" and not network.layers and network.width != NetworkSettings.width:
        log.warning("network.width does nothing with network.layers = 0: DPG has dpg.policy_layers and critic_layers")
    if network.encoder not in SMALLEST_SIDES or convolved(spaces, network):
        return network
    natural = _natural_network(spaces, network)
    shapes = ", ".join(str(part.shape) for part in spaces.leaves)
    problem = f"the {network.encoder} encoder cannot take observations of shape {shapes}"
    if is_chosen:
        raise UsageError(f"{problem}: try --set network.encoder={natural.encoder}")
    log.warning("%s, so this run uses %s", problem, natural.encoder)
    return natural
