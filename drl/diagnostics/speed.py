"""Steps a second in training, beside those of the same emulators with nothing to wait for."""

import time
from contextlib import ExitStack, closing

import numpy as np

from drl.diagnostics.bench import Bench, advance, changed

TRAINING_SECONDS, EMULATOR_SECONDS = 10.0, 3.0
_WARMUP_TURNS = 20
_SETTLING_TURNS, _CAPTURING_TURNS = 2, 10  # of every group, before the clock starts
_HOST_CAPACITY = 100_000  # host memory is as quick at any size. On a GPU the size decides where the replay lives.


def beside_the_emulators(bench: Bench) -> str:
    (training, placement), limit = _training_speed(bench), _emulator_speed(bench)
    minutes = bench.config.steps / training / 60
    return (
        f"{training:,.0f} steps/s{placement}, which is {training / limit:.0%} of the emulators' limit of {limit:,.0f}. "
        f"The recipe's {bench.config.steps:,} steps would take {minutes:,.0f} min"
    )


def _training_speed(bench: Bench) -> tuple[float, str]:
    config, on_cuda = bench.config, bench.device.type == "cuda"
    warmup = (_WARMUP_TURNS + config.dqn.n_step) * config.num_envs
    capacity = config.replay.capacity if on_cuda else min(config.replay.capacity, _HOST_CAPACITY)
    settling = _CAPTURING_TURNS if on_cuda else _SETTLING_TURNS
    with bench.loop(changed(config, {"dqn.warmup_steps": warmup, "replay.capacity": capacity}), short=False) as loop:
        advance(loop, warmup + settling * max(config.num_envs, round(config.dqn.update_every_steps)))
        first_step, began, turns = loop.steps, time.perf_counter(), iter(loop)
        while time.perf_counter() - began < TRAINING_SECONDS or loop.steps == first_step:
            next(turns)
        advance(loop, loop.steps)  # the updates that are queued count too
        speed = (loop.steps - first_step) / (time.perf_counter() - began)
        return speed, " with the replay in host memory" if on_cuda and loop.replay.device.type != "cuda" else ""


def _emulator_speed(bench: Bench) -> float:
    groups, rng = bench.config.build_groups(bench.source, bench.cores), np.random.default_rng(0)

    def take_turn() -> int:
        steps = sum(group.steps_under_way for group in groups)
        for group in groups:
            group.send(rng.integers(bench.source.spaces.num_actions, size=len(group.recv().first)))
        return steps

    with ExitStack() as stack:
        for group in groups:
            stack.enter_context(closing(group.envs))
        take_turn()  # seeding takes long, and is no step
        began = time.perf_counter()
        steps = take_turn()
        while time.perf_counter() - began < EMULATOR_SECONDS:
            steps += take_turn()
        return steps / (time.perf_counter() - began)
