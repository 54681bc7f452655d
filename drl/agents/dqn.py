"""Deep Q-learning. With a linear or tabular network it is Q-learning with replay, and with every switch on, Rainbow."""

import math

import numpy as np
import torch
from torch import Tensor

from drl.agents.metrics import Metrics
from drl.agents.reward_scaling import ReturnRange, RewardScaling
from drl.core.records import Array, State, Transitions
from drl.nets import ImplicitHead, Optimizer, QNetwork, TargetNetwork
from drl.nets.attributes import attribute_state, load_attribute_state
from drl.nets.egocentric import Focus
from drl.nets.modes import Modes
from drl.nets.moments import reward_scale
from drl.nets.noise import Noise
from drl.nets.optimizers import clip_gradients
from drl.ops.masks import masked
from drl.ops.value_losses import Munchausen, ValueLoss, action_gap, huber_loss, outputs_of


class DQN:
    """`act` and `update` touch only tensors, so the caller may capture them as graphs.

    The random numbers that they need come as arguments, from `draw_for_acting` and `draw_for_update`.
    The network is in training mode for gradient steps only.

    A network that has a `unit` learns in that unit. Show `scaling.observe` each step's rewards, to set it.

    `advantage_weight` lowers each target by that share of its action's gap to the best, which widens the gaps
    (Bellemare et al., 2016). With `act_with_target` the target network chooses the actions, and is the `actor`.
    An egocentric encoder's guesses of the previous action add to the loss, times `inverse_weight` and the mean error.
    """

    def __init__(
        self,
        network: QNetwork,
        optimizer: Optimizer,
        *,
        batch_size: int = 32,
        loss: ValueLoss = huber_loss,
        double: bool = False,
        munchausen: Munchausen | None = None,
        advantage_weight: float = 0.0,
        inverse_weight: float = 1.2,
        target_mix: float = 1.0,
        act_with_target: bool = False,
        max_gradient_norm: float = math.inf,
        return_range: ReturnRange | None = None,
    ) -> None:
        self.network = network
        self.target = TargetNetwork(network, target_mix)
        self.optimizer = optimizer
        self.scaling = None if network.unit is None else RewardScaling([network, self.target.network], return_range)
        self._modes = Modes(network)
        self.batch_size = batch_size
        self.device = optimizer.parameters[0].device
        self._head, self._loss = network.returns, loss
        self._even_weights = torch.full((batch_size,), 1 / batch_size, dtype=torch.float32, device=self.device)
        self._double, self._munchausen = double, munchausen
        self._noise, self._target_noise = Noise(network), Noise(self.target.network)
        self.is_noisy = self._noise.size > 0
        self.actor = self.target.network if act_with_target else network
        self._acting = (self.target.modes, self._target_noise) if act_with_target else (self._modes, self._noise)
        self._advantage_weight, self._inverse_weight = advantage_weight, inverse_weight
        self.focus = next((layer for layer in network.modules() if isinstance(layer, Focus)), None)
        self._max_gradient_norm = max_gradient_norm
        self._metrics = Metrics(("q", "loss", "gradient_norm"), self.device)

    def draw_for_acting(self, rng: np.random.Generator) -> list[Array]:
        return [self._noise.draw(1, rng)] if self.is_noisy else []

    def draw_for_update(self, samples: int, rng: np.random.Generator) -> dict[str, Array]:
        drawn = {}
        if self.is_noisy:  # for each gradient step, then for choosing and for valuing the next actions
            drawn["noise"] = self._noise.draw(samples // self.batch_size + 2, rng)
        if isinstance(self._head, ImplicitHead):  # for the network, then for its target
            drawn["fractions"] = self._head.draw_fractions((2, samples), rng)
        return drawn

    @torch.no_grad()
    def act(self, observations: Tensor, mask: Tensor, noise: Tensor | None = None) -> Tensor:
        """The best legal action for each observation."""
        modes, noisy_layers = self._acting
        with modes.acting(), noisy_layers.applied(noise):
            return masked(self._head.values(self.actor.outputs(observations)), mask).argmax(1)

    def update(
        self,
        batch: Transitions[Tensor],
        weights: Tensor | None = None,
        noise: Tensor | None = None,
        fractions: Tensor | None = None,
        previous_actions: Tensor | None = None,
    ) -> Tensor | None:
        """One gradient step for every `batch_size` transitions. They share one pass of the target network.

        Given a prioritised replay's `weights`, it returns the errors that become the new priorities.
        An agent with a `focus` needs the `previous_actions`, which led to the observations.
        """
        with self._modes.acting(), self.target.modes.acting():
            targets = self._targets(batch, noise, None if fractions is None else fractions[1])
        with self._modes.learning():
            return self._descend(batch, targets, weights, noise, fractions, previous_actions)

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
            at = None if fractions is None else fractions[0, rows]
            with self._noise.applied(noise, number):
                every_output = self.network.outputs(batch.observation[rows], at)
            action, target = batch.action[rows], targets[rows]
            outputs = outputs_of(every_output, action)
            if self._advantage_weight:  # the online network's gaps are at hand, and the target's would cost a pass
                gap = action_gap(masked(self._head.values(every_output.detach()), batch.mask[rows]), action)
                target = target - self._advantage_weight * gap.unsqueeze(1)
            total = losses = self._head.losses(outputs, target, at, self._loss)
            if self.focus:
                assert previous_actions is not None, "an egocentric encoder learns from previous_actions"
                # At a fixed weight, guessing would crowd out the values in games whose errors are small.
                mean_error = self._head.errors(outputs.detach(), target, losses.detach()).mean()
                total = losses + self._inverse_weight * mean_error * self.focus.take_losses(previous_actions[rows])
            shares = self._even_weights if weights is None else self._even_weights * weights[rows]
            gradients = self.optimizer.gradients(total, shares)
            outputs, losses = outputs.detach(), losses.detach()
            if weights is not None:
                errors.append(self._head.errors(outputs, target, losses))
            measured = rows.stop >= len(targets)  # the last step alone is enough for a chart
            if measured or self._max_gradient_norm < math.inf:
                norm = clip_gradients(gradients, self._max_gradient_norm)
            if measured:
                self._metrics.add(torch.stack([self._head.values(outputs).mean(), losses.mean(), norm]))
            self.optimizer.step(gradients)
        return torch.cat(errors) if errors else None

    @torch.no_grad()
    def _targets(self, batch: Transitions[Tensor], noise: Tensor | None, fractions: Tensor | None) -> Tensor:
        head, target, munchausen = self._head, self.target.network, self._munchausen
        reward = batch.reward if target.unit is None else batch.reward / target.unit
        with self._noise.applied(noise, -2), self._target_noise.applied(noise, -1):
            following = target.outputs(batch.next_observation, fractions)
            # In double Q-learning the online network chooses the next action, and the target only values it.
            choosing_q = head.values(self.network.outputs(batch.next_observation) if self._double else following)
            choosing_q, following = masked(choosing_q, batch.next_mask), head.mixable(following)
            if munchausen is None:
                return head.target(reward, batch.discount, outputs_of(following, choosing_q.argmax(1)))
            bonus = munchausen.bonus(masked(head.values(target.outputs(batch.observation)), batch.mask), batch.action)
            following, entropy_bonus = munchausen.soft_expectation(following, choosing_q)
            return head.target(reward + bonus + batch.discount * entropy_bonus, batch.discount, following)

    def take_metrics(self) -> dict[str, float]:
        metrics = self._metrics.take()
        return metrics and metrics | {"q": metrics["q"] * reward_scale(self.network)}

    def state_dict(self) -> State:
        return {
            "network": self.network.state_dict(),
            "target": self.target.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "attributes": attribute_state(self.network),
            "target_attributes": attribute_state(self.target.network),
            **({"scaling": self.scaling.state_dict()} if self.scaling else {}),
        }

    def load_state_dict(self, state: State) -> None:
        self.network.load_state_dict(state["network"])
        self.target.load_state_dict(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scaling:
            self.scaling.load_state_dict(state["scaling"])
        load_attribute_state(self.network, state.get("attributes", {}))
        load_attribute_state(self.target.network, state.get("target_attributes", {}))
