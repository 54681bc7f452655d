"""A Gymnasium space as plain data, for a policy's file."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from drl.core.errors import UserError
from drl.envs.observations.nesting import is_text


def describe(space: gym.Space[Any]) -> dict[str, Any]:
    match space:
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.Box() if not space.low.size:
            raise UserError(f"A Box of shape {space.shape} holds no numbers. Leave it out of the environment's spaces.")
        case spaces.Box():
            bounds = {"low": space.low.min().item(), "high": space.high.max().item()}
            return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
        case spaces.MultiDiscrete():
            ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", "dtype": str(space.dtype), **ranges}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": [int(size) for size in space.shape]}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": [describe(part) for part in space.spaces]}
        case spaces.Dict():
            return {
                "type": "Dict",
                "parts": [[np.asarray(key).item(), describe(part)] for key, part in space.spaces.items()],
            }
    if is_text(space):
        return {"type": "Text"}
    raise UserError(
        f"{type(space).__name__} observations are not supported. Wrap the environment so that it gives "
        "Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict."
    )


def rebuild(described: dict[str, Any]) -> gym.Space[Any]:
    match described["type"]:
        case "Discrete":
            return spaces.Discrete(described["n"], start=described["start"])
        case "Box":
            low, high = (np.full(described["shape"], described[end], described["dtype"]) for end in ("low", "high"))
            return spaces.Box(low, high, dtype=low.dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(described["nvec"], described.get("dtype", "int64"), start=described["start"])
        case "MultiBinary":
            return spaces.MultiBinary(described["shape"])
        case "Tuple":
            return spaces.Tuple(rebuild(part) for part in described["parts"])
        case "Text":
            return spaces.Text(1)
        case _:
            return spaces.Dict([(key, rebuild(part)) for key, part in described["parts"]])
