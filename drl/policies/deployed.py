"""A policy as one module, from the environment's own observations to its own actions, for exporters to trace."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drl.envs.names import atari_game
from drl.envs.observations.parts import Numbers
from drl.policies.batches import mask_parts
from drl.policies.policy import Policy


class Deployed(nn.Module):
    """Takes a batch of each part of the observation, a state if it is recurrent, and a mask if actions are discrete."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.network, self._spaces, self._config = policy.network, policy.spaces, policy.config
        self.followed = Deployed(policy.followed) if policy.followed and not policy.is_random else None
        self.parts = {part.name: part.space for part in policy.spaces.parts}
        is_bare_game = policy.config.protocol != "none" and atari_game(policy.config.env)  # a wrapper may add masks
        takes_mask = policy.spaces.actions.takes_masks and not (policy.is_random or is_bare_game)
        self.mask_size = policy.spaces.actions.mask_size if takes_mask else 0

    def forward(self, parts: list[Tensor], state: Tensor | None, mask: Tensor | None) -> dict[str, Tensor]:
        legal = mask if mask is None else self._legal(parts, mask)
        recurrent: dict[str, Any] = {} if state is None else {"state": state}
        outputs = self.network.predict(self._encode(parts), legal, **recurrent)
        if self.followed:
            return {"action": self.followed(parts, None, mask)["action"], **outputs}
        if "action" in outputs:
            return outputs | {"action": self._spaces.actions.for_export(outputs["action"])}
        return outputs

    def _legal(self, parts: list[Tensor], mask: Tensor) -> Tensor:
        """What both `mask` and the observation's own mask allow."""
        actions, named = self._spaces.actions, dict(zip(self.parts, parts, strict=True))
        legal = actions.flags(mask.long(), torch.tensor)
        if observed := [self._spaces.newest_mask(named[name]) for name in mask_parts(self._spaces)]:
            rows = [each.reshape(each.shape[0], -1).long() for each in observed]
            return legal & actions.flags(torch.cat(rows, 1), torch.tensor)
        return legal

    def _encode(self, batches: list[Tensor]) -> Tensor:
        """`Spaces.join`, but in floats: packed rows and our convolutions view bytes as words, which ONNX cannot say."""
        spaces = self._spaces
        arranged = []
        for part, batch in zip(spaces.parts, batches, strict=True):
            numbers = batch.float() if isinstance(part, Numbers) else batch.long()
            arranged.append(part.arrange(numbers.reshape(-1, *part.read_shape), torch.tensor))
        if spaces.kind == "discrete":
            return arranged[0]
        if spaces.kind == "image":
            encoded = arranged[0]
        else:
            encoded = torch.cat([array.reshape(array.shape[0], -1).float() for array in arranged], 1)
        is_promised_bytes = ":" in self._config.network and spaces.dtype == np.uint8 and not spaces.packing
        return encoded.byte() if is_promised_bytes else encoded
