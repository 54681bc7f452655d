"""A policy as one module, from the environment's own observations to its own actions, for exporters to trace."""

import torch
from torch import Tensor, nn

from drl.envs.actions import ContinuousActions
from drl.policies.batches import MASK_PART, encode_parts, observation_parts
from drl.policies.policy import Policy


class Deployed(nn.Module):
    """Takes a batch of each part of the observation, and a mask if actions are discrete."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.network, self._spaces, self._config = policy.network, policy.spaces, policy.config
        self.followed = Deployed(policy.followed) if policy.followed and not policy.is_random else None
        self.parts = dict(observation_parts(policy.spaces.observation))

    def forward(self, parts: list[Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        if mask is not None and self._spaces.observes_mask:
            mask = mask & (parts[list(self.parts).index(MASK_PART)] != 0)
        # Our own convolutions would move bytes as words, which ONNX cannot say. A user's network gets what it knows.
        outputs = self.network.predict(encode_parts(self._spaces, parts, ":" in self._config.network), mask)
        if self.followed:
            return {"action": self.followed(parts, mask)["action"], **outputs}
        return outputs | {"action": self._for_env(outputs["action"])} if "action" in outputs else outputs

    def _for_env(self, chosen: Tensor) -> Tensor:
        if not isinstance(actions := self._spaces.actions, ContinuousActions):
            return chosen + actions.first
        centre, radius, low, high = map(torch.tensor, (actions.centre, actions.radius, actions.low, actions.high))
        return torch.minimum(torch.maximum(centre + radius * chosen, low), high).reshape(-1, *actions.space.shape)
