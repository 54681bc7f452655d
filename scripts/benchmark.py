"""Times drl, beside its peers where they do the same work. docs/benchmarks.md gives the method.

    pip install -e ".[dev,benchmark]"
    python scripts/benchmark.py cpu dqn-pong start-up  # some rows
    python scripts/benchmark.py cpu                    # every CPU row, which takes many hours
    python scripts/benchmark.py gpu                    # the tests that need a GPU, then every GPU row
    python scripts/benchmark.py gpu --quick            # those tests and the main rows, in under 10 minutes

Run it on a quiet machine. Without --quick, each figure comes from a process of its own.
"""

import argparse
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import (
    classic,
    continuous,
    dqn,
    features,
    interfaces,
    inventory,
    parts,
    quick,
    ranks,
    recurrent,
    results,
    rollouts,
    saving,
    scores,
    stored,
    vector_envs,
)
from benchmarks.processes import in_new_process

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
    speeds |= {name: partial(dqn.variants, work, device) for name, work in dqn.VARIANTS.items() if device in work.steps}
    speeds |= {f"{recipe}-cheetah": partial(continuous.compare, recipe, device) for recipe in ("sac", "td3")}
    speeds["pong-to-18"] = partial(dqn.pong_to_18, device)
    if device == "cuda":
        return {"tests": gpu_tests, **speeds, **apart(scores.GPU_ROWS)}
    return {
        **speeds,
        **{name: partial(measure, device) for name, measure in rollouts.PQN_ROWS.items()},
        "ppo-lstm": recurrent.compare,
        **parts.ROWS,
        **ranks.ROWS,
        **saving.ROWS,
        **apart({"replay": dqn.full_replay, "priorities": dqn.priorities}),
        **apart(inventory.ROWS | vector_envs.ROWS | classic.ROWS | interfaces.ROWS | features.ROWS | results.ROWS),
        **apart(scores.ROWS | scores.FAST_ROWS | continuous.SCORE_ROWS | recurrent.ROWS),
    }


def apart(measures: Mapping[str, Callable[[], str]]) -> dict[str, Callable[[], str]]:
    return {name: partial(in_new_process, measure) for name, measure in measures.items()}


def describe_machine(device: str) -> dict[str, Any]:
    import torch

    from drl.runtime import machine

    if not machine.has_device(device):
        sys.exit("PyTorch finds no CUDA GPU here.")
    described = machine.describe(torch.device(device))
    cores, parts = described["hardware"]["cores"], [_processor()]
    if device == "cuda":
        parts.insert(0, described["hardware"]["device"])
    elif torch.cpu.get_capabilities().get("avx512_bf16"):
        parts.append("bfloat16")
    return {"machine": ", ".join([*parts, f"{cores} core{'s' * (cores > 1)}"]), "versions": described["versions"]}


def _processor() -> str:
    """On Linux, `platform` gives only the architecture."""
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return re.sub(r"\(R\)|\(TM\)| Processor| CPU| @", "", named[1]) if named else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("rows", nargs="*", help="default: all")
    parser.add_argument("--quick", action="store_true", help="for gpu only")
    parser.add_argument("--out", type=Path, default=RESULTS, help="each result is added to this file as it comes")
    parser.add_argument("--store", action="store_true", help="also put each result in the manual's benchmarks page")
    arguments = parser.parse_intermixed_args()
    if arguments.quick and arguments.device != "gpu":
        parser.error("--quick is for gpu. On a CPU, use drl check, or name some rows")
    if arguments.quick and arguments.store:
        parser.error("--store is for the full rows, and not --quick")
    device = "cuda" if arguments.device == "gpu" else "cpu"
    available = quick.rows(device) if arguments.quick else rows(device)
    if unknown := set(arguments.rows) - set(available):
        parser.error(f"no row {unknown.pop()!r}; choose from {', '.join(available)}")
    chosen, lines = {name: available[name] for name in arguments.rows or available}, []

    def record(name: str, line: str) -> None:
        lines.append(line)
        line = re.sub(r"\n\s*", "\n  ", line)
        print(f"{name}: {line}", flush=True)
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        with arguments.out.open("a", encoding="utf-8") as file:
            print(f"{name}: {line}", file=file)

    if arguments.quick:
        record("machine", str(describe_machine(device)))
        quick.run(chosen, record)
    else:
        record("machine", str(described := in_new_process(describe_machine, device)))
        for name, measure in chosen.items():
            record(name, printed := measure().strip())
            if arguments.store:
                stored.add(name if device == "cpu" else f"gpu {name}", printed, described)
    sys.exit(any(line.startswith("FAILED") for line in lines))


if __name__ == "__main__":
    main()
