"""Stable-Baselines3."""

from functools import partial
from importlib.metadata import version

from sb3_scaling import scale
from serving import serve
from zoo import race

serve(version("stable-baselines3"), race=partial(race, "stable_baselines3"), scale=scale)
