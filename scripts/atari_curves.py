"""Draws the README's curves of `dqn-fast` beside Dopamine's: python scripts/atari_curves.py [RUN ...]

Each run folder that is given first replaces its game's rows in the stored curves.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from drl.envs.names import atari_game
from drl.storage.events import read_curve
from drl.storage.folder import RunFolder

ROOT = Path(__file__).resolve().parent.parent
CURVES, PICTURE = ROOT / "checkpoints/pretrained/curves.csv", ROOT / "docs/atari.png"
FIELDS = ("game", "seed", "steps", "training_score")
WINDOW_STEPS = 50_000

# Dopamine's published baselines (Castro et al., 2018): mean training scores over its runs, with sticky actions.
DOPAMINE_STEPS = (0.5e6, 1e6, 2e6)
DOPAMINE = {
    "breakout": {"DQN": (7, 19, 38), "IQN": (16, 32, 72)},
    "space_invaders": {"DQN": (250, 415, 674), "IQN": (366, 612, 780)},
    "qbert": {"DQN": (448, 747, 1026), "IQN": (678, 2444, 4058)},
    "seaquest": {"DQN": (301, 348, 615), "IQN": (390, 1195, 2848)},
    "boxing": {"DQN": (-2, 16, 47), "IQN": (10, 44, 79)},
    "enduro": {"DQN": (12, 354, 771), "IQN": (136, 724, 1262)},
}


def rows_of(run: str) -> list[dict[str, str]]:
    """The mean score of the training games that ended in each window."""
    config = RunFolder(run).read_config()
    if (found := atari_game(config.env)) is None:
        sys.exit(f"{run} is not a run on an Atari game.")
    steps, scores = np.transpose(read_curve(Path(run), "episode/return"))
    ends = np.minimum(np.ceil(steps / WINDOW_STEPS) * WINDOW_STEPS, config.steps)
    points = [(found[0], config.seed, int(end), f"{scores[ends == end].mean():.1f}") for end in np.unique(ends)]
    return [dict(zip(FIELDS, map(str, point), strict=True)) for point in points]


def draw(rows: list[dict[str, str]]) -> None:
    games = [game for game in DOPAMINE if any(row["game"] == game for row in rows)]
    columns = 2 if len(games) == 4 else 3
    figure = Figure(figsize=(3.4 * columns, 2.6 * -(-len(games) // columns)), layout="constrained")
    for number, game in enumerate(games, 1):
        axes = figure.add_subplot(-(-len(games) // columns), columns, number)
        ours = [(int(row["steps"]) / 1e6, float(row["training_score"])) for row in rows if row["game"] == game]
        axes.plot(*zip(*ours, strict=True), linewidth=2, label="dqn-fast")
        for agent, scores in DOPAMINE[game].items():
            axes.plot(np.divide(DOPAMINE_STEPS, 1e6), scores, "o:", label=f"Dopamine's {agent}")
        axes.set(title=game.replace("_", " ").title(), xlim=(0, 2.1))
        axes.grid(alpha=0.3)
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("Millions of steps", fontsize="medium")
    figure.supylabel("Score in training", fontsize="medium")
    figure.savefig(PICTURE, dpi=110)


def main(runs: list[str]) -> None:
    with CURVES.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for new in map(rows_of, runs):
        rows = [row for row in rows if row["game"] != new[0]["game"]] + new
    with CURVES.open("w", newline="") as file:
        writer = csv.DictWriter(file, FIELDS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    draw(rows)


if __name__ == "__main__":
    main(sys.argv[1:])
