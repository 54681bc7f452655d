"""What policies, evaluation, video and export need from a network, whichever algorithm trained it."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from drl.core.errors import UserError
from drl.core.records import Array


class PolicyNetwork(nn.Module):
    """The base of every policy's network: a PyTorch module whose outputs have names.

    - `action`: the best legal action's number from 0, in shape [batch], or [batch, part] if each part of an action is
      chosen on its own. Continuous actions are in shape [batch, dimension], with -1 and 1 for the bounds.
    - `value`: the expected return in the environment's units, in shape [batch].
    - `q_values`: the same for each action, in shape [batch, action].
    - `probabilities`: of each action, in shape [batch, action].
    - `state`: what a recurrent network remembers after these observations, in shape [batch, state_size]. Its `predict`
      takes that as the keyword `state` at the next step, and nothing or zeros at an episode's first.

    Attributes:
        output_names: The outputs that this network gives.
        state_size: The width of `state`, or 0 if the network is not recurrent.
    """

    output_names: tuple[str, ...]
    state_size = 0

    def predict(self, observations: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        """Returns a dict of the outputs in `output_names`.

        Args:
            observations: In shape [batch, *spaces.shape], as `Policy.encode_batch` gives them.
            mask: Booleans for the legal actions, in shape [batch, action].
        """
        raise NotImplementedError

    def best_actions(self, observations: Tensor, mask: Tensor | None = None) -> Tensor:
        """The `action` output alone. A subclass may skip the work of the others."""
        return self.predict(observations, mask)["action"]

    def sample_actions(self, observations: Tensor, mask: Tensor | None, rngs: Sequence[np.random.Generator]) -> Array:
        """Actions drawn from the policy's distribution, each with its own generator."""
        raise UserError("Only policy gradients and sac can sample their actions.")
