"""Begins a run with another's weights: all of them, or if the spaces differ, the layers that fit."""

import logging
from collections.abc import Iterable
from pathlib import Path

from apex.agents.networks.weights import export_weights
from apex.agents.trainer import Trainer
from apex.core.arrays import STATISTICS, Tensors
from apex.core.spaces import EnvironmentSpec
from apex.errors import FormatError, UsageError
from apex.run.checkpoints import load_checkpoint

log = logging.getLogger(__name__)


def start_from(trainer: Trainer, source: str, spaces: EnvironmentSpec) -> bool:
    """Load the weights at `source`. Returns whether all were taken, so that they are still a policy."""
    try:
        checkpoint = load_checkpoint(Path(source))
        if spaces.has_shapes_of(checkpoint.manifest.spaces):
            trainer.start_from(checkpoint.policy)
            log.info("starting from the weights in %s", source)
            return True
    except FormatError as error:
        raise UsageError(f"cannot start from {source}: {error}") from None
    fresh = export_weights(trainer.online)
    fitting = _layers_that_fit(checkpoint.policy, fresh)
    if all(STATISTICS in name for name in fitting):
        raise UsageError(f"cannot start from {source}: its spaces are others, and none of its layers fits the network")
    trainer.start_from(fresh | fitting)
    taken, anew = _layers(fitting), _layers(name for name in fresh if name not in fitting)
    log.warning("%s has other spaces. These layers are taken: %s. These begin anew: %s", source, taken, anew or "none")
    return False


def _layers_that_fit(stored: Tensors, fresh: Tensors) -> Tensors:
    """A layer is taken whole or not at all, since its bias means nothing without its weights."""
    misfits = {_layer(name) for name, own in fresh.items() if name not in stored or stored[name].shape != own.shape}
    return {name: stored[name] for name in fresh if _layer(name) not in misfits}


def _layer(name: str) -> str:
    return name.rpartition(".")[0] or name


def _layers(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(_layer, names)))
