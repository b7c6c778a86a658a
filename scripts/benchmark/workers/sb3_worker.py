"""Stable-Baselines3."""

from functools import partial
from importlib.metadata import version

from serving import serve
from zoo import race

serve(version("stable-baselines3"), race=partial(race, "stable_baselines3"))
