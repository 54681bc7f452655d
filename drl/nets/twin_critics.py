"""The network of SAC and TD3: an actor for continuous actions, and two critics that value its actions."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from drl.core.records import Array
from drl.nets.encoders.basic import MLP, Encoder, encode
from drl.nets.layers import Dense, dense
from drl.nets.moments import RunningMoments
from drl.nets.policy_network import PolicyNetwork

_LOWEST_LOG_STD, _HIGHEST_LOG_STD = -5.0, 2.0


class TwinDense(nn.Module):
    """Two linear layers as one batched product, at the precision of its input: [2, batch, input] to [2, batch, output].

    `weight` is in shape [2, input, output], and starts as that of the two `layers`. One batch uses the first alone.
    """

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))
        self.bias = nn.Parameter(torch.stack([layer.bias.detach()[None] for layer in layers]))

    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = (self.weight[:1], self.bias[:1]) if len(inputs) == 1 else (self.weight, self.bias)
        if weight.shape[2] == 1:  # on a CPU, a batched product with one column takes five times as long
            return (inputs * weight.mT).sum(2, keepdim=True) + bias
        return torch.baddbmm(bias.to(inputs.dtype), inputs, weight.to(inputs.dtype))


class TwinCritics(nn.Module):
    """Two independent MLPs, each from `inputs` numbers to one value. Their layer normalisation has no parameters.

    `initialise` may change the weights of the hidden layers, which it gets as ordinary linear layers.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        layer_norm: bool = False,
        tanh: bool = False,
        initialise: Callable[[nn.Module], None] = lambda layers: None,
    ) -> None:
        super().__init__()
        self.layer_norm, self.tanh = layer_norm, tanh
        pairs = [nn.ModuleList(nn.Linear(*sizes) for _ in range(2)) for sizes in pairwise([inputs, *hidden, 1])]
        initialise(nn.ModuleList(pairs[:-1]))
        *layers, self.last = (TwinDense(list(pair)) for pair in pairs)  # type: ignore[arg-type]
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs: Tensor, critics: int = 2, bfloat16: bool = False) -> Tensor:
        """[batch, input] to [critics, batch]. With `bfloat16`, only the inputs and the values keep full precision."""
        features = inputs.expand(critics, -1, -1)
        for number, layer in enumerate(self.layers):
            features = layer(features.bfloat16() if bfloat16 and number else features)
            if self.layer_norm:
                features = functional.layer_norm(features, features.shape[-1:])
            features = features.tanh_() if self.tanh else features.relu_()
        return self.last(features.to(inputs.dtype)).squeeze(2)


class _Float32Dense(Dense):
    """The same layer, exempt from autocast. bfloat16 would round an observation of 1,001 to 1,000."""

    def __init__(self, layer: Dense) -> None:
        with torch.device("meta"):
            super().__init__(layer.in_features, layer.out_features)
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs)


