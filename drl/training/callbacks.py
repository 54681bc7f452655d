"""A user's callbacks: checking them, calling them so that they cannot disturb the run, and telling them apart."""

import inspect
import logging
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from drl.core.errors import UserError
from drl.core.seeds import Stream, generator
from drl.experiments.user_code import checksums
from drl.runtime.generators import seeded_globals
from drl.training.event import Event

Callback: TypeAlias = Callable[[Event], object]

_FORM = "callback must be a function of one argument, def callback(event), or a list of them."


class Callbacks:
    def __init__(self, given: Callback | Sequence[Callback] | None = None) -> None:
        self._callbacks = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        self._has_warned = False
        for callback in self._callbacks:
            _require_usable(callback)

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def call(self, event: Event, seed: int, device: torch.device) -> None:
        # Both contexts undo what a callback does: its random draws, and a torch.set_grad_enabled(False).
        with seeded_globals(generator(seed, Stream.CALLBACKS, event.steps), device), torch.enable_grad():
            for callback in self._callbacks:
                # Stable-Baselines3 stops on False, but `lambda event: event.steps > n and event.stop()` returns it too.
                if callback(event) is False and not self._has_warned:  # type: ignore[operator]
                    self._has_warned = True
                    logging.getLogger("drl").warning(
                        "A callback returned False, and training goes on. To end a run, call event.stop()."
                    )

    def checksum(self) -> int:
        """Of their own code. The values that they hold are left out, since training changes those."""
        definitions = {str(index): _definition(callback) for index, callback in enumerate(self._callbacks)}
        found = checksums(definitions)
        return zlib.crc32(repr([found.get(label) for label in definitions]).encode())


def _definition(callback: Any) -> Any:
    if isinstance(callback, partial):
        return _definition(callback.func)
    function = getattr(callback, "__func__", callback)
    return function if inspect.isroutine(function) else type(callback).__call__


def _require_usable(callback: Any) -> None:
    if hasattr(type(callback), "_on_step"):
        raise UserError(
            f"This is a Stable-Baselines3 callback, and drl's {_FORM} The event has steps, metrics, episodes, policy, "
            "log, call_envs and stop. For EvalCallback use eval_env, and for CheckpointCallback "
            "checkpoint.keep_every_steps."
        )
    if isinstance(callback, type):
        raise UserError(f"{_FORM} {callback.__name__} is a class: pass an object of it.")
    if not callable(callback):
        raise UserError(f"{_FORM} It was given {callback!r:.100}.")
    if inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback):
        raise UserError(f"{_FORM} With async or yield, its body would never run.")
    try:
        inspect.signature(callback, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise UserError(f"{_FORM} This one cannot be called so: {error}.") from None
    except ValueError:  # some built-in functions have no signature
        pass
