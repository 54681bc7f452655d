"""Runs a function of tensors on NumPy arguments: as a CUDA graph on a GPU, from a tape on a CPU if it is small,
and otherwise as it is.

A captured function must obey the rules of graphs, since only its kernels are replayed:

- Python numbers are frozen at capture. What changes is an argument, or a tensor written in place.
- It reads nothing back to the host: no `.item()`, boolean indexing or branching on a tensor.
- It has no Python side effects, such as counters.

A function that steps a `torch.optim` optimiser is never captured, since that optimiser's rate is a Python number.
"""

import gc
import importlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from drl.core.records import Array, Rows

if TYPE_CHECKING:
    from drl.runtime.tape import Tape

TensorFunction: TypeAlias = Callable[..., Tensor | None]
Argument: TypeAlias = Array | Rows

# Libraries set themselves up in the first calls, which a graph may not contain. These calls are real ones.
_WARM_UP_CALLS = 3
_ALIGNMENT_BYTES = 256
# Past this size of intermediate results, arithmetic usually dominates, and reusing memory is quicker than a tape.
TAPE_BYTES = 8 * 2**20


class Capturer:
    """Captures the functions of one loop. Their graphs share a stream, and are freed together by `close`.

    Freeing a graph frees the cuBLAS workspace of the stream that captured it, which that stream's other graphs
    still use. So no two loops share a stream.
    """

    def __init__(self, device: torch.device, graphs: bool = True, tape_bytes: int = TAPE_BYTES) -> None:
        self.device, self.tape_bytes = device, tape_bytes
        self.failure: str | None = None  # why a capture failed. No other is tried after that.
        self.runner = _RUNNERS.get(device.type, _Eager) if graphs else _Eager
        if self.runner is _Taped and _tape_class() is None:
            self.runner = _Eager
        self._functions: list[Captured] = []

    def __call__(self, function: TensorFunction) -> "Captured":
        self._functions.append(Captured(function, self))
        return self._functions[-1]

    @cached_property
    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def give_up(self, error: Exception) -> None:
        self.failure = str(error).strip().partition("\n")[0]
        logging.getLogger("drl").warning(
            "A CUDA graph could not be captured (%s). Training goes on eagerly, which is slower.", self.failure
        )

    def close(self) -> None:
        for function in self._functions:
            function.close()


class Captured:
    """With graphs, calling it queues the work and returns, and `result` waits for that call but no later work."""

    def __init__(self, function: TensorFunction, capturer: Capturer) -> None:
        self._function: TensorFunction | None = function
        self._capturer = capturer
        self._by_shapes: dict[tuple[tuple[int, ...], ...], _Eager | _CudaGraph] = {}

    def __call__(self, *arrays: Argument) -> None:
        self.stage(*arrays)
        self.launch()

    def stage(self, *arrays: Argument) -> None:
        """The host's share of a call, which can be done ahead of `launch`."""
        runner = self._capturer.runner
        self._staged_shapes = shapes = () if runner is _Eager else tuple([array.shape for array in arrays])
        if shapes not in self._by_shapes:
            assert self._function is not None, "it is closed"
            self._by_shapes[shapes] = runner(self._function, arrays, self._capturer)
        self._by_shapes[shapes].stage(arrays)

    def launch(self) -> None:
        self._launched_shapes = self._staged_shapes
        self._by_shapes[self._launched_shapes].launch()

    def result(self) -> Array:
        return self._by_shapes[self._launched_shapes].result()

    def close(self) -> None:
        self._function = None
        self._by_shapes.clear()


@cache
def _tape_class() -> "type[Tape] | None":
    """None if this PyTorch has changed a private part that the tape uses, which can raise any error."""
    try:
        return importlib.import_module("drl.runtime.tape").Tape
    except Exception as error:
        logging.getLogger("drl").warning(
            "The CPU's tape does not work with PyTorch %s (%s). Small networks train eagerly, which is slower.",
            torch.__version__, error,
        )  # fmt: skip
        return None


@contextmanager
def _torch_optimizer_steps() -> Iterator[list[torch.optim.Optimizer]]:
    """Gives a list, which gains each `torch.optim` optimiser that steps within this, whoever holds it."""
    stepped: list[torch.optim.Optimizer] = []
    with register_optimizer_step_pre_hook(lambda optimizer, arguments, options: stepped.append(optimizer)):
        yield stepped


def _fill(buffers: Sequence[Array], arrays: Sequence[Argument]) -> None:
    for buffer, array in zip(buffers, arrays, strict=True):
        if isinstance(array, Rows):
            array.gather(buffer)
        else:
            buffer[...] = array


def _torch_dtype(array: Argument) -> torch.dtype:
    return torch.from_numpy(np.empty(0, array.dtype)).dtype


class _Eager:
    """The function itself, which serves arguments of any shape."""

    def __init__(self, function: TensorFunction, arrays: Sequence[Argument], capturer: Capturer) -> None:
        self._function, self._device = function, capturer.device
        self._arguments: list[Tensor] = []
        self._output: Tensor | None = None

    def stage(self, arrays: Sequence[Argument]) -> None:
        self._arguments = [torch.from_numpy(array.gather() if isinstance(array, Rows) else array) for array in arrays]

    def launch(self) -> None:
        self._output = self._function(*(argument.to(self._device) for argument in self._arguments))

    def result(self) -> Array:
        assert self._output is not None, "the function returns nothing"
        return self._output.numpy(force=True).copy()


