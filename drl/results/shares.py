"""How much of a machine each run gets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from drl.core.errors import UserError

_MOST_RUNS_ON_A_GPU = 4


class Resources(NamedTuple):
    cores: int
    gpus: float


def share_out(nodes: Sequence[Resources], runs: int, on_gpu: bool, cores: int | None, gpus: float | None) -> Resources:
    """As many runs go at once as there is room for, and they split the cores. `cores` and `gpus` are the user's."""
    usable = [node for node in nodes if node.cores >= (cores or 1) and (node.gpus or not on_gpu)]
    if not usable:
        wanted = (f"{cores} cores" if cores and cores > 1 else "a core") + (" and a GPU" if on_gpu else "")
        raise UserError(f"No machine here has {wanted} for a run. Change --cores or --device, or add such a node.")
    runs_on_a_gpu = min(_MOST_RUNS_ON_A_GPU, math.ceil(runs / sum(node.gpus for node in usable))) if on_gpu else 1
    # Rounded down to Ray's precision, or three thirds might not fit on a card.
    gpus = (gpus or math.floor(1e4 / runs_on_a_gpu) / 1e4) if on_gpu else 0
    slots = [min(node.cores, node.gpus * int(1 / gpus)) if on_gpu else node.cores for node in usable]
    runs_on_a_node = math.ceil(runs / len(usable))
    fitting = min(node.cores // min(room, runs_on_a_node) for node, room in zip(usable, slots, strict=True))
    return Resources(cores or int(fitting), gpus)
