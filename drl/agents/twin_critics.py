"""SAC and TD3: two critics learn from the replay, and an actor for continuous actions climbs their values."""

import math
from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drl.agents.agent import with_auxiliary, with_checked_reward
from drl.agents.descent import AnyOptimizer, descend, set_learning_rate, tie_to_schedule
from drl.agents.replay_agent import ReplayAgent
from drl.agents.reward_scaling import RewardScaling
from drl.core.records import Array, TimeStep, Transitions
from drl.core.schedules import Schedule
from drl.memory import Replay
from drl.nets import TargetNetwork, TwinCriticNetwork
from drl.ops.squashing import squashed_gaussian
from drl.ops.value_losses import squared_loss


class TwinCriticAgent(ReplayAgent):
    """What SAC and TD3 share. A subclass may override `update` to change the batch, and `auxiliary_losses`.

    Args:
        network: A `TwinCriticNetwork`, with the actor and its critics.
        optimizer: The critics', of the parameters that are not among `network.actor_parameters()`.
        actor_optimizer: The actor's, of those that are.
        batch_size: Transitions in each gradient step.
        actor_every_updates: The actor takes one gradient step for so many of the critics'.
        target_mix: The share of the way that the target network moves after each of the actor's steps.
        random_steps: For so many environment steps at first, actions are uniformly random.
        normalise_rewards: Keeps the network's `unit` near a typical reward.
        learning_rate: Of both optimisers, as a function of the environment steps.
        max_gradient_norm: Larger gradients are scaled down to this norm.
    """

    network: TwinCriticNetwork
    tape_bytes = 48 * 2**20  # an update has hundreds of small operators, so a larger tape than usual still pays

    def __init__(
        self,
        network: TwinCriticNetwork,
        optimizer: AnyOptimizer,
        actor_optimizer: AnyOptimizer,
        *,
        batch_size: int = 256,
        actor_every_updates: int = 1,
        target_mix: float = 0.005,
        random_steps: int = 0,
        normalise_rewards: bool = False,
        learning_rate: Schedule | None = None,
        max_gradient_norm: float = math.inf,
    ) -> None:
        super().__init__(network, optimizer, learning_rate, ("q", "loss", "policy_loss", "gradient_norm"))
        self.actor_optimizer, self.batch_size, self.updates = actor_optimizer, batch_size, 0
        if learning_rate is not None:
            tie_to_schedule(actor_optimizer, learning_rate(0))
        self.target = TargetNetwork(network, target_mix)
        self.scaling = RewardScaling([network, self.target.network]) if normalise_rewards else None
        self._actor_every_updates, self._random_steps = actor_every_updates, random_steps
        self._max_gradient_norm = max_gradient_norm
        self._even_weights = torch.full((batch_size,), 1 / batch_size, dtype=torch.float32, device=self.device)

    @abstractmethod
    def explore_with(self, inputs: Tensor, noise: Tensor) -> Tensor:
        """The actions to try. `inputs` are standardised observations, and `noise` is standard normal."""

    @abstractmethod
    def next_values(self, inputs: Tensor, noise: Tensor) -> Tensor:
        """What the targets bootstrap from, in the network's `unit`, in shape [batch]."""

    @abstractmethod
    def actor_losses(self, inputs: Tensor, features: Tensor, noise: Tensor) -> Tensor:
        """In shape [batch]. `features` are the critics' for the same observations."""

    def auxiliary_losses(self, batch: Transitions[Tensor]) -> Tensor | None:
        """Override it to add to the critics' losses for a `batch`: in shape [batch], or one number.

        These losses train `network.critic_encoder`, and not the actor's `network.encoder`.
        """
        return None

    def draw_for_acting(self, count: int, rng: np.random.Generator) -> list[Array]:
        return [self._draw_noise(count, rng)]

    @torch.no_grad()
    def act(self, observations: Tensor, mask: Tensor, noise: Tensor | None = None) -> Tensor:
        """Without `noise`, the best actions. So few rows gain nothing from bfloat16, so this runs in float32."""
        inputs = self.network.standardise(observations)
        return self.network.choose(inputs) if noise is None else self.explore_with(inputs, noise)

    def explore(self, envs: slice, chosen: Array, step: TimeStep, steps: int, rng: np.random.Generator) -> Array:
        return rng.uniform(-1, 1, chosen.shape).astype(np.float32) if steps < self._random_steps else chosen

    def observe(self, envs: slice, rewards: Array, terminal: Array, first: Array, updates: int) -> None:
        if self.scaling:
            self.scaling.observe(envs, rewards, terminal, first, trained=updates > 0)

    def draw_for_update(self, replay: Replay, starts: Array, rng: np.random.Generator) -> dict[str, Array]:
        """A captured function cannot count its calls, so one more argument marks the actor's turn."""
        is_actors_turn = self.updates % self._actor_every_updates == 0
        return {name: self._draw_noise(len(starts), rng) for name in ["noise", *["actor_noise"] * is_actors_turn]}

    def _draw_noise(self, count: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((count, self.network.actor.out_features), np.float32)

    def before_update(self, steps: int) -> None:
        super().before_update(steps)
        if self.learning_rate is not None:
            set_learning_rate(self.actor_optimizer, self.learning_rate(steps))

    def after_update(self, updates: int) -> None:
        self.updates = updates

    def update(
        self,
        batch: Transitions[Tensor],
        weights: Tensor | None = None,
        noise: Tensor | None = None,
        actor_noise: Tensor | None = None,
    ) -> Tensor | None:
        """Takes one gradient step for the critics. Given `actor_noise`, the actor takes one too, and the target moves.

        Args:
            batch, weights: As in `ReplayAgent.update`.
            noise, actor_noise: Standard normal noise from `draw_for_update`, in shape [batch, dimension], for the next
                actions and for the actor's loss. An override takes them as keywords, and passes them on.
        """
        assert noise is not None, "pass on the keywords that draw_for_update gave"
        network, batch, is_actors_turn = self.network, with_checked_reward(batch), actor_noise is not None
        with torch.no_grad(), self._modes.acting(), self.target.modes.acting():
            if is_actors_turn and network.observations is not None:
                network.observations.observe(batch.observation)
            inputs = network.standardise(batch.observation)
            next_values = self.next_values(network.standardise(batch.next_observation), noise)
            targets = torch.addcmul(batch.reward / network.unit, batch.discount, next_values)
        shares = self._even_weights if weights is None else self._even_weights * weights
        with self._modes.learning():
            critics = partial(self._critics_objective, batch, inputs, targets, shares)
            features, q, losses, *norm = descend(self.optimizer, critics, self._max_gradient_norm, is_actors_turn)
            if actor_noise is not None:
                actor = partial(self._actors_objective, inputs, features, actor_noise, shares)
                (actor_losses,) = descend(self.actor_optimizer, actor, self._max_gradient_norm, measure=False)
                self._metrics.add(torch.cat([torch.stack([q[0], losses, actor_losses]).mean(1), norm[0][None]]))
                self.target.sync()
        return None if weights is None else (q - targets).abs().mean(0)

    def _critics_objective(
        self, batch: Transitions[Tensor], inputs: Tensor, targets: Tensor, shares: Tensor
    ) -> tuple[Tensor, ...]:
        features = self.network.critic_features(inputs)
        q = self.network.q_values(features, batch.action)
        losses = squared_loss(q, targets.expand_as(q)).mean(0)
        total = with_auxiliary(losses, self.auxiliary_losses(batch))
        return total, shares, features.detach(), q.detach(), losses.detach()

    def _actors_objective(self, inputs: Tensor, features: Tensor, noise: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
        losses = self.actor_losses(inputs, features, noise)
        return losses, shares, losses.detach()

    def _target_values(self, inputs: Tensor, actions: Tensor) -> Tensor:
        """The lower of the two, since an actor seeks out the actions that a critic overrates."""
        target = self.target.network
        return target.q_values(target.critic_features(inputs), actions).amin(0)


class SAC(TwinCriticAgent):
    """Soft actor-critic (Haarnoja et al., 2018): the policy's entropy counts as a reward.

    Args:
        entropy_per_dimension: The target entropy of each action dimension, in nats, for actions from -1 to 1. A tuned
            temperature steers the entropy towards it.
        arguments, options: Those of `TwinCriticAgent`.
    """

    def __init__(self, *arguments: Any, entropy_per_dimension: float = -1.0, **options: Any) -> None:
        super().__init__(*arguments, **options)
        assert self.network.log_temperature is not None, "SAC's network needs a temperature"
        self._log_temperature = self.network.log_temperature
        self._target_entropy = entropy_per_dimension * self.network.actor.out_features

    def explore_with(self, inputs: Tensor, noise: Tensor) -> Tensor:
        return self.network.draw(inputs, noise)

    def next_values(self, inputs: Tensor, noise: Tensor) -> Tensor:
        actions, log_prob = squashed_gaussian(*self.network.gaussian(inputs), noise)
        return self._target_values(inputs, actions) - self._log_temperature.exp() * log_prob

    def actor_losses(self, inputs: Tensor, features: Tensor, noise: Tensor) -> Tensor:
        actions, log_prob = squashed_gaussian(*self.network.gaussian(inputs), noise)
        self.log("entropy", entropy := -log_prob.detach())
        losses = self._log_temperature.detach().exp() * log_prob - torch.minimum(
            *self.network.q_values(features, actions)
        )
        # This term is 0, and its gradient lowers the temperature while the entropy is above its target.
        return losses.addcmul(self._log_temperature - self._log_temperature.detach(), entropy - self._target_entropy)

    def take_metrics(self, steps: int) -> dict[str, float]:
        return super().take_metrics(steps) | {"temperature": (self._log_temperature.exp() * self.network.unit).item()}


class TD3(TwinCriticAgent):
    """Twin delayed DDPG (Fujimoto et al., 2018): a deterministic policy, with noise added to its actions.

    Args:
        explore_std: The standard deviation of the noise when acting. An action's bounds count as -1 and 1.
        target_std: The same for the next actions in targets, which smooths the values.
        target_clip: The largest size of the targets' noise.
        arguments, options: Those of `TwinCriticAgent`.
    """

    def __init__(
        self,
        *arguments: Any,
        explore_std: float = 0.1,
        target_std: float = 0.2,
        target_clip: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._explore_std, self._target_std, self._target_clip = explore_std, target_std, target_clip

    def explore_with(self, inputs: Tensor, noise: Tensor) -> Tensor:
        return self.network.choose(inputs).add(noise, alpha=self._explore_std).clamp(-1, 1)

    def next_values(self, inputs: Tensor, noise: Tensor) -> Tensor:
        smoothing = (self._target_std * noise).clamp(-self._target_clip, self._target_clip)
        return self._target_values(inputs, (self.target.network.choose(inputs) + smoothing).clamp(-1, 1))

    def actor_losses(self, inputs: Tensor, features: Tensor, noise: Tensor) -> Tensor:
        return -self.network.q_values(features, self.network.choose(inputs), critics=1).squeeze(0)
