"""What every deep agent has: a network, its optimiser and learning rate, metrics, and a state that can be saved."""

from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from drl.agents.descent import AnyOptimizer, learning_rates, parameters_of, set_learning_rate, tie_to_schedule
from drl.agents.metrics import LOGGED, Metrics
from drl.agents.state import attributes_state, load_attributes
from drl.core.errors import UserError
from drl.core.records import Array, State, Transitions
from drl.core.schedules import Schedule
from drl.nets import Optimizer, PolicyNetwork
from drl.nets.modes import Modes
from drl.nets.moments import reward_scale

_IN_REWARD_UNITS = ("q", "value")


class Agent:
    """The base of `ReplayAgent` and `RolloutAgent`.

    A checkpoint holds the agent's attributes: modules, optimisers, schedulers and anything else with a `state_dict`;
    tensors, arrays, numbers, text and random generators; and containers and plain objects that hold those.

    Args:
        network: A `PolicyNetwork`. It rests in evaluation mode, and is in training mode for gradient steps only.
        optimizer: Of the network's parameters, from `drl.nets` or `torch.optim`. With PyTorch's, updates run eagerly.
        learning_rate: A function of the environment steps. With None, the optimiser keeps its own rate.
            Parameter groups keep the ratios of their rates. An `lr_scheduler` on the optimiser takes precedence.
        metrics: The names of the values that a subclass gives to `self._metrics.add`.
    """

    def __init__(
        self,
        network: PolicyNetwork,
        optimizer: AnyOptimizer,
        learning_rate: Schedule | None = None,
        metrics: tuple[str, ...] = (),
    ) -> None:
        self.network, self.optimizer, self.learning_rate = network, optimizer, learning_rate
        self.device = parameters_of(optimizer)[0].device
        if learning_rate is not None:
            tie_to_schedule(optimizer, learning_rate(0))
        self._modes = Modes(network)
        self._metrics = Metrics(metrics, self.device)

    @property
    def actor(self) -> PolicyNetwork:
        """The network that chooses the actions. It is the one that is evaluated, and saved as the policy."""
        return self.network

    def before_update(self, steps: int) -> None:
        """Sets the learning rate for the environment `steps` so far. It is never captured, so schedules go here."""
        if self.learning_rate is not None and not self._has_scheduler():
            set_learning_rate(self.optimizer, self.learning_rate(steps))

    def _has_scheduler(self) -> bool:
        if isinstance(self.optimizer, Optimizer):
            return False
        return any(isinstance(part, LRScheduler) and part.optimizer is self.optimizer for part in vars(self).values())

    def log(self, name: str, values: Tensor | Array | float) -> None:
        """Adds the mean of `values` to the curve `train/NAME` of that `name`. It does not wait for the device."""
        self._metrics.add_mean(name, values)

    def take_metrics(self, steps: int) -> dict[str, float]:
        """Means since the last call, and the schedules' values at this step."""
        scale = reward_scale(self.network)
        means = {  # what `log` was given comes last, and so replaces a built-in curve of the same name
            name.removeprefix(LOGGED): mean * (scale if name in _IN_REWARD_UNITS else 1)
            for name, mean in self._metrics.take().items()
        }
        if not isinstance(self.optimizer, Optimizer) and (rates := learning_rates(self.optimizer)):
            return means | {"learning_rate": rates[0]}  # the first group's, whoever has set it
        return means if self.learning_rate is None else means | {"learning_rate": self.learning_rate(steps)}

    def peek_metrics(self, steps: int) -> dict[str, float]:
        """What `take_metrics` would give now. The means go on accumulating."""
        before = self._metrics.state_dict()
        metrics = self.take_metrics(steps)
        self._metrics.load_state_dict(before)
        return metrics

    def state_dict(self) -> State:
        """Returns the agent's attributes as nested dicts, for a checkpoint."""
        return attributes_state(self._own_attributes(), self)

    def load_state_dict(self, state: State) -> None:
        """Restores a `state` from `state_dict`. Modules, optimisers and other objects must exist already."""
        load_attributes(self, state, self.device)

    def _own_attributes(self) -> dict[str, Any]:
        """Layers are saved with their network. Of a built-in agent's private attributes, only metrics change."""
        layers = {id(layer) for layer in self.network.modules() if layer is not self.network}
        is_built_in = type(self).__module__.startswith("drl.")
        named = ((name, value) for name, value in vars(self).items() if not (is_built_in and name.startswith("_")))
        return {name: value for name, value in named if id(value) not in layers} | {"_metrics": self._metrics}


def with_checked_reward(batch: Transitions[Tensor]) -> Transitions[Tensor]:
    """A subclass's `update` may have added a bonus to the rewards."""
    if batch.reward.shape != batch.discount.shape:
        raise UserError(
            f"batch.reward must keep the shape {tuple(batch.discount.shape)}, not {tuple(batch.reward.shape)}. "
            "A bonus needs one number for each transition."
        )
    if batch.reward.dtype != batch.discount.dtype:  # a bonus from NumPy makes it float64
        batch = batch._replace(reward=batch.reward.to(batch.discount.dtype))
    return batch


def with_auxiliary(losses: Tensor, auxiliary: Tensor | None) -> Tensor:
    """Their sum. Broadcasting would quietly turn losses in shape [batch, 1] into a table."""
    if auxiliary is None:
        return losses
    if not isinstance(auxiliary, Tensor):
        raise UserError(f"auxiliary_losses must return one tensor, or None, and not a {type(auxiliary).__name__}.")
    if auxiliary.shape not in ((), losses.shape):
        raise UserError(
            f"auxiliary_losses must return one loss for each transition, in shape {tuple(losses.shape)}, "
            f"or one number. It returned the shape {tuple(auxiliary.shape)}."
        )
    return losses + auxiliary
