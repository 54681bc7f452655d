"""The checks of correctness. Each returns what it found, or raises `CheckFailed`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drl.algorithms import DQNAlgorithm
from drl.algorithms.devices import flat_weights, relative_error
from drl.core.records import Array, Transitions
from drl.diagnostics.bench import SHORT_RUN_STEPS, Bench, CheckFailed, advance, changed, frozen, through_a_checkpoint
from drl.loops.actors import Actors
from drl.memory import Replay
from drl.runtime import machine
from drl.runtime.capture import Capturer

_SAMPLES, _DRAWS = 32, 8  # enough draws that the later ones come from a graph
_SPLIT_STEPS = SHORT_RUN_STEPS - 18
# Of the size of the change in the weights. Rounding moves some inputs of ReLU across zero, and more so in bfloat16.
_FLOAT32_TOLERANCE, _REDUCED_TOLERANCE = 0.02, 0.3
_MOST_IDLE_UPDATES = 8  # RAdam stands still at first


def frames_survive(bench: Bench) -> str:
    """From the emulators to the device, round the replay, through a checkpoint, and back out as stacks."""
    config, source = bench.short_config, bench.short_source
    filled, replay = (config.build_replay(source, bench.device) for _ in range(2))
    with closing(Capturer(bench.device)) as capture:
        stacks, last = _play_at_random(bench, filled, capture)
        with through_a_checkpoint(filled.state_dict()) as state:
            replay.load_state_dict(state)

        def gather(*columns: Tensor) -> Tensor:
            batch = replay.gather(Transitions(*columns)) if on_device else Transitions(*columns)
            return torch.stack([batch.observation, batch.next_observation], 1)

        on_device, sample = replay.device.type == bench.device.type, capture(gather)
        for _ in range(_DRAWS):
            drawn = replay.describe(starts := replay.sample_indices(_SAMPLES))
            sample(*(drawn if on_device else replay.on_host(drawn)))
            for start, pair in zip(starts.tolist(), sample.result(), strict=True):
                ahead = range(start + config.num_envs, len(last), config.num_envs)[: config.dqn.n_step]
                end = next((row for row in ahead if last[row]), ahead[-1])
                if not np.array_equal(pair, [stacks[start], stacks[end]]):
                    raise CheckFailed(f"the transition from row {start} has other frames than the emulator gave")
    return f"{_DRAWS * _SAMPLES} transitions have the same frames that the emulators gave"


def _play_at_random(bench: Bench, replay: Replay, capture: Capturer) -> tuple[list[Array], list[bool]]:
    """Fills the replay. Returns each row's stack, built naively on the host, and whether it ends its episode."""
    count, depth, rng = bench.short_config.num_envs, bench.source.stack, np.random.default_rng(0)
    stacks, last = list[Array](), list[bool]()
    groups = bench.short_config.build_groups(bench.short_source, bench.cores)
    with closing(Actors(groups, torch.clone, capture)) as actors:
        while len(stacks) < SHORT_RUN_STEPS:
            for actor in actors:
                step = actor.group.recv()
                actor.see(step.observation, step.first)
                for frame, first in zip(step.observation, step.first, strict=True):
                    stacks.append(np.concatenate([frame] * depth if first else [stacks[-count][len(frame) :], frame]))
                last += (step.last | step.life_lost).tolist()
                if not np.array_equal(actor.see.result(), stacks[-len(step.first) :]):
                    raise CheckFailed("the frames that are stacked on the device differ from the emulator's")
                actor.group.send(rng.integers(bench.source.spaces.num_actions, size=len(step.first)))
                replay.add(step, actor.stack.newest)
    return stacks, last


def update_agrees(bench: Bench) -> str:
    """The same batch and weights give the same step as the CPU's plainest kernels do, in float32."""
    # With so large an epsilon the step is nearly linear, and does not magnify rounding in the smallest gradients.
    usual = changed(bench.short_config, {"optimizer.learning_rate": 0.1, "optimizer.eps": 1.0})
    exact = changed(usual, {"machine.precision": "float32"})
    with _without_onednn():
        expected = _weight_change(bench, exact, torch.device("cpu"), cores=1)
    found = []
    for config, name, tolerance in [
        (exact, "in float32", _FLOAT32_TOLERANCE),
        (usual, "at training's precision", _REDUCED_TOLERANCE),
    ]:
        error = relative_error(_weight_change(bench, config, bench.device, bench.cores), expected)
        if not error <= tolerance:
            raise CheckFailed(f"it differs by {error:.1%} {name}, where rounding explains {tolerance:.0%} at most")
        found.append(f"{error:.2%} {name}")
    return f"it differs by {', and by '.join(found)}"


@contextmanager
def _without_onednn() -> Iterator[None]:
    """So that a CPU too is compared with other kernels than its own."""
    onednn: Any = torch.backends.mkldnn
    enabled, onednn.enabled = onednn.enabled, False
    try:
        yield
    finally:
        onednn.enabled = enabled


def _weight_change(bench: Bench, config: DQNAlgorithm, device: torch.device, cores: int) -> Tensor:
    spaces, size, rng = bench.source.spaces, config.dqn.batch_size, np.random.default_rng(0)
    agent = config.build_agent(spaces, device)
    now, later = rng.integers(256, size=(2, size, *spaces.shape), dtype=np.uint8)
    legal, action = np.ones((size, spaces.num_actions), bool), rng.integers(spaces.num_actions, size=size)
    reward, discount = rng.random((2, size), np.float32)
    arrays = Transitions(now, action, reward, discount, later, legal, legal)
    batch = Transitions(*(torch.from_numpy(array).to(device) for array in arrays))
    unfilled = Replay(size + 2, [1], np.uint8, spaces.num_actions)  # the agent reads only actions from it
    keywords = agent.draw_for_update(unfilled, np.arange(size), rng)
    drawn = {name: torch.from_numpy(array).to(device) for name, array in keywords.items()}
    before, threads = flat_weights(agent.network), config.torch_threads(cores, device, agent.network, spaces)
    with machine.torch_settings(threads, tf32=config.machine.precision != "float32"):
        for _ in range(_MOST_IDLE_UPDATES):
            agent.update(batch, **drawn)
            if (change := flat_weights(agent.network) - before).any():
                return change
    raise CheckFailed(f"updates on {device.type} do not change the weights")


def captured_equals_eager(bench: Bench) -> str:
    _require_same(bench.whole_run, bench.run_short({"machine.graphs": False}))
    found = f"the same bits after {bench.whole_run['updates']} updates"
    if bench.device.type != "cuda":
        return f"{found} (a network of this size is captured only on CUDA)"
    _require_same(bench.whole_run, bench.run_short({"machine.replay": "host"}), "with the replay in host memory, ")
    return f"{found}, and with the replay in host memory too"


def split_equals_whole(bench: Bench) -> str:
    with bench.loop(bench.short_config) as first, bench.loop(bench.short_config) as second:
        advance(first, _SPLIT_STEPS)
        with through_a_checkpoint(first.state_dict()) as state:
            second.load_state_dict(state)
        advance(second, SHORT_RUN_STEPS)
        _require_same(bench.whole_run, frozen(second.state_dict()))
    return f"the same bits after saving at update {first.updates} of {second.updates}"


def _require_same(ours: dict[str, Any], theirs: dict[str, Any], setting: str = "") -> None:
    if different := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        raise CheckFailed(f"{setting}{len(different)} parts of the state differ, such as {different[0]}")
