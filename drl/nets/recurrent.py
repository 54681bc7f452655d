"""The layer that gives a network a memory of its episode."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from drl.nets.layers import Dense
from drl.ops.recurrence import GRU, LSTM, Recurrence, unroll

_KINDS: dict[str, Recurrence] = {"gru": GRU, "lstm": LSTM}


class Recurrent(nn.Module):
    """A `"gru"` or an `"lstm"` of `size` units, between an encoder of `inputs` features and a head.

    `Memory.through` runs it. Its state is `state_size` numbers, which are zeros at the start of an episode.
    The inputs' initial weights are PyTorch's times `input_gain`. The gate that keeps the state starts with biases that
    span `keep_biases`, and a unit with the bias b remembers for about 1 + exp(b) steps.
    """

    forgetting_gates: Tensor

    def __init__(
        self, kind: str, inputs: int, size: int, input_gain: float = 1.0, keep_biases: tuple[float, float] = (-2, 4)
    ) -> None:
        super().__init__()
        self.kind, self.features = _KINDS[kind], size
        self.state_size = size * self.kind.state_parts
        forgetting = torch.cat([torch.full((size,), gate) for gate in self.kind.forgetting_gates])
        self.register_buffer("forgetting_gates", forgetting, persistent=False)
        self.inputs = Dense(inputs, len(forgetting))
        self.weight = nn.Parameter(torch.empty(size, len(forgetting)))
        if not self.weight.is_meta:  # meta tensors have no data
            for gate in self.weight.detach().split(size, 1):
                gate.copy_(nn.init.orthogonal_(torch.empty(size, size)))
        self.inputs.weight.detach().mul_(input_gain)
        self.inputs.bias.detach()[size : 2 * size] = torch.linspace(*keep_biases, size)


@dataclass
class Memory:
    """What a recurrent network remembers, as it is called on a batch of rows.

    Without a `grid`, each row is the next step of an episode of its own, and the call replaces `state` with the next.
    With one, the rows are steps of a few sequences, and `state` is what each sequence starts with.

    Attributes:
        state: In shape [row or sequence, state_size]. None stands for zeros.
        grid: The row at each [time, sequence]. The number after the last row's stands for the end of an episode.
        places: Where each row is in the flattened grid.
    """

    state: Tensor | None = None
    grid: Tensor | None = None
    places: Tensor | None = None

    def through(self, layers: Sequence[Recurrent], features: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each layer's outputs for its own features. The layers are alike, and their states lie side by side."""
        gates = [layer.inputs(rows) for layer, rows in zip(layers, features, strict=True)]
        kind, size = layers[0].kind, layers[0].state_size
        state = gates[0].new_zeros(gates[0].shape[0], len(layers) * size) if self.state is None else self.state
        if self.grid is None or self.places is None:
            weights = [layer.weight for layer in layers]
            outputs, states = zip(*map(kind.step, gates, weights, state.split(size, 1)), strict=True)
            self.state = torch.cat(states, 1)
            return outputs

        cells = self.grid.flatten()
        in_order = [torch.cat([rows, layers[0].forgetting_gates[None]]).index_select(0, cells) for rows in gates]
        sequences = unroll(
            kind,
            torch.stack([rows.unflatten(0, self.grid.shape) for rows in in_order], 1),
            torch.stack([layer.weight for layer in layers]),
            torch.stack(state.split(size, 1)),
        )
        return [outputs.flatten(0, 1).index_select(0, self.places) for outputs in sequences.unbind(1)]
