"""Atari scores as shares of published ones.

In atari_scores.csv, the random and human scores are as DeepMind's DQN Zoo lists them. The world records
are those of the SABER paper (Toromanoff et al., 2019), as DreamerV2 lists them.
"""

import csv
from functools import cache
from importlib import resources


def score_shares(game: str, score: float) -> dict[str, float]:
    """0 is random play, and 1 the human score or the world record. A game without a figure has no share."""
    row = _references().get(game, {})
    return {
        name: round((score - float(row["random"])) / (float(row[column]) - float(row["random"])), 6)
        for name, column in (("human_share", "human"), ("record_share", "world_record"))
        if row.get(column)
    }


@cache
def _references() -> dict[str, dict[str, str]]:
    lines = (resources.files("apex.envs") / "atari_scores.csv").read_text().splitlines()
    return {row["game"]: row for row in csv.DictReader(lines)}
