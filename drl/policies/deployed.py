"""A policy as one module, from the environment's own observations to its own actions, for exporters to trace."""

from torch import Tensor, nn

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
        if "action" in outputs:
            return outputs | {"action": self._spaces.actions.for_export(outputs["action"])}
        return outputs