class TwinCriticNetwork(PolicyNetwork):
    """The action is the tanh of a linear layer on `encoder`. The `value` is the lower critic's, of that action.

    Args:
        encoder: The actor's.
        critic_encoder: The two critics share it. It must give floats.
        critic: Takes the features of `critic_encoder`, followed by the action.
        action_size: The number of dimensions of an action.
        temperature: With one, the policy is a Gaussian before the tanh, and a nat of its entropy is worth so many
            `unit`s of reward.
        tune_temperature: Makes the temperature a parameter.
        observations: Standardises the input of both encoders.
        bfloat16: Applies only while the network's own `training` flag is set: see `Modes`.

    Attributes:
        unit: A typical reward. The critics learn in this unit.
    """

    output_names = ("action", "value")
    unit: Tensor
    log_temperature: Tensor | None

    def __init__(
        self,
        encoder: Encoder,
        critic_encoder: Encoder,
        critic: TwinCritics,
        action_size: int,
        *,
        temperature: float | None = None,
        tune_temperature: bool = True,
        observations: RunningMoments | None = None,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.observations, self.encoder = observations, encoder
        self.actor = Dense(encoder.features, action_size)
        self.deviation = None if temperature is None else Dense(encoder.features, action_size)
        log_temperature = None if temperature is None else torch.tensor(math.log(temperature))
        if log_temperature is not None and tune_temperature:
            self.log_temperature = nn.Parameter(log_temperature)
        else:
            self.register_buffer("log_temperature", log_temperature, persistent=False)
        self.critic_encoder, self.critic = critic_encoder, critic
        self.register_buffer("unit", torch.ones(()))
        self._bfloat16 = bfloat16
        if bfloat16 and isinstance(encoder, MLP) and encoder.layers and not list(encoder.inputs.parameters()):
            encoder.layers[0] = _Float32Dense(encoder.layers[0])  # type: ignore[arg-type]
        for parameter in self.actor.parameters():
            parameter.detach().mul_(0.1)  # the first actions are far from the bounds, where tanh has no gradient

    def actor_parameters(self) -> list[Tensor]:
        """Those that learn from the actor's loss. All the others learn from the critics'."""
        own = ("encoder", "actor", "deviation", "log_temperature")
        return [parameter for name, parameter in self.named_parameters() if name.partition(".")[0] in own]

    def standardise(self, observations: Tensor) -> Tensor:
        """The `inputs` that the other methods take."""
        return observations if self.observations is None else self.observations(observations)

    def choose(self, inputs: Tensor) -> Tensor:
        """The best actions, in shape [batch, dimension], from -1 to 1."""
        return self.actor(encode(self.encoder, self._bfloat16 and self.training, inputs)).tanh()

    def gaussian(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The means and log standard deviations before the tanh, each in shape [batch, dimension]."""
        assert self.deviation is not None, "the policy is deterministic"
        features = encode(self.encoder, self._bfloat16 and self.training, inputs)
        # So narrow a product takes as long for both layers as for one.
        weight, bias = map(torch.cat, zip(self.actor.parameters(), self.deviation.parameters(), strict=True))
        mean, deviation = dense(features, weight, bias).chunk(2, 1)
        return mean, deviation.sigmoid() * (_HIGHEST_LOG_STD - _LOWEST_LOG_STD) + _LOWEST_LOG_STD

    def draw(self, inputs: Tensor, noise: Tensor) -> Tensor:
        """Actions from the policy, for standard normal `noise` in shape [batch, dimension]."""
        mean, log_std = self.gaussian(inputs)
        return torch.addcmul(mean, log_std.exp(), noise).tanh()

    def critic_features(self, inputs: Tensor) -> Tensor:
        return encode(self.critic_encoder, self._bfloat16 and self.training, inputs)

    def q_values(self, features: Tensor, actions: Tensor, critics: int = 2) -> Tensor:
        """In `unit`s, in shape [critics, batch]. `features` come from `critic_features`."""
        return self.critic(torch.cat([features, actions], 1), critics, self._bfloat16 and self.training)

    def predict(self, observations: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        actions = self.choose(inputs := self.standardise(observations))
        return {"action": actions, "value": self.q_values(self.critic_features(inputs), actions).amin(0) * self.unit}

    def best_actions(self, observations: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.choose(self.standardise(observations))

    forward = best_actions

    def sample_actions(self, observations: Tensor, mask: Tensor | None, rngs: Sequence[np.random.Generator]) -> Array:
        if self.deviation is None:
            return super().sample_actions(observations, mask, rngs)
        noise = torch.from_numpy(np.stack([rng.standard_normal(self.actor.out_features, np.float32) for rng in rngs]))
        return self.draw(self.standardise(observations), noise.to(observations.device)).numpy(force=True)

    @torch.no_grad()
    def change_unit(self, unit: float, keep_values: bool) -> None:
        """With `keep_values`, the critics' last layer and a tuned temperature make up for the change."""
        factor = self.unit / unit
        self.unit.fill_(unit)
        if keep_values:
            for parameter in self.critic.last.parameters():
                parameter.mul_(factor)
            if isinstance(self.log_temperature, nn.Parameter):
                self.log_temperature.add_(factor.log())
