"""The CPU's counterpart of a CUDA graph: the operators of one call, to run again on the same memory.

A small network spends most of an update in Python and autograd, and a tape skips both. It runs the same
kernels, so it gives the same bits.

It rests on private parts of PyTorch. Importing this module tries them out, and raises if they have changed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGEST_COPIED_BYTES = 8 * 2**20
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Common operators whose functions in `torch` take the same arguments, and parse them in half the time.
_QUICK_NAMES = (
    "add addmm cat clamp exp gather index_select lerp mm mul neg relu_ rsqrt sigmoid_ stack sub tanh tanh_ where"
)
_QUICK = {getattr(torch.ops.aten, name): getattr(torch, name) for name in _QUICK_NAMES.split()}
_QUICK |= {getattr(torch.ops.aten, name): getattr(Tensor, name) for name in ("addcmul_", "baddbmm_", "mul_")}


_rehearsed: dict[tuple[OpOverload, int], bool] = {}


class _Call(NamedTuple):
    operator: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


class Tape(TorchDispatchMode):
    """Operators run as usual inside `with tape:`, and `replay` then runs them again, if the tape is `usable`.

    A tape keeps every intermediate result, and gives up when those pass `max_bytes`.
    """

    def __init__(self, max_bytes: float = math.inf) -> None:
        super().__init__()
        self.usable, self._max_bytes = True, max_bytes
        self._calls: list[_Call] = []
        self._steps: list[Callable[[], object]] = []
        self._bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise PyTorch imports its compiler, which takes over a second

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        mutates = operator._schema.is_mutable
        # A replay would not read Python's or NumPy's numbers again, nor refresh what a mutating operator returns anew.
        returns_anew = mutates and any(output.alias_info is None for output in operator._schema.returns)
        if operator is torch.ops.aten.lift_fresh.default or returns_anew:
            self.usable, self._calls = False, []
        if not self.usable or (not mutates and _is_view(result, args)):
            return result
        # Aliases, because autograd copies a gradient that anything else refers to.
        self._calls.append(_Call(operator, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))))
        self._bytes += 0 if mutates else sum(tensor.nbytes for tensor in _tensors(result))
        if self._bytes > self._max_bytes or _DEPENDS_ON_DATA.intersection(operator.tags):
            self.usable, self._calls = False, []
        return result

    def repeats(self, other: "Tape") -> bool:
        """Whether two calls ran the same operators with the same Python numbers, as a replay would."""
        ours, theirs = (tree_map_only(Tensor, Tensor.size, tape._calls) for tape in (self, other))
        return self.usable and other.usable and ours == theirs and all(map(_rehearse, self._calls))

    def replay(self) -> None:
        self._steps = self._steps or [_in_place(call) for call in _without_constants(self._calls)]
        with torch.inference_mode():
            for step in self._steps:
                step()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _rehearse(call: _Call) -> bool:
    """Whether the operator gives results of the same shapes without autograd, as it must in a replay.

    An LSTM's does not. A replay that failed halfway could not be undone, so each operator is tried once beforehand.
    """
    operator, args, kwargs, result = call
    shapes = [tensor.shape for tensor in _tensors(result)]
    has_effects = operator._schema.is_mutable or torch.Tag.nondeterministic_seeded in operator.tags
    if not has_effects and (operator, len(shapes)) not in _rehearsed:
        # Batch normalisation writes to its statistics without declaring it, so small arguments are copied.
        args = tree_map_only(Tensor, lambda one: one if one.nbytes > _LARGEST_COPIED_BYTES else one.clone(), args)
        with torch.inference_mode():
            again = operator(*args, **kwargs)
        _rehearsed[operator, len(shapes)] = shapes == [tensor.shape for tensor in _tensors(again)]
    return _rehearsed.get((operator, len(shapes)), True)


def _is_view(result: Any, args: Any) -> bool:
    """Views need no replaying, since the memory under them never moves."""
    inputs = {tensor.untyped_storage().data_ptr() for tensor in _tensors(args)}
    outputs = {tensor.untyped_storage().data_ptr() for tensor in _tensors(result)}
    return bool(outputs) and outputs <= inputs


def _without_constants(calls: list[_Call]) -> list[_Call]:
    """PyTorch makes a tensor of each Python number in a `where`. It is still there, unless something wrote to it.

    So are the ones that start a backward pass.
    """
    mutating = [(call.args, call.kwargs) for call in calls if call.operator._schema.is_mutable]
    written = {tensor.data_ptr() for tensor in _tensors(mutating)}
    constants = torch.ops.aten.scalar_tensor.default, torch.ops.aten.ones_like.default
    return [call for call in calls if call.operator not in constants or call.result.data_ptr() in written]


def _in_place(call: _Call) -> Callable[[], object]:
    """The call again, with its results going where they went the first time."""
    operator, args, kwargs, result = call
    if operator._schema.is_mutable:
        return partial(_QUICK.get(operator.overloadpacket, operator._op), *args, **kwargs)
    if operator is torch.ops.aten._to_copy.default:  # its `out` form would convert, and then copy
        return partial(result.copy_, args[0])
    results = result if isinstance(result, tuple) else (result,)
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        outputs = [argument.name for argument in overload._schema.arguments if argument.is_out]
        if outputs and _inputs(overload) == _inputs(operator) and all(kept is not None for kept in results):
            function = _QUICK.get(operator.overloadpacket, overload._op)
            return partial(function, *args, **kwargs, **dict(zip(outputs, results, strict=True)))

    several = isinstance(result, tuple | list)
    kept_results = result if several else [result]

    def compute_and_copy() -> None:
        fresh = operator._op(*args, **kwargs)
        for kept, new in zip(kept_results, fresh if several else [fresh], strict=True):
            if isinstance(kept, Tensor):
                kept.copy_(new)

    return compute_and_copy


def _inputs(operator: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in operator._schema.arguments if not argument.is_out]


def _try_out() -> None:
    """Takes each kind of step that a replay has. A failure in the middle of an update could not be undone."""
    total = torch.zeros(2, dtype=torch.float32, device="cpu")
    first, second = Tape(), Tape()
    for tape in (first, second):
        with tape:
            total.add_(total.new_ones(2).abs() * 2)
    if not second.repeats(first):
        raise RuntimeError("two recordings of one call differ")
    second.replay()
    if total.tolist() != [6, 6]:
        raise RuntimeError("a replay gave a wrong result")


_try_out()
