"""`drl check`: whether this machine trains correctly, and how fast. It runs the `dqn-fast` recipe on Breakout."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from drl.core.errors import UserError
from drl.diagnostics import correctness, speed
from drl.diagnostics.bench import Bench, CheckFailed

_CHECKS = {
    "Frames survive the replay": correctness.frames_survive,
    "An update agrees with the CPU's": correctness.update_agrees,
    "Captured equals eager": correctness.captured_equals_eager,
    "A split run equals a whole one": correctness.split_equals_whole,
    "Speed": speed.beside_the_emulators,
}


class Result(NamedTuple):
    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok    ' if self.passed else 'FAILED'} {self.name}: {self.detail}"


def run_checks(bench: Bench) -> Iterator[Result]:
    """Each result as it comes. A check that fails or raises does not stop the others."""
    for name, check in _CHECKS.items():
        try:
            with torch.inference_mode(False), torch.enable_grad():
                result = Result(name, True, check(bench))
        except (CheckFailed, UserError) as error:
            result = Result(name, False, str(error))
        except Exception as error:  # a driver or a backend may raise anything
            result = Result(name, False, f"{type(error).__name__}: {error}".strip().partition("\n")[0])
        yield result


__all__ = ["Bench", "Result", "run_checks"]
