"""Runs a function of tensors on NumPy arguments: as a CUDA graph on a card, from a tape on a CPU if it is small,
and otherwise as it is.

A captured function must obey the rules of graphs, since only its kernels are replayed:

- Python numbers are frozen at capture. What changes is an argument, or a tensor written in place.
- It reads nothing back to the host: no `.item()`, boolean indexing or branching on a tensor.
- It has no Python side effects, such as counters.
"""

import gc
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import TypeAlias

import torch
from torch import Tensor

from drl.core.records import Array
from drl.core.tape import Tape

TensorFunction: TypeAlias = Callable[..., Tensor | None]

# Libraries set themselves up in the first calls, which a graph may not contain. These calls are real ones.
_WARM_UP_CALLS = 3
_ALIGNMENT_BYTES = 256


class Captured:
    """With graphs, calling it queues the work and returns, and `result` waits for that call but no later work."""

    def __init__(self, function: TensorFunction, device: torch.device, graphs: bool = True) -> None:
        self._function: TensorFunction | None = function
        self._device = device
        self._runner = _RUNNERS.get(device.type, _Eager) if graphs else _Eager
        self._by_shapes: dict[tuple[tuple[int, ...], ...], _Eager | _CudaGraph] = {}

    def __call__(self, *arrays: Array) -> None:
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._by_shapes:
            assert self._function is not None, "it is closed"
            self._by_shapes[shapes] = self._runner(self._function, arrays, self._device)
        self._latest_shapes = shapes
        self._by_shapes[shapes].launch(arrays)

    def result(self) -> Array:
        return self._by_shapes[self._latest_shapes].result()

    def close(self) -> None:
        self._function = None
        self._by_shapes.clear()


class _Eager:
    def __init__(self, function: TensorFunction, arrays: Sequence[Array], device: torch.device) -> None:
        self._function, self._device = function, device
        self._output: Tensor | None = None

    def launch(self, arrays: Sequence[Array]) -> None:
        self._output = self._function(*(torch.from_numpy(array).to(self._device) for array in arrays))

    def result(self) -> Array:
        assert self._output is not None, "the function returns nothing"
        return self._output.numpy(force=True).copy()


class _Taped(_Eager):
    """Records the first two calls. If they are alike the second is replayed from then on."""

    def __init__(self, function: TensorFunction, arrays: Sequence[Array], device: torch.device) -> None:
        super().__init__(function, arrays, device)
        self._arguments = [torch.from_numpy(array).clone() for array in arrays]
        self._staged = [argument.numpy() for argument in self._arguments]
        self._tape: Tape | None = None
        self._recordings_left = 2

    def launch(self, arrays: Sequence[Array]) -> None:
        for staged, array in zip(self._staged, arrays, strict=True):
            staged[...] = array
        if self._recordings_left:
            self._recordings_left -= 1
            with (tape := Tape()):
                self._output = self._function(*self._arguments)
            self._tape = tape if self._tape is None or tape.repeats(self._tape) else None
        elif self._tape:
            self._tape.replay()
        else:
            self._output = self._function(*self._arguments)


class _CudaGraph:
    """The function, for one set of argument shapes. All its arguments cross to the card in a single copy."""

    def __init__(self, function: TensorFunction, arrays: Sequence[Array], device: torch.device) -> None:
        self._function = function
        sizes = (array.nbytes + -array.nbytes % _ALIGNMENT_BYTES for array in arrays)
        *offsets, total = accumulate(sizes, initial=0)
        self._host_bytes = torch.empty(total, dtype=torch.uint8).pin_memory()
        self._device_bytes = torch.empty(total, dtype=torch.uint8, device=device)

        def split(buffer: Tensor) -> list[Tensor]:
            return [
                buffer[offset : offset + array.nbytes].view(torch.from_numpy(array).dtype).view(array.shape)
                for offset, array in zip(offsets, arrays, strict=True)
            ]

        self._host_arguments = [view.numpy() for view in split(self._host_bytes)]
        self._arguments = split(self._device_bytes)
        self._output: Tensor | None = None
        self._host_output: Tensor | None = None
        self._uploaded, self._finished = torch.cuda.Event(), torch.cuda.Event()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._warm_up_calls_left = _WARM_UP_CALLS

    def launch(self, arrays: Sequence[Array]) -> None:
        self._uploaded.synchronize()  # the last copy may still be reading the pinned buffer
        for staged, array in zip(self._host_arguments, arrays, strict=True):
            staged[...] = array
        self._device_bytes.copy_(self._host_bytes, non_blocking=True)
        self._uploaded.record()

        if self._warm_up_calls_left:
            self._warm_up_calls_left -= 1
            self._run_on_side_stream()
        else:
            self._graph = self._graph or self._capture()
            self._graph.replay()

        if self._output is not None:
            if self._host_output is None:
                self._host_output = torch.empty_like(self._output, device="cpu").pin_memory()
            self._host_output.copy_(self._output, non_blocking=True)
            self._finished.record()

    def result(self) -> Array:
        assert self._host_output is not None, "the function returns nothing"
        self._finished.synchronize()
        return self._host_output.numpy().copy()

    def _run_on_side_stream(self) -> None:
        main, side = torch.cuda.current_stream(), _side_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            self._output = self._function(*self._arguments)
        main.wait_stream(side)
        main.synchronize()  # so that memory freed on one stream is not reused while the other needs it

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # collecting an earlier run's graph in the middle of a capture would break it
        try:
            with torch.cuda.graph(graph, stream=_side_stream()):
                self._output = self._function(*self._arguments)
        finally:
            if collecting:
                gc.enable()
        return graph


@cache
def _side_stream() -> torch.cuda.Stream:
    """One for all warm-ups and captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()


_RUNNERS: dict[str, type[_Eager | _CudaGraph]] = {"cpu": _Taped, "cuda": _CudaGraph}
