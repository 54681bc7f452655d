"""Joining the other processes that torchrun started, and noticing when one of them is lost."""

import atexit
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import zip_longest
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from drl.core.errors import UserError, WorkerError
from drl.runtime.ranks import Launch, Minibatch, Team

_Value = TypeVar("_Value")

_JOINING = timedelta(minutes=10)
_IDLING = timedelta(days=7)  # while rank 0 evaluates, saves or runs a callback
_PULSE_SECONDS, _SILENCE = 1.0, timedelta(seconds=40)
_LOST = "Another rank has stopped or cannot be reached. The last checkpoint is kept: start the same command again."

_joined: "ProcessTeam | None" = None


class ProcessTeam(Team):
    """All the ranks of a launch. Learning and commands have a process group each, since they differ in patience."""

    def __init__(self, launch: Launch) -> None:
        self.rank, self.size = launch.rank, launch.size
        self._inboxes: dict[tuple[torch.Size, torch.dtype], Tensor] = {}  # fresh memory would fault in at each use
        # NCCL starts only when a tensor on a GPU first needs it.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        with _starting_polite_threads():
            self._learning = dist.new_group(backend=backend)
            self._commands = dist.new_group(backend="gloo", timeout=_IDLING)

    def gather(self, value: _Value, patiently: bool = False) -> list[_Value]:
        values = [value] * self.size
        _call(dist.all_gather_object, values, value, group=self._commands if patiently else self._learning)
        return values

    def match_minibatches(self, minibatches: Iterator[Minibatch]) -> Iterator[Minibatch]:
        drawn = list(minibatches)
        counts = self.gather([int((weights > 0).sum()) for _, weights, *_ in drawn])
        for number, sizes in enumerate(zip_longest(*counts, fillvalue=0)):
            rows, weights, *rest = drawn[number % len(drawn)]  # a rank that has run out repeats some, with weight 0
            yield rows, weights * (self.size * sizes[self.rank] / sum(sizes)), *rest

    def match_gradients(self, parameters: list[Tensor]) -> None:
        if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters):
            raise UserError("Ranks cannot average sparse gradients. Build the embedding with sparse=False.")
        uses = self.gather([parameter.grad is not None for parameter in parameters])
        for parameter, *used in zip(parameters, *uses, strict=True):
            if any(used) and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def average(self, gradients: list[Tensor]) -> None:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        torch.ops.drl.sum_over_ranks_(flat)
        pieces = flat.div_(self.size).split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, [piece.view_as(like) for piece, like in zip(pieces, gradients, strict=True)])

    def pool(self, count: int, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        table = mean.new_zeros(self.size, 3, *mean.shape)  # each rank fills its own row
        if count:
            table[self.rank] = torch.stack([torch.full_like(mean, count), mean, variance])
        torch.ops.drl.sum_over_ranks_(table)
        counts, means, variances = table.unbind(1)
        shares = counts / (total := counts.sum(0))
        mean = (shares * means).sum(0)
        return total.flatten()[0], mean, (shares * (variances + (means - mean).square())).sum(0)

    def sum_(self, tensor: Tensor) -> None:
        if self.size == 2 and tensor.is_cpu:
            _call(self._add_partners, tensor)
        else:
            _call(dist.all_reduce, tensor, group=self._learning)

    def _add_partners(self, tensor: Tensor) -> None:
        """One exchange, where gloo's ring takes several in a row. a + b has the same bits as b + a."""
        if (form := (tensor.shape, tensor.dtype)) not in self._inboxes:
            with torch.inference_mode(False):  # a tape's replay may be the first to need it
                self._inboxes[form] = torch.empty_like(tensor)
        theirs, partner, group = self._inboxes[form], 1 - self.rank, self._learning
        for work in (dist.irecv(theirs, partner, group), dist.isend(tensor, partner, group)):
            assert work is not None, "both ranks are in the group"
            work.wait()
        tensor.add_(theirs)

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's value."""
        _call(dist.broadcast_object_list, box := [value], 0, group=self._commands)
        return box[0]

    def send(self, value: Any, rank: int) -> None:
        _call(dist.send_object_list, [value], rank, group=self._commands)

    def receive(self, rank: int) -> Any:
        _call(dist.recv_object_list, box := [None], rank, group=self._commands)
        return box[0]

    def close(self) -> None:
        dist.destroy_process_group(self._learning)
        dist.destroy_process_group(self._commands)

    def abort(self) -> None:
        """NCCL's orderly shutdown waits for unfinished sums, which a failed rank will never take part in."""
        self._learning.abort()


@contextmanager
def _starting_polite_threads() -> Iterator[None]:
    """On Linux, threads that start within this do not interrupt a running thread when they wake.

    With every core busy, gloo's thread otherwise takes the core from a sender that holds its lock, and spins for the
    rest of a time slice. That makes a small all-reduce about ten times as slow.
    """
    with ExitStack() as undo:
        with suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _call(collective: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    try:
        collective(*args, **kwargs)
    except RuntimeError as error:
        raise WorkerError(f"{_LOST}\n{str(error).splitlines()[0]}") from error


def _sum_over_ranks(tensor: Tensor) -> None:
    assert _joined is not None
    _joined.sum_(tensor)


# As an operator, the sum and the wait for it are one step that the CPU's tape can record.
_library = torch.library.Library("drl", "DEF")
_library.define("sum_over_ranks_(Tensor(a!) tensor) -> ()")
_library.impl("sum_over_ranks_", _sum_over_ranks, "CompositeExplicitAutograd")


@contextmanager
def joining(launch: Launch) -> Iterator[ProcessTeam]:
    """All ranks must leave this together. If one raises or dies, the others exit within a minute."""
    global _joined
    if _joined is not None:
        raise UserError("Under torchrun, one run cannot start inside another.")
    if not dist.is_initialized():
        _start_default_group(launch)
    _joined = team = ProcessTeam(launch)
    try:
        with _watching_pulses():
            yield team
    except BaseException:
        team.abort()
        raise
    finally:
        _joined = None
    team.close()


def _start_default_group(launch: Launch) -> None:
    """It lasts as long as the process, and serves all of its runs."""
    if launch.local_size == launch.size:  # no other machine has any business with these sockets
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    store, _, _ = next(rendezvous("env://", timeout=_JOINING))
    store = PrefixStore(_name_this_start(store, launch), store)
    dist.init_process_group("gloo", store=store, rank=launch.rank, world_size=launch.size, timeout=_JOINING)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _name_this_start(store: Store, launch: Launch) -> str:
    """A name that all ranks agree on, and that no earlier start had.

    torchrun's store outlives a restart, and still holds the addresses of the dead processes. Its count of restarts
    may differ between machines. So each rank posts a random word, and rank 0 answers to that word with its own.
    """
    word = uuid.uuid4().hex
    if launch.rank:
        store.set(f"drl/hello/{launch.rank}", word)
        name = store.get(f"drl/answer/{word}").decode()
        store.add(f"drl/arrived/{name}", 1)
        return name
    deadline = time.monotonic() + _JOINING.total_seconds()
    while store.add(f"drl/arrived/{word}", 0) < launch.size - 1:
        if time.monotonic() > deadline:
            raise WorkerError(_LOST)
        for hello in store.multi_get([f"drl/hello/{rank}" for rank in range(1, launch.size)]):
            store.set(f"drl/answer/{hello.decode()}", word)
        time.sleep(0.01)
    return word


@contextmanager
def _watching_pulses() -> Iterator[None]:
    """A thread in each rank answers every second, however busy the rank is. When one is silent, this process exits.

    The main thread could not tell: it may be evaluating, or waiting on a GPU for a machine that has gone.
    """
    group = dist.new_group(backend="gloo", timeout=_SILENCE)
    leaving, failing = threading.Event(), threading.Event()

    def beat() -> None:
        ranks_leaving = torch.zeros(1, dtype=torch.float32, device="cpu")
        while not ranks_leaving.item():
            ranks_leaving.fill_(leaving.wait(_PULSE_SECONDS))
            if failing.is_set():
                return
            try:
                dist.all_reduce(ranks_leaving, group=group)
            except RuntimeError:
                if not failing.wait(_PULSE_SECONDS):  # the main thread may be about to notice, and exit more tidily
                    print(_LOST, file=sys.stderr, flush=True)
                    os._exit(1)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    except BaseException:
        failing.set()
        raise
    finally:
        leaving.set()
        thread.join(_PULSE_SECONDS if failing.is_set() else None)
    dist.destroy_process_group(group)
