"""Times drl, beside its peers where they do the same work. docs/benchmarks.md gives the method.

    pip install -e ".[dev,benchmark]"
    python scripts/benchmark.py cpu            # every CPU row
    python scripts/benchmark.py gpu            # the tests that need a GPU, then every GPU row
    python scripts/benchmark.py gpu --quick    # those tests and the main rows, in one process and under 10 minutes
    python scripts/benchmark.py cpu B cartpole # some rows only

Run it on a quiet machine. Without --quick, each figure comes from a process of its own.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from benchmarks import (
    classic,
    continuous,
    dqn,
    interfaces,
    inventory,
    parts,
    quick,
    ranks,
    recurrent,
    results,
    rollouts,
    scores,
    vector_envs,
)
from benchmarks.processes import command_seconds, in_new_process

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "checkpoints" / "benchmarks.txt"


def gpu_tests() -> str:
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "-n0", "-m", "gpu"], cwd=ROOT).returncode
    return "FAILED" if failed else "passed"


def rows(device: str) -> dict[str, Callable[[], str]]:
    speeds = {name: partial(dqn.compare, work, device) for name, work in dqn.WORKS.items() if device in work.steps}
    speeds |= {
        name: partial(rollouts.compare, work, device)
        for name, work in rollouts.WORKS.items()
        if device in work.rollouts
    }
    speeds |= {recipe: partial(continuous.compare, recipe, device) for recipe in ("sac", "td3")}
    speeds |= {"rainbow": partial(dqn.rainbow_beside_dqn, device), "pong": partial(dqn.pong_to_18, device)}
    if device == "cuda":
        return {"tests": gpu_tests, **speeds, **apart(scores.GPU_ROWS)}
    return {
        "help": lambda: f"{statistics.median(command_seconds('--help') for _ in range(9)):.2f} s",
        **apart({"replay": dqn.full_replay, "priorities": dqn.priorities}),
        **speeds,
        **ranks.ROWS,
        **parts.ROWS,
        **apart(inventory.ROWS | vector_envs.ROWS),
        "ppo-recurrent": recurrent.compare,
        **apart(classic.ROWS | interfaces.ROWS | results.ROWS | scores.ROWS | continuous.SCORE_ROWS | recurrent.ROWS),
    }


def apart(measures: Mapping[str, Callable[[], str]]) -> dict[str, Callable[[], str]]:
    return {name: partial(in_new_process, measure) for name, measure in measures.items()}


def describe_machine(device: str) -> str:
    import torch

    from drl.runtime import machine

    if not machine.has_device(device):
        sys.exit("PyTorch finds no CUDA GPU here.")
    return json.dumps(machine.describe(torch.device(device)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("rows", nargs="*", help="default: all")
    parser.add_argument("--quick", action="store_true", help="for gpu only")
    parser.add_argument("--out", type=Path, default=RESULTS, help="each result is added to this file as it comes")
    arguments = parser.parse_intermixed_args()
    if arguments.quick and arguments.device != "gpu":
        parser.error("--quick is for gpu. On a CPU, use drl check, or name some rows")
    device = "cuda" if arguments.device == "gpu" else "cpu"
    available = quick.rows(device) if arguments.quick else rows(device)
    if unknown := set(arguments.rows) - set(available):
        parser.error(f"no row {unknown.pop()!r}; choose from {', '.join(available)}")
    chosen, lines = {name: available[name] for name in arguments.rows or available}, []

    def record(name: str, line: str) -> None:
        lines.append(line)
        print(f"{name}: {line}", flush=True)
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        with arguments.out.open("a", encoding="utf-8") as file:
            print(f"{name}: {line}", file=file)

    if arguments.quick:
        record("machine", describe_machine(device))
        quick.run(chosen, record)
    else:
        record("machine", in_new_process(describe_machine, device))
        for name, measure in chosen.items():
            record(name, measure())
    sys.exit(any(line.startswith("FAILED") for line in lines))


if __name__ == "__main__":
    main()
