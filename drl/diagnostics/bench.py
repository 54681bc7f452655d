"""What the checks work on: the recipe as it is sized for this device, and a run of it that takes seconds."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from drl.algorithms import DQNAlgorithm, Resources, devices
from drl.algorithms.registry import validate
from drl.config.overrides import from_assignments, merge
from drl.config.schema import dotted
from drl.core.records import Block, State
from drl.experiments.request import Request
from drl.loops import ReplayLoop
from drl.memory import Replay
from drl.runtime import machine
from drl.storage.checkpoint import Checkpoints

RECIPE, GAME = "dqn-fast", "breakout"
SHORT_RUN_STEPS = 264
# The network and the loss stay the recipe's. In a short run, episodes end, emulators are reseeded,
# the replay wraps round, and the target is synchronised between updates that come two at a time.
_SHORT_RUN = {
    "num_envs": 4,
    "envs.groups": 2,
    "envs.reseed_steps": 40,
    "dqn.warmup_steps": 228,
    "dqn.update_every_steps": 1,
    "dqn.target_sync_steps": 16,
}
_SHORT_EPISODE_STEPS = 35
_SHORT_SPARE_ROWS = 120
_SMALL_BATCH = 16  # keeps the short runs short on a slow device


class CheckFailed(Exception):
    """Says what was wrong."""


class Bench:
    """`settings` change the recipe, in the form that `--set` takes."""

    def __init__(self, device: str = "auto", settings: dict[str, Any] | None = None) -> None:
        changes = [{"env": GAME, "device": device}, *from_assignments(settings or {})]
        request = Request(RECIPE, changes, ())
        config = request.resolve()
        assert isinstance(config, DQNAlgorithm)
        self.config, self.source = config, request.source
        self.device = devices.choose_device(device, self.source.spaces)
        self.cores = machine.usable_cores()
        self.short_source = Request(RECIPE, [*changes, {"max_episode_steps": _SHORT_EPISODE_STEPS}], ()).source
        smallest = Replay.smallest_capacity(_SHORT_RUN["num_envs"], self.source.stack, config.dqn.n_step)
        batch_size = config.dqn.batch_size if self.device.type == "cuda" else min(config.dqn.batch_size, _SMALL_BATCH)
        sizes = {"replay.capacity": smallest + _SHORT_SPARE_ROWS, "dqn.batch_size": batch_size}
        self.short_config = changed(config, _SHORT_RUN | sizes)

    def __str__(self) -> str:
        described = machine.describe(self.device)
        return (
            f"{RECIPE} on {self.source.name}, with {described['hardware']['device']}, {self.cores} "
            f"{'core' if self.cores == 1 else 'cores'} and PyTorch {described['versions']['torch']}"
        )

    @contextmanager
    def loop(self, config: DQNAlgorithm, short: bool = True) -> Iterator[ReplayLoop]:
        """Built and set up as a real run's is."""
        source = self.short_source if short else self.source
        with closing(config.build_loop(Resources(source, self.cores), self.device)) as loop:
            threads = config.torch_threads(self.cores, self.device, loop.agent.network, source.spaces)
            with machine.torch_settings(threads, tf32=config.machine.precision != "float32"):
                yield loop

    @cached_property
    def whole_run(self) -> dict[str, Any]:
        """The state in which the short run ends, with the default settings."""
        return self.run_short({})

    def run_short(self, settings: dict[str, Any]) -> dict[str, Any]:
        with self.loop(changed(self.short_config, settings)) as loop:
            advance(loop, SHORT_RUN_STEPS)
            return frozen(loop.state_dict())


def changed(config: DQNAlgorithm, settings: dict[str, Any]) -> DQNAlgorithm:
    result = validate(merge(config.model_dump(), *from_assignments(settings)))
    assert isinstance(result, DQNAlgorithm)
    return result


def advance(loop: ReplayLoop, steps: int) -> None:
    turns = iter(loop)
    while loop.steps < steps:
        next(turns)
    loop.take_metrics()  # waits for the device, and refuses a NaN
    if loop.capturer.failure is not None:
        raise CheckFailed(f"a CUDA graph could not be captured: {loop.capturer.failure}")


@contextmanager
def through_a_checkpoint(state: State) -> Iterator[State]:
    with TemporaryDirectory() as folder:
        Checkpoints(Path(folder)).save(state)
        yield Checkpoints(Path(folder)).load()


def frozen(state: State) -> dict[str, Any]:
    """A copy of every leaf, in a form that compares bit for bit."""

    def leaf(value: Any) -> Any:
        if isinstance(value, Block):
            return {name: array.tobytes() for name, array in value.read().items()}
        value = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        return value.tobytes() if isinstance(value, np.ndarray) else value

    return {key: leaf(value) for key, value in dotted(state).items()}
