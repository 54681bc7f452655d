"""The ranks after the first. Each holds its share of the run, and does what rank 0 says."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch

from drl.algorithms.devices import flat_weights
from drl.algorithms.registry import validate
from drl.config.overrides import Settings
from drl.core.errors import UserError
from drl.core.records import Block
from drl.core.seeds import Stream
from drl.envs import Spaces
from drl.envs.calls import EnvCall
from drl.runtime import machine
from drl.runtime.generators import global_state, load_global_state, seeded_globals
from drl.runtime.process_groups import ProcessTeam
from drl.training.env_settings import configure_source
from drl.training.parallel import transfer
from drl.training.parallel.share import Share
from drl.training.signals import noted_signals
from drl.training.startup import Assignment, enter_run


class Follower:
    """Each method after `serve` answers the command of that name from `Leader`."""

    def __init__(self, team: ProcessTeam, prepare: Callable[[], Assignment]) -> None:
        self._team, self._prepare = team, prepare
        self._stack = ExitStack()
        self._blocks: dict[str, Block] = {}  # of the state that was sent last

    def serve(self) -> Any:
        """Returns how the run ended on rank 0."""
        with self._stack:
            self._stop = self._stack.enter_context(noted_signals())
            while True:
                method, arguments = self._team.broadcast()
                if method == "end":
                    return arguments
                getattr(self, method)(*arguments)

    def build(self, settings: Settings, spaces_json: Any, device_type: str) -> None:
        refusal = ""
        try:
            self._build(settings, Spaces.from_json(spaces_json), device_type)
        except UserError as error:
            refusal = str(error)
        self._team.gather(refusal, patiently=True)

    def _build(self, settings: Settings, spaces: Spaces, device_type: str) -> None:
        find_source, config = self._prepare().find_source, validate(settings)
        if config.device == "auto":  # it must mean the same on every machine
            config = config.model_copy(update={"device": device_type})
        enter_run(self._stack, config, spaces)
        source = configure_source(find_source(config), config, spaces)
        if not spaces.matches(source.spaces):
            raise UserError(f"Its environment has {source.spaces}, but rank 0's has {spaces}.")
        own_generator = config.share_of(self._team.rank).own_generator
        # Environments that are built at random must not be copies of rank 0's.
        with seeded_globals(own_generator(Stream.INITIALISATION, 2)):
            self._share = self._stack.enter_context(closing(Share(self._team, config, source)))
        trainer = self._share.trainer
        self._device: torch.device = trainer.device
        self._stack.enter_context(seeded_globals(own_generator(Stream.GLOBALS), trainer.device))
        self._stack.enter_context(machine.torch_settings(trainer.torch_threads, config.machine.precision != "float32"))

    def stride(self) -> None:
        self._share.stride(self._stop.signal is not None)

    def send_weights(self) -> None:
        self._team.send(flat_weights(self._share.loop.agent.network), 0)

    def take_metrics(self, peek: bool) -> None:
        self._share.take_metrics(peek)

    def call_envs(self, call: EnvCall) -> None:
        self._share.call_envs(call)

    def send_state(self) -> None:
        state = self._share.state_dict() | {"generators": global_state(self._device)}
        listing, self._blocks = transfer.take_out_blocks(state)
        self._team.send(listing, 0)

    def send_block(self, rank: int, place: str) -> None:
        if rank == self._team.rank:
            self._team.send(transfer.compress(self._blocks[place]), 0)

    def receive_state(self) -> None:
        listing, places = self._team.receive(0)
        compressed = {place: self._team.receive(0) for place in places}
        self._share.load_state_dict(transfer.put_back_blocks(listing, compressed.pop))
        load_global_state(listing["generators"], self._device)
        self._share.count_not_restored()

    def close(self) -> None:
        self._share.close()
        self._team.gather(None, patiently=True)
