"""Rank 0's loop, which stands for those of all the ranks."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from drl.algorithms import Algorithm, Resources, Trainer
from drl.algorithms.devices import flat_weights
from drl.core.errors import NumericalError, UserError, WorkerError
from drl.core.records import Episode, Progress, State
from drl.envs.calls import EnvCall
from drl.runtime.process_groups import ProcessTeam
from drl.training.parallel import transfer
from drl.training.parallel.share import Share


class Leader:
    """A `Loop` once `build_trainer` has been called. Each command names a method of `Follower`."""

    # If an environment fails in the middle of a stride, the ranks have no common state to save.
    in_environment = False

    def __init__(self, team: ProcessTeam) -> None:
        self._team = team
        self.steps = self.not_restored = 0
        self.is_heard = True  # the followers are waiting for a command, and not in the middle of one
        self._one_at_a_time = threading.Lock()  # a checkpoint reads its blocks on several threads

    @contextmanager
    def _commanding(self, method: str, *arguments: Any) -> Iterator[None]:
        with self._one_at_a_time:
            if not self.is_heard:
                raise WorkerError("The ranks are out of step after an earlier failure.")
            self.is_heard = False
            self._team.broadcast((method, arguments))
            yield
            self.is_heard = True

    def build_trainer(self, config: Algorithm, resources: Resources) -> Trainer:
        size = self._team.size
        self._share = Share(self._team, config, resources.source)
        trainer = self._share.trainer
        spaces = resources.source.spaces.to_json()
        with self._commanding("build", config.model_dump(), spaces, trainer.device.type):
            refusals = self._team.gather("", patiently=True)
        for rank, refusal in enumerate(refusals):
            if refusal:  # so no folder is made
                self._share.close()
                raise UserError(f"Rank {rank} cannot start. {refusal}")
        note = f"Each of the {size} ranks has {config.num_envs // size} of the {config.num_envs} environments."
        return replace(
            trainer, loop=self, checkpoint_bytes=trainer.checkpoint_bytes * size, notes=(note, *trainer.notes)
        )

    @property
    def updates(self) -> int:
        return self._share.loop.updates

    def __iter__(self) -> Iterator[list[Episode]]:
        while True:
            updates_before = self.updates
            with self._commanding("stride"):
                episodes, is_signalled = self._share.stride()
            self.steps = self._share.loop.steps
            if self.updates and not updates_before:
                self._require_same_weights()
            if is_signalled:
                signal.raise_signal(signal.SIGTERM)  # the run then stops as if this rank had had the signal
            yield episodes

    def _require_same_weights(self) -> None:
        """Checked after the first updates only, since different machines round differently, and that adds up."""
        own = flat_weights(self._share.loop.agent.network)
        with self._commanding("send_weights"):
            others = (self._team.receive(rank) for rank in range(1, self._team.size))
            agreeing = [torch.allclose(other, own, rtol=1e-4, atol=1e-6, equal_nan=True) for other in others]
        if not all(agreeing):
            raise UserError(
                "The ranks' networks differ after their first updates, so each would learn from its own share alone. "
                "Take gradient steps with drl.agents.descent.descend, which averages gradients over the ranks."
            )

    def abandon_turn(self) -> None:
        return None

    def take_metrics(self, peek: bool = False) -> dict[str, float]:
        with self._commanding("take_metrics", peek):
            metrics = self._share.take_metrics(peek)
        if isinstance(metrics, NumericalError):
            raise metrics
        return metrics

    def call_envs(self, call: EnvCall) -> list[Any]:
        with self._commanding("call_envs", call):
            return self._share.call_envs(call)

    def state_dict(self) -> State:
        own, others = self._share.state_dict(), {}
        with self._commanding("send_state"):
            for rank in range(1, self._team.size):
                listing = transfer.without_copies(self._team.receive(rank), own)
                others[str(rank)] = transfer.put_back_blocks(listing, partial(self._fetch_block, rank))
        return own | {"ranks": others}

    def _fetch_block(self, rank: int, place: str) -> bytes:
        with self._commanding("send_block", rank, place):
            return self._team.receive(rank)

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        others = state.pop("ranks")
        with self._commanding("receive_state"):
            for rank in range(1, self._team.size):
                listing, blocks = transfer.take_out_blocks(transfer.with_copies(others[str(rank)], state))
                self._team.send((listing, list(blocks)), rank)
                for block in blocks.values():
                    self._team.send(transfer.compress(block), rank)
            self._share.load_state_dict(state, progress)
            self.steps, self.not_restored = self._share.loop.steps, self._share.count_not_restored()

    def close(self) -> None:
        self._share.close()
        if self.is_heard:
            with self._commanding("close"):
                self._team.gather(None, patiently=True)  # the last evaluation may need a simulator that they hold
