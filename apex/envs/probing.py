"""A first look at an environment, for a run that has yet to learn its spaces."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.envs.goals import Hindsight
from apex.envs.parallel import ParallelEnvs
from apex.envs.registry import make_envs
from apex.envs.settings import AtariSettings, EnvSettings
from apex.envs.user_code import import_user_code
from apex.envs.vector import VectorEnv

log = logging.getLogger(__name__)

_MOST_OBSERVATIONS, _MOST_SECONDS = 16, 1.0


def probe(
    env: EnvSettings,
    atari: AtariSettings,
    *,
    imports: Sequence[str] = (),
    stored: EnvironmentSpec | None = None,
    actor: int = 0,
) -> tuple[EnvironmentSpec, Array]:
    """Its spaces, and an observation or, if there are images to measure, a few consecutive ones.

    With `imports`, those are imported and the environment is built in a process that ends afterwards, so that nothing
    of the simulator is left in this one.
    """
    if imports:
        make = partial(_imported, imports, replace(env, workers=0), atari, stored)
        envs: VectorEnv = ParallelEnvs(env, make, seeds=[0])
    else:
        envs = make_envs(env, atari, seeds=[0], stored=stored, actor=actor, hindsight=Hindsight.probe())
    with closing(envs):
        spaces, seen = envs.spaces, [envs.observations[:1]]
        for path in spaces.left_out:
            log.warning("the observation's %r is text or empty, so the network does not see it", path)
        deadline, rng = time.monotonic() + _MOST_SECONDS, np.random.default_rng(0)
        while any(part.is_image for part in spaces.leaves) and len(seen) < _MOST_OBSERVATIONS:
            seen.append(envs.step(spaces.random_actions(envs.observations, rng)).observations[:1])
            if time.monotonic() > deadline:
                break
    return spaces, np.concatenate(seen, out=spaces.empty(len(seen)))


def _imported(
    imports: Sequence[str],
    env: EnvSettings,
    atari: AtariSettings,
    stored: EnvironmentSpec | None,
    _: int,
    seeds: list[int],
) -> VectorEnv:
    import_user_code(imports, seed=0)
    return make_envs(env, atari, seeds=seeds, stored=stored, hindsight=Hindsight.probe())
