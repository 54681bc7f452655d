"""The GRU and the LSTM: one step for acting, and whole sequences for learning.

PyTorch's own layers cannot forget in the middle of a sequence, where an episode ends. A loop of its cells can, but
autograd then takes about thirty small calls for each step. Here the gradient through time is written out, so that
all that does not depend on the step before is done for the whole sequence at once. A step then takes 8 calls in a GRU
and 11 in an LSTM, forwards and backwards together. They serve several cells at once, such as an actor's and a critic's.

`gates` are the input's share of each gate, before its activation, in PyTorch's order. `weight` gives the state's share.
In a sequence, tensors are [time, cell, batch, ...], `weight` is [cell, size, gates] and `state` is [cell, batch, ...].
"""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor


class GRU:
    """Its gates are reset, update and candidate. Its state is its output."""

    state_parts = 1
    forgetting_gates = (-math.inf, -math.inf, 0.0)  # these give a state of zeros, whatever it was

    @staticmethod
    def step(gates: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the next state."""
        size, recurrent = state.shape[1], state @ weight
        reset, update = (gates[:, : 2 * size] + recurrent[:, : 2 * size]).sigmoid().chunk(2, 1)
        candidate = gates[:, 2 * size :].addcmul(reset, recurrent[:, 2 * size :]).tanh()
        output = candidate.addcmul(update, state - candidate)
        return output, output

    @staticmethod
    def forward(gates: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        """The outputs, after that of the step before the first. Then what `backward` needs."""
        size, outputs = state.shape[-1], _starting_with(state, len(gates))
        candidates, gates = gates[..., 2 * size :].clone(), gates.clone()
        gates[..., 2 * size :].zero_()  # it takes the state's share of the candidate, which `reset` scales
        output = state
        for all_gates, both, reset, update, recurrent, candidate, next_output in _steps(
            gates, gates[..., : 2 * size], *gates.chunk(3, -1), candidates, outputs[1:]
        ):
            all_gates.baddbmm_(output, weight)
            both.sigmoid_()
            candidate.addcmul_(reset, recurrent).tanh_()
            output = torch.lerp(candidate, output, update, out=next_output)
        return outputs, gates, candidates

    @staticmethod
    def backward(totals: Tensor, weight: Tensor, outputs: Tensor, gates: Tensor, candidates: Tensor) -> Any:
        """The gradients of the input's share of the gates, and of the state's. See `_Unroll.backward` for `totals`."""
        reset, update, recurrent = gates.chunk(3, -1)
        # Derivatives of each step's output, which the loop turns into those of the loss.
        by_candidate = _through_tanh(1 - update, candidates)
        by_reset = _through_sigmoid(by_candidate * recurrent, reset)
        by_update = _through_sigmoid(outputs[:-1] - candidates, update)
        slopes = torch.stack([by_reset, by_update, by_candidate * reset], -2)
        by_state = slopes.flatten(-2)
        for total, wide_total, earlier, slope, gradient, kept in _steps(
            totals[1:], totals[1:].unsqueeze(-2), totals[:-1], slopes, by_state, update, backwards=True
        ):
            slope.mul_(wide_total)
            earlier.addcmul_(total, kept).baddbmm_(gradient, weight)
        return torch.cat([by_state[..., : 2 * outputs.shape[-1]], by_candidate * totals[1:]], -1), by_state


class LSTM:
    """Its gates are input, forget, candidate and output. Its state is its output, and then its contents."""

    state_parts = 2
    forgetting_gates = (-math.inf, -math.inf, 0.0, 0.0)

    @staticmethod
    def step(gates: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, contents = state.chunk(2, 1)
        gates = gates.addmm(output, weight)
        admit, keep, _, reveal = gates.sigmoid().chunk(4, 1)
        contents = (keep * contents).addcmul(admit, gates.chunk(4, 1)[2].tanh())
        output = reveal * contents.tanh()
        return output, torch.cat([output, contents], 1)

    @staticmethod
    def forward(gates: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        output, contents = state.chunk(2, -1)
        outputs, history = _starting_with(output, len(gates)), _starting_with(contents, len(gates))
        gates, candidates, squashed = gates.clone(), torch.empty_like(history[1:]), torch.empty_like(history[1:])
        for all_gates, admit, keep, raw, reveal, candidate, next_contents, shown, next_output in _steps(
            gates, *gates.chunk(4, -1), candidates, history[1:], squashed, outputs[1:]
        ):
            all_gates.baddbmm_(output, weight)
            torch.tanh(raw, out=candidate)
            all_gates.sigmoid_()
            contents = torch.mul(keep, contents, out=next_contents).addcmul_(admit, candidate)
            output = torch.mul(reveal, torch.tanh(contents, out=shown), out=next_output)
        return outputs, gates, candidates, history, squashed

    @staticmethod
    def backward(totals: Tensor, weight: Tensor, outputs: Tensor, *kept: Tensor) -> Any:
        gates, candidates, history, squashed = kept
        admit, keep, _, reveal = gates.chunk(4, -1)
        # Derivatives of each step's contents by the earlier contents and three gates, and of its output by the last.
        by_admit, by_keep = _through_sigmoid(candidates, admit), _through_sigmoid(history[:-1], keep)
        by_candidate, by_reveal = _through_tanh(admit, candidates), _through_sigmoid(squashed, reveal)
        slopes = torch.stack([keep, by_admit, by_keep, by_candidate, by_reveal], -2)
        by_contents, by_gates = _through_tanh(reveal, squashed).unsqueeze(-2), slopes[..., 1:, :].flatten(-2)
        carried = torch.zeros_like(by_contents[0])  # the gradient of the contents
        for total, earlier, through_output, of_contents, of_output, gradient, carried_on in _steps(
            totals[1:].unsqueeze(-2), totals[:-1], by_contents, *slopes.split(4, -2), by_gates, slopes[..., :1, :],
            backwards=True,
        ):  # fmt: skip
            of_contents.mul_(carried.addcmul_(total, through_output))
            of_output.mul_(total)
            earlier.baddbmm_(gradient, weight)
            carried = carried_on
        return by_gates, by_gates


Recurrence: TypeAlias = type[GRU] | type[LSTM]


def unroll(kind: Recurrence, gates: Tensor, weight: Tensor, state: Tensor) -> Tensor:
    """The output at each step. The first `state` counts as a constant, and gets no gradient."""
    return _Unroll.apply(kind, gates, weight, state)


class _Unroll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: Recurrence, gates: Tensor, weight: Tensor, state: Tensor) -> Tensor:
        outputs, *kept = kind.forward(gates, weight, state)
        ctx.kind = kind
        ctx.save_for_backward(weight, outputs, *kept)
        return outputs[1:]

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, outputs, *kept = ctx.saved_tensors
        # A row for each of `outputs`. From the last to the first, each gains what flows back from the next step.
        totals = torch.cat([torch.zeros_like(outputs[:1]), gradients])
        by_input, by_state = ctx.kind.backward(totals, weight.mT, outputs, *kept)
        return None, by_input, torch.einsum("tcbs,tcbg->csg", outputs[:-1], by_state), None


def _starting_with(first: Tensor, steps: int) -> Tensor:
    rows = first.new_empty(1 + steps, *first.shape)
    rows[0] = first
    return rows


def _steps(*sequences: Tensor, backwards: bool = False) -> Iterator[tuple[Tensor, ...]]:
    """Views of each one's rows, which are quicker to make all at once."""
    return zip(*(sequence.unbind()[:: -1 if backwards else 1] for sequence in sequences), strict=True)


# Each takes a derivative by the activation's result, and that result. It gives the derivative by its argument.
_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
