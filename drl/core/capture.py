"""Runs a function of tensors on NumPy arguments: as a CUDA graph on a card, and as it is elsewhere.

A captured function must obey the rules of graphs, since only its kernels are replayed:

- Python numbers are frozen at capture. What changes is an argument, or a tensor written in place.
- It reads nothing back to the host: no `.item()`, boolean indexing or branching on a tensor.
- It has no Python side effects, such as counters.
"""

import gc
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeAlias

import torch
from torch import Tensor

from drl.core.records import Array

TensorFunction: TypeAlias = Callable[..., Tensor | None]

# Libraries set themselves up in the first calls, which a graph may not contain. These calls are real ones.
_WARM_UP_CALLS = 3
_ALIGNMENT_BYTES = 256


class Captured:
    """Calling it queues the work and returns at once. `result` waits for that call, not for later work."""

    def __init__(self, function: TensorFunction, device: torch.device, graphs: bool = True) -> None:
        self._function = function
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._uses_graphs = graphs and device.type == "cuda"
        self._graphs: dict[tuple[tuple[int, ...], ...], _Graph] = {}
        self._latest: _Graph | Tensor | None = None

    def __call__(self, *arrays: Array) -> None:
        if self._uses_graphs:
            shapes = tuple(array.shape for array in arrays)
            if shapes not in self._graphs:
                self._graphs[shapes] = _Graph(self._function, arrays, self._device)
            self._graphs[shapes].launch(arrays)
            self._latest = self._graphs[shapes]
        else:
            tensors = map(torch.from_numpy, arrays)
            self._latest = self._function(*(tensors if self._on_cpu else (t.to(self._device) for t in tensors)))

    def result(self) -> Array:
        assert self._latest is not None, "there is no call with a result to wait for"
        return self._latest.result() if isinstance(self._latest, _Graph) else self._latest.numpy(force=True)


class _Graph:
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
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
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
            with torch.cuda.graph(graph):
                self._output = self._function(*self._arguments)
        finally:
            if collecting:
                gc.enable()
        return graph
