"""PyTorch's meta device, made to stand for a GPU.

It does no arithmetic, but it enforces CUDA's rules: no operator mixes devices, nothing is float64, and a capture
neither touches the host's tensors nor reads anything back. What is read back outside a capture is a constant.
"""

from contextlib import contextmanager, nullcontext

import stand_in
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drl.algorithms import devices, replay
from drl.runtime import capture

META = torch.device("meta")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def download(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor


class MetaGpu(TorchDispatchMode):
    """Its rules are assertions, since a loop would answer a RuntimeError by going on eagerly."""

    def __init__(self):
        super().__init__()
        self.capturing, self.replays = False, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        inputs = tensors_in((args, kwargs))
        on_gpu, on_host = any(tensor.is_meta for tensor in inputs), [tensor for tensor in inputs if tensor.is_cpu]
        downloads = on_gpu and name in ("to", "_to_copy") and (kwargs.get("device") or META).type == "cpu"
        if self.capturing:
            assert not (on_host or downloads or name in stand_in.HOST_READS), f"{operator} cannot be captured"
        if on_gpu and name == "copy_":
            return args[0].zero_() if args[0].is_cpu else args[0]
        assert not (on_gpu and any(tensor.ndim for tensor in on_host)), f"{operator} mixes devices"
        if downloads:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if on_gpu and name in ("_local_scalar_dense", "item", "is_nonzero"):
            return False if args[0].dtype == torch.bool else 1.0
        if on_gpu and name.startswith("_fused_adam"):
            return self.check_fused(*args, **kwargs)
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            assert not (self.capturing and tensor.is_cpu), f"{operator} makes a host tensor in a capture"
            assert not (tensor.is_meta and tensor.dtype == torch.float64), f"{operator} gives float64"
        return result

    def check_fused(self, weights, gradients, means, squares, maxima, steps, *, lr, **others):
        """CUDA's kernel refuses tensors of different layouts, and reads its rate and steps on the device."""
        for group in zip(weights, gradients, means, squares, strict=True):
            layouts = {(t.dtype, *((n, s) for n, s in zip(t.shape, t.stride(), strict=True) if n > 1)) for t in group}
            assert len(layouts) == 1, f"fused Adam is given {layouts}"
        assert all(tensor.is_meta and tensor.dtype == torch.float32 for tensor in (lr, *steps))

    @contextmanager
    def graph(self, graph, **options):
        self.capturing = True
        try:
            yield
        finally:
            self.capturing = False

    def replay(self):
        self.replays += 1

    def install(self, monkeypatch):
        tensor, as_numpy, as_list = torch.Tensor, torch.Tensor.numpy, torch.Tensor.tolist
        autocast, autocasting = torch.autocast, torch.is_autocast_enabled
        stand_in.install_streams(monkeypatch)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: self)
        monkeypatch.setattr(torch.cuda, "graph", self.graph)
        monkeypatch.setitem(capture._RUNNERS, "meta", capture._CudaGraph)
        monkeypatch.setattr(tensor, "is_cuda", property(lambda t: t.is_meta))
        # A dispatch mode does not reach the threads that write checkpoints.
        monkeypatch.setattr(tensor, "numpy", lambda t, force=False: as_numpy(download(t) if force else t, force=force))
        monkeypatch.setattr(tensor, "tolist", lambda t: as_list(download(t)))
        # The meta device has no autocast.
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind: kind != "meta" and autocasting(kind))
        monkeypatch.setattr(
            torch, "autocast", lambda kind, *a, **k: nullcontext() if kind == "meta" else autocast(kind, *a, **k)
        )
        choose, host = devices.choose_device, torch.device("cpu")
        monkeypatch.setattr(devices, "choose_device", lambda name, of: META if name == "auto" else choose(name, of))
        monkeypatch.setattr(replay, "place_replay", lambda _, gpu, wanted: host if wanted == "host" else gpu)
