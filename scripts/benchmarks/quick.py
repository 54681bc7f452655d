"""The tests and rows that matter most on a GPU, for someone who has one for ten minutes.

They share one process, since each new one would spend some 20 s on imports and on starting CUDA. No peer is timed.
"""

import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import dqn, rollouts

LIMIT_SECONDS = 540  # leaves a minute for starting, and for the run that is cut short to save
TESTS = Path(__file__).resolve().parents[2] / "tests"

Row = Callable[[], Iterator[str]]


def check(device: str) -> Iterator[str]:
    from drl.diagnostics import Bench, run_checks

    yield from map(str, run_checks(Bench(device)))


def gpu_tests() -> Iterator[str]:
    import pytest

    status = pytest.main([str(TESTS), "-q", "-n0", "-m", "gpu", "--tb=short"])
    yield "passed" if status == pytest.ExitCode.OK else f"FAILED ({pytest.ExitCode(status).name})"


def dqn_speed(work: dqn.Work, device: str) -> Iterator[str]:
    yield f"{dqn.drl_speed(work, device):,.0f} steps/s"
    yield f"the emulators alone make {dqn.emulator_speed(work.num_envs):,.0f}"


def ppo_speed(work: rollouts.Work, device: str) -> Iterator[str]:
    yield f"{rollouts.drl_speed(work, device):,.0f} steps/s"


def train_and_resume(recipe: str, env: str | None, **settings: Any) -> Iterator[str]:
    import drl

    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        run = drl.train(recipe, env, out=out, **settings)
        whole = time.perf_counter() - began
        yield f"{run.score:.1f} after {run.steps:,} steps, in {run.seconds:.0f} s, and {whole:.0f} s with starting up"
        began = time.perf_counter()
        resumed = drl.resume(out, steps=run.steps + 1, goal={"score": "inf"}, eval={"episodes": 1})
        yield f"resuming took {time.perf_counter() - began - (resumed.seconds - run.seconds):.0f} s"


def rows(device: str) -> dict[str, Row]:
    """Correctness first, and the longest last, since the limit may cut it."""
    return {
        "check": partial(check, device),
        "tests": gpu_tests,
        "pong-to-18": partial(train_and_resume, "pong", None, device=device),
        "dqn-pong": partial(dqn_speed, dqn.WORKS["dqn-pong"], device),
        "dqn-pong-64": partial(dqn_speed, dqn.WORKS["dqn-pong-64"], device),
        "ppo-pong": partial(ppo_speed, rollouts.WORKS["ppo-pong"], device),
        "score-fast-breakout": partial(train_and_resume, "dqn-fast", "breakout", device=device),
    }


def run(chosen: Mapping[str, Row], record: Callable[[str, str], None]) -> None:
    """A row that raises is recorded as failed, and the rest still run. At the limit, a Ctrl-C ends them all."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    alarm = threading.Timer(LIMIT_SECONDS, signal.raise_signal, [signal.SIGINT])
    alarm.start()
    remaining = list(chosen)
    try:
        while remaining and alarm.is_alive():
            try:
                for line in chosen[remaining[0]]():
                    record(remaining[0], line)
            except Exception as error:
                traceback.print_exc()
                record(remaining[0], f"FAILED {type(error).__name__}: {error}".partition("\n")[0])
            del remaining[0]
    except KeyboardInterrupt:
        pass
    finally:
        alarm.cancel()
        signal.signal(signal.SIGINT, previous)
    for name in remaining:
        record(name, "not finished")
