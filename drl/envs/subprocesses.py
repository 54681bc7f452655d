"""Environments that step in worker processes."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from drl.core.records import Array
from drl.envs.calls import EnvCall, packed
from drl.envs.spaces import Spaces
from drl.envs.vector import Outcome, VectorEnv
from drl.runtime.workers import Worker, close_all


class SubprocessVector(VectorEnv):
    """Shares the environments out among processes, which step between `send` and `recv`.

    The results are those of one batch in this process. The round trip pays once a step takes about a millisecond.
    """

    def __init__(
        self, make: Callable[[int], VectorEnv], num_envs: int, spaces: Spaces, processes: int, stack: int = 1
    ) -> None:
        """`make` is called in each worker, with the size of its share."""
        self.stack = stack
        super().__init__(num_envs, spaces)
        self._shares = np.array_split(np.arange(num_envs), min(processes, num_envs))
        self._workers = [Worker(partial(_stepping, make, len(share))) for share in self._shares]
        self._restoring: list[Any] | None = None

    def restore_carried(self, carried: list[Any]) -> None:
        self._restoring = carried

    def _send(self, actions: Array, restarting: Array, seeds: Array | None) -> None:
        for worker, share in zip(self._workers, self._shares, strict=True):
            carried = self._restoring and [self._restoring[i] for i in share]
            worker.ask((actions[share], None if seeds is None else seeds[share], carried))
        self._restoring = None

    def _recv(self) -> Outcome:
        answers, carried, infos = zip(*(worker.answer() for worker in self._workers), strict=True)
        self.carried = [noted for share in carried for noted in share]
        shares = zip(self._shares, infos, strict=True)
        self.final_infos = {int(share[i]): info for share, ended in shares for i, info in ended.items()}
        return Outcome(*map(np.concatenate, zip(*answers, strict=True)))

    def _call(self, call: EnvCall) -> list[Any]:
        for worker, share in zip(self._workers, self._shares, strict=True):
            worker.ask(call.from_env(int(share[0])))
        return [result for worker in self._workers for result in cloudpickle.loads(worker.answer())]

    def close(self) -> None:
        close_all(self._workers)


@contextmanager
def _stepping(make: Callable[[int], VectorEnv], count: int) -> Iterator[Callable[[Any], Any]]:
    from drl.runtime.generators import seed_globals  # it needs PyTorch, which `drl list` does not wait for

    def respond(orders: EnvCall | tuple[Array, Array | None, list[Any] | None]) -> Any:
        if isinstance(orders, EnvCall):
            return packed(envs.call(orders))
        actions, seeds, carried = orders
        if envs.latest is None and seeds is not None:  # so that an environment that draws from them repeats
            seed_globals(np.random.default_rng(seeds))
        if carried:
            envs.restore_carried(carried)
        envs.send(actions, seeds)
        time_step = envs.recv()
        return [getattr(time_step, field) for field in Outcome._fields], envs.carried, envs.final_infos

    with closing(make(count)) as envs:
        yield respond
