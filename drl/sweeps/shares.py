"""How much of a machine each run gets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from drl.core.errors import UserError
from drl.core.spelling import option

_MOST_RUNS_ON_A_GPU = 4


class Resources(NamedTuple):
    cores: int
    gpus: float
    memory_bytes: int


def share_out(
    nodes: Sequence[Resources], runs: int, on_gpu: bool, cores: int | None, gpus: float | None, memory_bytes: int
) -> Resources:
    """As many runs go at once as there is room for, and they split the cores. `cores` and `gpus` are the user's."""
    usable = [node for node in nodes if node.cores >= (cores or 1) and (node.gpus or not on_gpu)]
    if not usable:
        wanted = (f"{cores} cores" if cores and cores > 1 else "a core") + (" and a GPU" if on_gpu else "")
        raise UserError(
            f"No machine here has {wanted} for a run. "
            f"Change {option('cores')} or {option('device')}, or add such a node."
        )
    # Ray would wait for ever for more than a node has. The estimate is generous, so such a run gets the largest
    # node to itself, and is refused there if it really does not fit.
    memory_bytes = min(memory_bytes, max(node.memory_bytes for node in usable))
    usable = [node for node in usable if node.memory_bytes >= memory_bytes]
    slots = [min(node.cores, node.memory_bytes // memory_bytes) for node in usable]
    if on_gpu:
        runs_on_a_gpu = min(_MOST_RUNS_ON_A_GPU, math.ceil(runs / sum(node.gpus for node in usable)))
        # Rounded down to Ray's precision, or three thirds might not fit on a GPU.
        gpus = gpus or math.floor(1e4 / runs_on_a_gpu) / 1e4
        slots = [min(room, int(node.gpus * int(1 / gpus))) for node, room in zip(usable, slots, strict=True)]
    runs_on_a_node = math.ceil(runs / len(usable))
    fitting = min(node.cores // min(room, runs_on_a_node) for node, room in zip(usable, slots, strict=True))
    return Resources(cores or fitting, gpus if gpus and on_gpu else 0, memory_bytes)
