"""The command for ten minutes on a GPU loses no result to a row that fails or runs late."""

import sys
from unittest.mock import Mock

import pytest
from support import ROOT


def test_results_are_written_as_they_come(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import benchmark

    out = tmp_path / "results" / "gpu.txt"

    def sound():
        yield "first"
        yield f"after {len(out.read_text().splitlines())} lines"

    def broken():
        yield "half"
        raise RuntimeError("CUDA error\nand advice")

    def late():
        _, ring, arguments = timer.call_args.args
        ring(*arguments)
        yield "too late"

    monkeypatch.setattr(benchmark.quick.threading, "Timer", timer := Mock())
    monkeypatch.setattr(benchmark, "describe_machine", lambda device: device)
    monkeypatch.setattr(benchmark.quick, "rows", lambda device: {"a": sound, "b": broken, "c": late, "d": sound})
    monkeypatch.setattr(sys, "argv", ["benchmark.py", "gpu", "--quick", "--out", str(out)])
    with pytest.raises(SystemExit, match="True"):
        benchmark.main()
    assert out.read_text().splitlines() == [
        "machine: cuda",
        "a: first",
        "a: after 2 lines",
        "b: half",
        "b: FAILED RuntimeError: CUDA error",
        "c: not finished",
        "d: not finished",
    ]
