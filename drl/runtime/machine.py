"""What this machine offers a run: its cores, memory and devices."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from drl.core.errors import UserError
from drl.core.spelling import assignment
from drl.runtime import ranks

# On a CPU, a batch of a few dozen images cannot keep more than this busy.
_MOST_TORCH_THREADS = 8
_LARGEST_KEPT_BLOCK_BYTES = 31 * 2**20
_GPU_RESERVE_BYTES = 1_500_000_000  # for the network, its activations and the graphs' pools
_OUT_OF_MEMORY_SIGNS = (
    "DefaultCPUAllocator",
    "CUDA error: out of memory",
    "_STATUS_ALLOC_FAILED",  # cuBLAS, and cuDNN 8
    "_ALLOCATION_FAILED",  # cuDNN 9
    "MPS backend out of memory",
    "Invalid buffer size",  # more than Metal allows in one piece
)
_CGROUPS = Path("/sys/fs/cgroup")


def has_device(name: str) -> bool:
    kind, _, number = name.partition(":")
    if kind == "cuda":
        return torch.cuda.is_available() and (not number or int(number) < torch.cuda.device_count())
    return kind != "mps" or torch.backends.mps.is_available()


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """Streams, graphs, generators and NCCL all work on the current GPU, which is the first unless it is changed."""
    return torch.cuda.device(device) if device.type == "cuda" and device.index is not None else nullcontext()


def usable_cores() -> int:
    """The cores that this process may use, under CPU affinity and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [(group / "cpu.max").read_text().split() for group in _control_groups("cpu.max")]
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota != "max")])


def torch_threads(cores: int, device: torch.device, network: torch.nn.Module, convolves: bool) -> int:
    """Small networks are slower on several threads, and on a GPU the emulators need the cores."""
    large = convolves or sum(parameter.numel() for parameter in network.parameters()) > 200_000
    return min(cores, torch.get_num_threads(), _MOST_TORCH_THREADS) if large and device.type == "cpu" else 1


def free_host_bytes() -> int:
    """Available memory, or less under a container's or a cluster job's limit. The ranks on a machine share it."""
    limits = [(group / "memory.max").read_text().strip() for group in _control_groups("memory.max")]
    used = psutil.Process().memory_info().rss
    sharing = ranks.launch().local_size
    spare = [int(limit) // sharing - used for limit in limits if limit != "max"]
    return min([psutil.virtual_memory().available // sharing, *spare])


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes()
    torch.cuda.empty_cache()  # what an earlier run in this process left cached is free too
    return torch.cuda.mem_get_info()[0] - _GPU_RESERVE_BYTES


def require_memory(part: str, needed: int, free: int, setting: str) -> None:
    if needed > free:
        raise UserError(
            f"The {part} needs {needed:,} bytes ({needed / 1e9:.1f} GB) of memory, and {max(0, free):,} "
            f"({max(0, free) / 1e9:.1f} GB) are free. Make it smaller with {assignment(setting, '...')}"
        )


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has a type for it only in its own CUDA allocator."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
    )


def _control_groups(file: str) -> list[Path]:
    """The Linux control groups (version 2) that hold this process and have that file."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    ours = [Path(line.removeprefix("0::/")) for line in lines if line.startswith("0::/")]
    groups = [_CGROUPS / group for path in ours for group in (path, *path.parents)]
    return [group for group in groups if (group / file).exists()]


@contextmanager
def torch_settings(threads: int, tf32: bool) -> Iterator[None]:
    """Repeatable kernels on so many threads. The caller's own settings come back afterwards.

    With `tf32`, convolutions keep PyTorch's setting, which is TF32 unless the caller has changed it.
    """
    cudnn: Any = torch.backends.cudnn
    previous = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = False, True
    torch.set_num_threads(threads)
    # Freeing one large block teaches glibc to keep blocks of that size. Otherwise it may hand each update's
    # activations back to the system, and fault them in again page by page.
    torch.empty(_LARGEST_KEPT_BLOCK_BYTES, dtype=torch.uint8)
    try:
        with nullcontext() if tf32 else _without_tf32():
            yield
    finally:
        torch.set_num_threads(previous[0])
        cudnn.benchmark, cudnn.deterministic = previous[1:]


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default the convolutions' setting follows its parent's, and once it is written no value brings that back.

    So the parent is set first, which is enough unless the caller has written the convolutions' own.
    """
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:
        for level in (cudnn, cudnn.conv):
            if (previous := level.fp32_precision) != "ieee":
                inherited = level is cudnn and previous == torch.backends.fp32_precision  # type: ignore[attr-defined]
                undo.callback(setattr, level, "fp32_precision", "none" if inherited else previous)
                level.fp32_precision = "ieee"
        yield


def describe(device: torch.device) -> dict[str, Any]:
    """Versions and hardware, for a run's summary."""
    packages = ("drl", "torch", "numpy", "gymnasium", "ale-py")
    return {
        "versions": {"python": platform.python_version()} | {package: version(package) for package in packages},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "cores": usable_cores(),
            "system": f"{platform.system()} {platform.machine()}",
        },
    }
