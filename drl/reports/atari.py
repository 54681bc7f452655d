"""The standard sets of Atari games, and their human-normalised scores.

human_random.csv holds the human and random scores of 57 games, as tabulated in DeepMind's dqn_zoo.
"""

import csv
from functools import cache
from pathlib import Path

from drl.envs.ale.atari import playable_games
from drl.envs.names import atari_game

_ATARI_5 = ("battle_zone", "double_dunk", "name_this_game", "phoenix", "qbert")


@cache
def _random_and_human() -> dict[str, tuple[float, float]]:
    rows = csv.DictReader(Path(__file__).with_name("human_random.csv").read_text().splitlines())
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in rows}


def game_set(name: str) -> list[str] | None:
    """The ids that `atari-5` or `atari-57` stands for."""
    games = {"atari-5": _ATARI_5, "atari-57": tuple(_random_and_human())}.get(name.lower())
    return None if games is None else [f"ALE/{playable_games()[game]}-v5" for game in games]


def human_normalised(env: str, score: float) -> float | None:
    """0 is random play and 1 is the human's. None if `env` is not one of the 57 games."""
    game = atari_game(env)
    if game is None or game[0] not in _random_and_human():
        return None
    random, human = _random_and_human()[game[0]]
    return (score - random) / (human - random)