class _Taped(_Eager):
    """Records the first two calls. If they are alike the second is replayed from then on."""

    def __init__(self, function: TensorFunction, arrays: Sequence[Argument], capturer: Capturer) -> None:
        super().__init__(function, arrays, capturer)
        self._arguments = [torch.empty(array.shape, dtype=_torch_dtype(array)) for array in arrays]
        self._buffers = [argument.numpy() for argument in self._arguments]
        new_tape = _tape_class()
        assert new_tape is not None, "the capturer has checked"
        self._new_tape = partial(new_tape, capturer.tape_bytes)
        self._tape: Tape | None = None
        self._recordings_left = 2
        self._replayed_output: Array | None = None

    def stage(self, arrays: Sequence[Argument]) -> None:
        _fill(self._buffers, arrays)

    def launch(self) -> None:
        if self._recordings_left:
            self._recordings_left -= 1
            with _torch_optimizer_steps() as stepped, (tape := self._new_tape()):
                self._output = self._function(*self._arguments)
            tape.usable &= not stepped
            self._tape = tape if self._tape is None or tape.repeats(self._tape) else None
        elif self._tape:
            self._tape.replay()
        else:
            self._output = self._function(*self._arguments)

    def result(self) -> Array:
        if self._recordings_left or not self._tape or self._output is None:
            return super().result()
        if self._replayed_output is None:  # every replay writes to this same memory
            self._replayed_output = self._output.numpy(force=True)
        return self._replayed_output.copy()


class _CudaGraph:
    """The function, for one set of argument shapes. All its arguments cross to the GPU in a single copy."""

    def __init__(self, function: TensorFunction, arrays: Sequence[Argument], capturer: Capturer) -> None:
        self._function, self._capturer = function, capturer
        sizes = [math.prod(array.shape) * array.dtype.itemsize for array in arrays]
        *offsets, total = accumulate((size + -size % _ALIGNMENT_BYTES for size in sizes), initial=0)
        self._host_bytes = torch.empty(total, dtype=torch.uint8).pin_memory()
        self._device_bytes = torch.empty(total, dtype=torch.uint8, device=capturer.device)

        def split(buffer: Tensor) -> list[Tensor]:
            return [
                buffer[offset : offset + size].view(_torch_dtype(array)).view(array.shape)
                for offset, size, array in zip(offsets, sizes, arrays, strict=True)
            ]

        self._buffers = [view.numpy() for view in split(self._host_bytes)]
        self._arguments = split(self._device_bytes)
        self._output: Tensor | None = None
        self._host_output: Tensor | None = None
        self._uploaded, self._finished = torch.cuda.Event(), torch.cuda.Event()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._replay: Callable[[], None] | None = None
        self._warm_up_calls_left = _WARM_UP_CALLS
        self._steps_torch_optimizer = False

    def stage(self, arrays: Sequence[Argument]) -> None:
        self._uploaded.synchronize()  # the last copy may still be reading the pinned buffer
        _fill(self._buffers, arrays)

    def launch(self) -> None:
        self._device_bytes.copy_(self._host_bytes, non_blocking=True)
        self._uploaded.record()

        if not (self._replay or self._warm_up_calls_left) and self._may_capture:
            self._capture()
        if self._replay:
            self._replay()
        elif self._may_capture:
            self._warm_up()
        else:
            self._output = self._function(*self._arguments)

        if self._output is not None:
            if self._host_output is None:
                self._host_output = torch.empty_like(self._output, device="cpu").pin_memory()
            self._host_output.copy_(self._output, non_blocking=True)
            self._finished.record()

    def result(self) -> Array:
        assert self._host_output is not None, "the function returns nothing"
        self._finished.synchronize()
        return self._host_output.numpy().copy()

    @property
    def _may_capture(self) -> bool:
        return self._capturer.failure is None and not self._steps_torch_optimizer

    def _warm_up(self) -> None:
        self._warm_up_calls_left -= 1
        main, side = torch.cuda.current_stream(), self._capturer.stream
        side.wait_stream(main)
        with torch.cuda.stream(side), _torch_optimizer_steps() as stepped:
            self._output = self._function(*self._arguments)
        self._steps_torch_optimizer = bool(stepped)
        main.wait_stream(side)
        main.synchronize()  # so that memory freed on one stream is not reused while the other needs it

    def _capture(self) -> None:
        """A capture runs no kernel, so one that fails has changed nothing and the call can be made again."""
        self._graph = torch.cuda.CUDAGraph()  # kept even if it fails, for the sake of the stream's workspace
        stream = self._capturer.stream
        try:
            with (
                _without_garbage_collection(),
                torch.cuda.stream(stream),  # `graph` does not switch back if CUDA refuses to end the capture
                torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
                _refusing_to_synchronise(),
            ):
                self._output = self._function(*self._arguments)
        except RuntimeError as error:
            self._capturer.give_up(error)
        else:
            self._replay = self._graph.replay


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collecting an earlier run's graph in the middle of a capture would break it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _refusing_to_synchronise() -> Iterator[None]:
    """Makes PyTorch refuse a read by the host before CUDA sees it.

    CUDA would invalidate the capture, and PyTorch then leaves its allocator and generator in their capturing state.
    """
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


_RUNNERS: dict[str, type[_Eager | _CudaGraph]] = {"cpu": _Taped, "cuda": _CudaGraph}
