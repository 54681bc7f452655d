"""Without a GPU, a stand-in plays CUDA's part.

Like a real graph it freezes the operators and Python numbers of one call, changes nothing while it does so,
refuses reads by the host, and then replays only that.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from drl.runtime import capture

HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal", "lift_fresh"}


class StandInGraph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket.__name__ in HOST_READS:
            raise RuntimeError(f"{operator} cannot be captured")
        for argument, value in zip(operator._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = operator(*args, **kwargs)
        # Aliases, since holding a gradient itself would stop autograd from reusing its memory.
        self.calls.append((operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    @contextmanager
    def capturing(self, stream, capture_error_mode):
        self.stream = stream
        try:
            with self:
                yield
        finally:
            for tensor, before in reversed(self.overwritten):
                tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        StandInGraph.replays += 1
        for operator, args, kwargs, kept in self.calls:
            if not operator.is_view:
                for old, new in zip(tree_leaves(kept), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if old is not None:
                        old.copy_(new)


class Idle:
    """An event or a stream that has nothing to wait for."""

    def record(self, *streams):
        pass

    synchronize = wait_stream = record


def install_streams(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    for name in ("Event", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Idle)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)


def install(monkeypatch):
    install_streams(monkeypatch)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
    monkeypatch.setattr(torch.cuda, "graph", StandInGraph.capturing)
    monkeypatch.setitem(capture._RUNNERS, "cpu", capture._CudaGraph)
    StandInGraph.replays = 0
