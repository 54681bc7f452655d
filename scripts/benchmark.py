"""Times drl, beside its peers where they do the same work. docs/benchmarks.md gives the method.

    pip install -e ".[dev,benchmark]"
    python scripts/benchmark.py cpu            # every CPU row
    python scripts/benchmark.py gpu            # the tests that need a card, then every GPU row
    python scripts/benchmark.py cpu B cartpole # some rows only

Run it on a quiet machine. Each figure comes from a process of its own.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import classic, dqn
from benchmarks.processes import command_seconds, in_new_process

ROOT = Path(__file__).resolve().parent.parent


def gpu_tests() -> str:
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "-n0", "-m", "gpu"], cwd=ROOT).returncode
    return "FAILED" if failed else "passed"


def rows(device: str) -> dict[str, Callable[[], str]]:
    speeds = {name: partial(dqn.compare, work, device) for name, work in dqn.WORKS.items() if device in work.steps}
    if device == "cuda":
        return {"tests": gpu_tests, **speeds, "pong": partial(dqn.pong_to_18, device)}
    return {
        "help": lambda: f"{statistics.median(command_seconds('--help') for _ in range(9)):.2f} s",
        "replay": partial(in_new_process, dqn.full_replay),
        **speeds,
        "cartpole-seeds": partial(in_new_process, dqn.cartpole_seeds),
        **{name: partial(in_new_process, measure) for name, measure in classic.ROWS.items()},
        "pong": partial(dqn.pong_to_18, device),
    }


def describe_machine(device: str) -> str:
    import torch

    from drl.run import machine

    if not machine.has_device(device):
        sys.exit("PyTorch finds no CUDA card here.")
    return json.dumps(machine.describe(torch.device(device)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("rows", nargs="*", help="default: all")
    arguments = parser.parse_args()
    device = "cuda" if arguments.device == "gpu" else "cpu"
    available = rows(device)
    if unknown := set(arguments.rows) - set(available):
        parser.error(f"no row {unknown.pop()!r}; choose from {', '.join(available)}")
    print(in_new_process(describe_machine, device))
    results = []
    for name in arguments.rows or available:
        results.append(available[name]())
        print(f"{name}: {results[-1]}", flush=True)
    sys.exit("FAILED" in results)


if __name__ == "__main__":
    main()
