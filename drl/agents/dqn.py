"""Deep Q-learning. With a linear or tabular network it is Q-learning with replay, and with every switch on, Rainbow."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from drl.agents.agent import with_auxiliary, with_checked_reward
from drl.agents.descent import AnyOptimizer, descend
from drl.agents.exploration import EpsilonGreedy
from drl.agents.replay_agent import ReplayAgent
from drl.agents.reward_scaling import ReturnRange, RewardScaling
from drl.core.records import Array, TimeStep, Transitions
from drl.core.schedules import Schedule, constant
from drl.memory import Replay
from drl.nets import ImplicitHead, QNetwork, TargetNetwork
from drl.nets.encoders.egocentric import Focus
from drl.nets.noise import Noise
from drl.ops.masks import masked
from drl.ops.value_losses import Munchausen, ValueLoss, action_gap, huber_loss, outputs_of


class DQN(ReplayAgent):
    """Deep Q-learning. A subclass may override `update` to change the batch, and `auxiliary_losses` to add a loss.

    Args:
        network: The online `QNetwork`. If it has a `unit`, it learns in that unit, which `observe` measures.
        optimizer: Of the network's parameters, from `drl.nets` or `torch.optim`.
        batch_size: Transitions in each gradient step.
        loss: A function of predictions and targets, each in shape [batch]. Only a scalar head uses it.
        double: The online network chooses the next action, and the target network values it.
        munchausen: Adds the policy's log-probability to the reward.
        advantage_weight: Lowers each target by this share of its action's gap to the best action, which widens the
            gaps (Bellemare et al., 2016).
        inverse_weight: The weight of an egocentric encoder's loss for guessing the previous action.
        target_mix: The share of the way that the target network moves at each sync.
        target_sync_updates: Gradient steps between the syncs that `after_update` makes.
        act_with_target: The target network chooses the actions, and is the saved policy.
        exploration: An `EpsilonGreedy`. By default there is no exploration.
        learning_rate: A function of the environment steps. With None, the optimiser keeps its own rate.
        max_gradient_norm: Larger gradients are scaled down to this norm.
        return_range: Moves a categorical head's atoms to cover the returns.

    Attributes:
        target: The `TargetNetwork`.
    """

    network: QNetwork

    def __init__(
        self,
        network: QNetwork,
        optimizer: AnyOptimizer,
        *,
        batch_size: int = 32,
        loss: ValueLoss = huber_loss,
        double: bool = False,
        munchausen: Munchausen | None = None,
        advantage_weight: float = 0.0,
        inverse_weight: float = 1.0,
        target_mix: float = 1.0,
        target_sync_updates: int = 1,
        act_with_target: bool = False,
        exploration: EpsilonGreedy | None = None,
        learning_rate: Schedule | None = None,
        max_gradient_norm: float = math.inf,
        return_range: ReturnRange | None = None,
    ) -> None:
        super().__init__(network, optimizer, learning_rate, ("q", "loss", "gradient_norm"))
        self.batch_size = batch_size
        self.target, self.syncs = TargetNetwork(network, target_mix), 0
        self.exploration = exploration or EpsilonGreedy(constant(0.0))
        self.scaling = None if network.unit is None else RewardScaling([network, self.target.network], return_range)
        self._head, self._loss = network.returns, loss
        self._even_weights = torch.full((batch_size,), 1 / batch_size, dtype=torch.float32, device=self.device)
        self._double, self._munchausen = double, munchausen
        self._noise, self._target_noise = Noise(network), Noise(self.target.network)
        self._target_sync_updates, self._act_with_target = target_sync_updates, act_with_target
        self._acting = (self.target.modes, self._target_noise) if act_with_target else (self._modes, self._noise)
        self._advantage_weight, self._inverse_weight = advantage_weight, inverse_weight
        self._focus = next((layer for layer in network.modules() if isinstance(layer, Focus)), None)
        self._max_gradient_norm = max_gradient_norm

    @property
    def actor(self) -> QNetwork:
        return self.target.network if self._act_with_target else self.network

    def draw_for_acting(self, count: int, rng: np.random.Generator) -> list[Array]:
        return [self._noise.draw(1, rng)] if self._noise.size else []

    @torch.no_grad()
    def act(self, observations: Tensor, mask: Tensor, noise: Tensor | None = None) -> Tensor:
        """Returns the best legal action for each observation, in shape [batch].

        Args:
            observations, mask: As in `ReplayAgent.act`.
            noise: For noisy layers, from `draw_for_acting`. Without it they use their mean weights.
        """
        modes, noisy_layers = self._acting
        with modes.acting(), noisy_layers.applied(noise):
            return masked(self._head.values(self.actor.outputs(observations)), mask).argmax(1)

    def explore(self, envs: slice, chosen: Array, step: TimeStep, steps: int, rng: np.random.Generator) -> Array:
        return self.exploration.choose(envs, chosen, step, steps, rng)

    def observe(self, envs: slice, rewards: Array, terminal: Array, first: Array, updates: int) -> None:
        if self.scaling:
            self.scaling.observe(envs, rewards, terminal, first, trained=updates > 0)

    def draw_for_update(self, replay: Replay, starts: Array, rng: np.random.Generator) -> dict[str, Array]:
        drawn = {}
        if self._noise.size:  # for each gradient step, then for choosing and for valuing the next actions
            drawn["noise"] = self._noise.draw(len(starts) // self.batch_size + 2, rng)
        if isinstance(self._head, ImplicitHead):  # for the network, then for its target
            drawn["fractions"] = self._head.draw_fractions((2, len(starts)), rng)
        if self._focus:
            drawn["previous_actions"] = replay.previous_actions(starts)
        return drawn

    def longest_burst(self, updates: int) -> int:
        """The steps of a burst share one pass of the target network, so no burst reaches across a sync."""
        return self._target_sync_updates - updates % self._target_sync_updates

    def after_update(self, updates: int) -> None:
        if updates % self._target_sync_updates == 0:
            self.target.sync()
            self.syncs += 1

    def update(
        self,
        batch: Transitions[Tensor],
        weights: Tensor | None = None,
        noise: Tensor | None = None,
        fractions: Tensor | None = None,
        previous_actions: Tensor | None = None,
    ) -> Tensor | None:
        """Takes one gradient step for every `batch_size` transitions. They share one pass of the target network.

        Args:
            batch, weights: As in `ReplayAgent.update`.
            noise, fractions, previous_actions: What `draw_for_update` gives for noisy layers, an implicit head and an
                egocentric encoder. An override takes them as keywords, and passes them on.
        """
        batch = with_checked_reward(batch)
        if self.network.observations is not None:
            self.network.observations.observe(batch.observation)
        with self._modes.acting(), self.target.modes.acting():
            targets = self._targets(batch, noise, None if fractions is None else fractions[1])
        with self._modes.learning():
            return self._descend(batch, targets, weights, noise, fractions, previous_actions)

    def auxiliary_losses(self, batch: Transitions[Tensor]) -> Tensor | None:
        """Override it to add to the TD losses of one gradient step's `batch`: in shape [batch], or one number."""
        return None

    def _descend(
        self,
        batch: Transitions[Tensor],
        targets: Tensor,
        weights: Tensor | None,
        noise: Tensor | None,
        fractions: Tensor | None,
        previous_actions: Tensor | None,
    ) -> Tensor | None:
        errors = []
        for number, start in enumerate(range(0, len(targets), self.batch_size)):
            rows = slice(start, start + self.batch_size)
            shares = self._even_weights if weights is None else self._even_weights * weights[rows]
            objective = partial(
                self._objective,
                Transitions(*(column[rows] for column in batch)),
                targets[rows],
                shares,
                partial(self._noise.applied, noise, number),
                None if fractions is None else fractions[0, rows],
                None if previous_actions is None else previous_actions[rows],
            )
            measured = rows.stop >= len(targets)  # the last step alone is enough for a chart
            outputs, target, losses, *norm = descend(self.optimizer, objective, self._max_gradient_norm, measured)
            if weights is not None:
                errors.append(self._head.errors(outputs, target, losses))
            if measured:
                self._metrics.add(torch.stack([self._head.values(outputs).mean(), losses.mean(), *norm]))
        return torch.cat(errors) if errors else None

    def _objective(
        self,
        batch: Transitions[Tensor],
        target: Tensor,
        shares: Tensor,
        with_noise: Callable[[], AbstractContextManager[None]],
        fractions: Tensor | None,
        previous_actions: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """Of one gradient step: the losses and their shares, then the outputs, targets and TD losses to measure."""
        with with_noise():
            every_output = self.network.outputs(batch.observation, fractions)
            guess_losses = self._guess_losses(previous_actions)
            auxiliary_losses = self.auxiliary_losses(batch)
        outputs = outputs_of(every_output, batch.action)
        if self._advantage_weight:  # the online network's gaps are at hand, and the target's would cost a pass
            gap = action_gap(masked(self._head.values(every_output.detach()), batch.mask), batch.action)
            target = target - self._advantage_weight * gap.unsqueeze(1)
        losses = self._head.losses(outputs, target, fractions, self._loss)
        total = with_auxiliary(with_auxiliary(losses, guess_losses), auxiliary_losses)
        return total, shares, outputs.detach(), target, losses.detach()

    def _guess_losses(self, previous_actions: Tensor | None) -> Tensor | None:
        if self._focus is None:
            return None
        assert previous_actions is not None, "an egocentric encoder learns from previous_actions"
        return self._inverse_weight * self._focus.take_losses(previous_actions)

    @torch.no_grad()
    def _targets(self, batch: Transitions[Tensor], noise: Tensor | None, fractions: Tensor | None) -> Tensor:
        head, target, munchausen = self._head, self.target.network, self._munchausen
        reward = batch.reward if target.unit is None else batch.reward / target.unit
        with self._noise.applied(noise, -2), self._target_noise.applied(noise, -1):
            next_outputs = target.outputs(batch.next_observation, fractions)
            # In double Q-learning the online network chooses the next action, and the target only values it.
            choosing_q = head.values(self.network.outputs(batch.next_observation) if self._double else next_outputs)
            choosing_q, next_outputs = masked(choosing_q, batch.next_mask), head.mixable(next_outputs)
            if munchausen is None:
                return head.target(reward, batch.discount, outputs_of(next_outputs, choosing_q.argmax(1)))
            bonus = munchausen.bonus(masked(head.values(target.outputs(batch.observation)), batch.mask), batch.action)
            next_outputs, entropy_bonus = munchausen.soft_expectation(next_outputs, choosing_q)
            return head.target(reward + bonus + batch.discount * entropy_bonus, batch.discount, next_outputs)

    def take_metrics(self, steps: int) -> dict[str, float]:
        return super().take_metrics(steps) | {"epsilon": self.exploration.epsilon(steps)}
