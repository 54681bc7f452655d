"""Gymnasium environments that step in worker processes."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from drl.core.records import Array
from drl.core.workers import Worker, close_all
from drl.envs.gym import Env, GymVector
from drl.envs.spaces import Spaces
from drl.envs.vector import Outcome, VectorEnv


class SubprocessVector(VectorEnv):
    """Shares the environments out among processes, which step between `send` and `recv`.

    The results are those of one `GymVector`. The round trip pays once a step takes about a millisecond.
    """

    def __init__(self, make: Callable[[], Env], num_envs: int, spaces: Spaces, processes: int) -> None:
        super().__init__(num_envs, spaces)
        self._shares = np.array_split(np.arange(num_envs), min(processes, num_envs))
        self._workers = [Worker(partial(_stepping, make, len(share))) for share in self._shares]

    def _send(self, actions: Array, restarting: Array, seeds: Array | None) -> None:
        for worker, share in zip(self._workers, self._shares, strict=True):
            worker.ask((actions[share], None if seeds is None else seeds[share]))

    def _recv(self) -> Outcome:
        answers = [worker.answer() for worker in self._workers]
        return Outcome(*map(np.concatenate, zip(*answers, strict=True)))

    def close(self) -> None:
        close_all(self._workers)


@contextmanager
def _stepping(make: Callable[[], Env], count: int) -> Iterator[Callable[[tuple[Array, Array | None]], list[Array]]]:
    def step(orders: tuple[Array, Array | None]) -> list[Array]:
        envs.send(*orders)
        time_step = envs.recv()
        return [getattr(time_step, field) for field in Outcome._fields]

    with closing(GymVector([make() for _ in range(count)])) as envs:
        yield step
